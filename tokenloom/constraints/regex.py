"""Regular expressions as nodes. Python's own parser reads them, so a `regex` means exactly what it does to `re`."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from itertools import groupby
from typing import Any

import numpy as np

from tokenloom.constraints import ecma, nodes
from tokenloom.constraints.limits import (
    MAX_COUNT,
    MAX_NESTING,
    MAX_REGEX_LENGTH,
    Clock,
    ConstraintError,
    at_most,
    off_the_clock,
)
from tokenloom.constraints.nodes import ANY, ANYTHING, EMPTY, NOTHING, Node, Span, chain, either, repeat

_parser, _compiler = import_module("re._parser"), import_module("re._compiler")

_Item = tuple[Any, Any]  # an operation of `re._parser`, and its argument
_NEWLINE = nodes.text("\n")
_STARTS, _ENDS = ("AT_BEGINNING", "AT_BEGINNING_STRING"), ("AT_END", "AT_END_STRING")
# What each is called, and how to find it in a pattern, since the parser keeps no positions.
_REFUSED = {
    "GROUPREF": ("a back-reference", r"\\[1-9]|\(\?P="),
    "GROUPREF_EXISTS": ("a conditional group", r"\(\?\("),
    "ATOMIC_GROUP": ("an atomic group", r"\(\?>"),
    "POSSESSIVE_REPEAT": ("a possessive repeat", r"[*+?}]\+"),
    "AT_BOUNDARY": (r"a word boundary (\b)", r"\\b"),
    "AT_NON_BOUNDARY": (r"a word boundary (\B)", r"\\B"),
    **dict.fromkeys(_STARTS, (r"an anchor (^ or \A) away from the start", r"(?<=.)(?:\^|\\A)")),
    **dict.fromkeys(_ENDS, (r"an anchor ($ or \Z) away from the end", r"(?:\$|\\Z)(?=.)")),
    "LOOKBEHIND": ("a lookbehind", r"\(\?<[=!]"),
    "LOOKAHEAD": ("a lookahead in a group that repeats or that more follows", r"\(\?[=!]"),
}


def fullmatch(pattern: str, clock: Clock, *, lookahead: bool = True) -> Node:
    """The texts that `re.fullmatch` accepts. Where other text follows the match, a `lookahead` could not see it."""
    return _Reader(pattern, clock, lookahead=lookahead).read(EMPTY)


def search(pattern: str, clock: Clock, *, wide: bool = False) -> Node:
    """The texts in which both ECMA-262 and Python find a schema's pattern or, if `wide`, in which either might.

    The two differ in their classes and their dot, and in that Python's `$` matches before a last newline.
    """
    return _Reader(pattern, clock, schema=True, wide=wide).read(ANYTHING)


class _Reader:
    """`before` and `after` are what may lie between some items and the text's ends, or None if other items do."""

    def __init__(
        self, pattern: str, clock: Clock, *, schema: bool = False, wide: bool = False, lookahead: bool = True
    ) -> None:
        self._pattern, self._clock = pattern, clock
        self._schema, self._wide, self._may_look = schema, wide, lookahead
        self._depth, self._count = 0, 1

    def read(self, margin: Node) -> Node:
        at_most(len(self._pattern), MAX_REGEX_LENGTH, "characters in a pattern")
        parsed = self._parse()
        return self._items(list(parsed), parsed.state.flags, margin, margin)

    def _parse(self) -> Any:
        try:
            return _parser.parse(self._pattern)
        except (re.error, OverflowError, ValueError) as error:
            if not self._schema:
                raise ConstraintError(f"is not a valid Python pattern: {error}.") from None
            with suppress(re.error, OverflowError, ValueError):
                return _parser.parse(ecma.to_python(self._pattern))
            raise ConstraintError(f"is not a valid pattern: {error}.") from None

    def _unsupported(self, name: str) -> ConstraintError:
        what, written = _REFUSED[name]
        found = re.finditer(rf"({written})|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]", self._pattern, re.S)
        places = [str(each.start()) for each in found if each[1]][:5]
        where = f" at position {' or '.join(places)}" if places else ""
        return ConstraintError(f"{what}{where} is not supported.")

    def _items(self, items: list[_Item], flags: int, before: Node | None, after: Node | None) -> Node:
        self._depth += 1
        at_most(self._depth, MAX_NESTING, "levels of nesting")
        while before is not None and items and (anchor := _anchor(items[0])) in _STARTS:
            lines = self._wide and anchor == "AT_BEGINNING" and bool(flags & re.MULTILINE)
            loose = nodes.overlap([before, repeat(chain(ANYTHING, _NEWLINE), 0, 1)])
            before, items = loose if lines and before is not EMPTY else EMPTY, items[1:]
        while after is not None and items and (anchor := _anchor(items[-1])) in _ENDS:
            loose = repeat(chain(_NEWLINE, ANYTHING if flags & re.MULTILINE else EMPTY), 0, 1)
            lines = self._wide and anchor == "AT_END" and after is not EMPTY
            after, items = nodes.overlap([after, loose]) if lines else EMPTY, items[:-1]

        look = next((i for i, item in enumerate(items) if item[0].name in ("ASSERT", "ASSERT_NOT")), None)
        if look is None:
            node = self._chain(items, flags, before, after)
        else:
            head = self._chain(items[:look], flags, before, None)
            at_start = EMPTY if before is EMPTY and look == 0 else None
            node = chain(head, self._lookahead(items[look], items[look + 1 :], flags, at_start, after))
        self._depth -= 1
        return node

    def _lookahead(self, item: _Item, rest: list[_Item], flags: int, before: Node | None, after: Node | None) -> Node:
        operation, (direction, body) = item
        if direction < 0 or after is None or not self._may_look:
            raise self._unsupported("LOOKBEHIND" if direction < 0 else "LOOKAHEAD")
        # Neither dialect may find what a negative lookahead forbids. For a `regex`, wide is simply what Python does.
        wide = self._wide
        self._wide = not self._schema or wide == (operation.name == "ASSERT")
        ahead = self._items(list(body), flags, before, ANYTHING)
        self._wide = wide
        tail = self._items(rest, flags, before, after)
        return nodes.overlap([tail, ahead]) if operation.name == "ASSERT" else nodes.overlap([tail], [ahead])

    def _chain(self, items: list[_Item], flags: int, before: Node | None, after: Node | None) -> Node:
        if not items:
            return chain(before or EMPTY, after or EMPTY)
        last = len(items) - 1
        parts = [self._item(x, flags, None if i else before, None if i < last else after) for i, x in enumerate(items)]
        joined: list[Node] = []
        for literal, run in groupby(parts, key=lambda part: isinstance(part, nodes.Text)):
            alike: list[Any] = list(run)
            joined += [nodes.text("".join(part.text for part in alike))] if literal else alike
        return chain(*joined)

    def _item(self, item: _Item, flags: int, before: Node | None, after: Node | None) -> Node:
        self._clock.check()
        operation, argument = item
        match operation.name:
            case "SUBPATTERN":
                _, added, removed, body = argument
                return self._items(list(body), _compiler._combine_flags(flags, added, removed), before, after)
            case "BRANCH":
                branches = [self._items(list(body), flags, before, after) for body in argument[1]]
                words = nodes.one_of(branch.text for branch in branches if isinstance(branch, nodes.Text))
                return either([words, *(branch for branch in branches if not isinstance(branch, nodes.Text))])
            case "MAX_REPEAT" | "MIN_REPEAT" if argument[:2] == (0, 1):
                return either(self._items(body, flags, before, after) for body in ([], list(argument[2])))
            case "MAX_REPEAT" | "MIN_REPEAT":
                node = self._repeat(flags, *argument)
            case "LITERAL" if not flags & re.IGNORECASE:
                node = nodes.text(chr(argument)) if not 0xD800 <= argument < 0xE000 else NOTHING
            case "LITERAL" | "NOT_LITERAL" | "IN":
                node = _character(item, flags, self._schema, self._wide)
            case "ANY":
                line_ends = ecma.LINE_ENDS if self._schema and not self._wide else [(10, 11)]
                node = ANY if flags & re.DOTALL else nodes.chars(nodes.invert(line_ends))
            case "FAILURE":
                node = NOTHING
            case name:
                raise self._unsupported(_anchor(item) or name)
        return chain(before or EMPTY, node, after or EMPTY)

    def _repeat(self, flags: int, least: int, most: int, body: Any) -> Node:
        bound = None if most == _parser.MAXREPEAT else most
        outer, self._count = self._count, self._count * max(1, bound or least)
        at_most(self._count, MAX_COUNT, "repetitions, counting nested repeats as their product")
        node = repeat(self._items(list(body), flags, None, None), least, bound)
        self._count = outer
        return node


