"""JSON numbers within bounds, as nodes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from tokenloom.constraints.limits import Clock
from tokenloom.constraints.nodes import EMPTY, NOTHING, Node, chain, chars, either, repeat, text

KEYWORDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")

_DIGITS = 20  # on each side of the point: every 64-bit integer fits, and digits cannot run on
_FLOAT_DIGITS = 15  # what a double holds exactly
_DIGIT, _MINUS, _POINT = chars([(48, 58)]), text("-"), text(".")
_WHOLE = either([text("0"), chain(chars([(49, 58)]), repeat(_DIGIT, 0, _DIGITS - 1))])
_INTEGER = chain(repeat(_MINUS, 0, 1), _WHOLE)
_EXPONENT = chain(either(map(text, "eE")), either(map(text, ["", "+", "-"])), repeat(_DIGIT, 1, 2))
_NUMBER = chain(_INTEGER, repeat(chain(_POINT, repeat(_DIGIT, 1, _DIGITS)), 0, 1), repeat(_EXPONENT, 0, 1))

# Few enough digits that a double tells all these apart, and each value in one spelling.
_NONZERO = chars([(49, 58)])
_SHORT = either([text("0"), chain(_NONZERO, repeat(_DIGIT, 0, 8))])
FRACTIONS = chain(repeat(_MINUS, 0, 1), _SHORT, _POINT, repeat(_DIGIT, 0, 5), _NONZERO)
PLAIN = either([text("0"), chain(repeat(_MINUS, 0, 1), _NONZERO, repeat(_DIGIT, 0, _DIGITS - 1)), FRACTIONS])


def numbers(schemas: Sequence[dict[str, Any]], clock: Clock, *, whole: bool) -> Node:
    """The numbers that all the schemas allow."""
    if not any(keyword in schema for schema in schemas for keyword in KEYWORDS):
        return _INTEGER if whole else _NUMBER
    steps = [schema["multipleOf"] for schema in schemas if "multipleOf" in schema]
    decimals = max((-int(Decimal(repr(step)).normalize().as_tuple().exponent) for step in steps), default=_DIGITS)
    decimals = 0 if whole else max(0, decimals)
    # From here on numbers are integers, in units of the last decimal.
    unit = 10**decimals
    step = math.lcm(*((_exact(step) * unit).numerator for step in steps))
    largest = 10 ** (_FLOAT_DIGITS if steps else _DIGITS + decimals) - 1
    low, high = -largest, largest
    for schema in schemas:
        for keyword, sign in zip(KEYWORDS, (-1, -1, 1, 1), strict=False):
            if keyword in schema:
                most = _most(sign * schema[keyword], unit, exclusive=keyword.startswith("exclusive"))
                low, high = (low, min(high, most)) if sign > 0 else (max(low, -most), high)
    writer = _Digits(decimals, step, clock)
    return either([writer.between(max(low, 0), high), chain(_MINUS, writer.between(max(-high, 1), -low))])


def allows(schemas: Sequence[dict[str, Any]], value: float) -> bool:
    return all(
        schema.get("minimum", value) <= value <= schema.get("maximum", value)
        and schema.get("exclusiveMinimum", -math.inf) < value < schema.get("exclusiveMaximum", math.inf)
        and (not schema.get("multipleOf") or _exact(value) % _exact(schema["multipleOf"]) == 0)
        for schema in schemas
    )


def _exact(number: float) -> Fraction:
    """The decimal that the caller wrote, rather than the double nearest to it."""
    return Fraction(number if number == int(number) else repr(number))


def _most(bound: float, unit: int, *, exclusive: bool) -> int:
    """The largest number, in units, that is within an upper bound even after a reader rounds it to a double."""
    if unit == 1:
        return math.ceil(bound) - 1 if exclusive else math.floor(bound)
    nearest = float(max(-1e300, min(bound, 1e300)))
    if nearest > bound or (exclusive and nearest == bound):
        nearest = math.nextafter(nearest, -math.inf)
    return math.floor(_exact(nearest) * unit)


class _Digits:
    """Writes multiples of `step` with up to `decimals` digits after the point."""

    def __init__(self, decimals: int, step: int, clock: Clock) -> None:
        self._decimals, self._step, self._clock = decimals, step, clock
        self._known: dict[tuple[int, int, int], Node] = {}

    def between(self, low: int, high: int) -> Node:
        first = self._decimals + 1
        return either(
            self._tail(places, max(low, 10 ** (places - 1) if places > first else 0), high, 0)
            for places in range(first, first + _DIGITS)
        )

    def _tail(self, places: int, low: int, high: int, remainder: int) -> Node:
        """The last `places` digits, whose value must be within the bounds and leave `remainder` by the step."""
        low, high = max(low, 0), min(high, 10**places - 1)
        low, high = low + (remainder - low) % self._step, high - (high - remainder) % self._step
        if low > high or not places:
            return NOTHING if low > high else EMPTY
        if (places, low, high) not in self._known:
            self._clock.check()
            leads: dict[Node, list[tuple[int, int]]] = defaultdict(list)
            for digit in range(10):
                value = digit * 10 ** (places - 1)
                leads[self._tail(places - 1, low - value, high - value, low - value)].append((48 + digit, 49 + digit))
            more = either(chain(chars(digits), tail) for tail, digits in leads.items())
            more = chain(_POINT, more) if places == self._decimals else more
            self._known[places, low, high] = repeat(more, 0, 1) if low == 0 and places <= self._decimals else more
        return self._known[places, low, high]