def _anchor(item: _Item) -> str | None:
    return str(item[1].name) if item[0].name == "AT" else None


def _character(item: _Item, flags: int, schema: bool, wide: bool) -> Node:
    negated = [(_parser.NEGATE, None)] if item[0].name == "NOT_LITERAL" else []
    members = item[1] if item[0].name == "IN" else [*negated, (_parser.LITERAL, item[1])]
    plain = _class(tuple(members), flags & re.ASCII, schema, wide)
    if not flags & re.IGNORECASE:
        return plain
    # Case folding is full of exceptions (the Kelvin sign is a k), so `re` itself is asked about every cased letter.
    folded, unfolded = (set(_compile(item, each).findall(_cased())) for each in (flags, flags & ~re.IGNORECASE))
    gained, lost = ([(ord(c), ord(c) + 1) for c in each] for each in (folded - unfolded, unfolded - folded))
    return nodes.chars((plain.spans if isinstance(plain, nodes.Chars) else []) + gained, without=lost)


@lru_cache(256)
def _class(members: tuple[_Item, ...], ascii_flag: int, schema: bool, wide: bool) -> Node:
    to_python = _spans(members, lambda category: _category(category, ascii_flag))
    if not schema:
        return nodes.chars(to_python)
    to_ecma = _spans(members, lambda category: ecma.CATEGORIES[category.name])
    return nodes.chars(to_python + to_ecma) if wide else nodes.chars(to_python, without=nodes.invert(to_ecma))


def _spans(members: tuple[_Item, ...], category: Callable[[Any], list[Span]]) -> list[Span]:
    spans: list[Span] = []
    for kind, value in members:
        if kind.name == "CATEGORY":
            spans += category(value)
        elif kind.name != "NEGATE":
            spans.append((value, value + 1) if kind.name == "LITERAL" else (value[0], value[1] + 1))
    return nodes.invert(spans) if members[0][0].name == "NEGATE" else spans


def _compile(item: _Item, flags: int) -> Any:
    state = _parser.State()
    state.flags = flags
    return _compiler.compile(_parser.SubPattern(state, [item]))


def _every_character() -> str:
    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
@off_the_clock()
def _category(category: Any, ascii_flag: int) -> list[Span]:
    one = _parser.SubPattern(_parser.State(), [(_parser.IN, [(_parser.CATEGORY, category)])])
    runs = _compile((_parser.MAX_REPEAT, (1, _parser.MAXREPEAT, one)), ascii_flag or re.UNICODE.value)
    return [run.span() for run in runs.finditer(_every_character())]


@cache
@off_the_clock()
def _cased() -> str:
    letters = _every_character()[:0x20000]  # the planes above hold ideographs and private use
    return "".join(c for c in letters if c.lower() != c or c.upper() != c)
