"""JSON strings as nodes: lengths, patterns, formats and escapes."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenloom.sampling.constraints import nodes, regex
from tokenloom.sampling.constraints.limits import Clock, ConstraintError
from tokenloom.sampling.constraints.nodes import ANY, ANYTHING, EMPTY, NOTHING, Node, chain, either, text

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOURS = r"T(\d{1,6}H(\d{1,6}M(\d{1,6}S)?)?|\d{1,6}M(\d{1,6}S)?|\d{1,6}S)"
_DAYS = r"(\d{1,4}Y(\d{1,4}M(\d{1,6}D)?)?|\d{1,4}M(\d{1,6}D)?|\d{1,6}D)"
_LABEL = r"[a-zA-Z\d]{1,20}(-[a-zA-Z\d]{1,8}){0,2}"
_HOST = rf"({_LABEL}\.){{1,5}}[a-zA-Z]{{2,18}}"
_OCTET, _HEX = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUPS = ["", *(f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{count}}}" for count in range(8))]
_IPV6 = "|".join([_GROUPS[8], *(f"{_GROUPS[n]}::({'|'.join(_GROUPS[: 8 - n])})" for n in range(8))])
_PATH = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{_HEX})*"
_URI = rf"[a-z][a-z\d+.-]{{0,15}}://({_HOST}|localhost|{_IPV4})(:([1-5]\d{{4}}|\d{{1,4}}))?([/?]{_PATH})?(#{_PATH})?"
_UUID = f"{_HEX}{{8}}-{_HEX}{{4}}-%s{_HEX}{{3}}-%s{_HEX}{{3}}-{_HEX}{{12}}"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_DAYS}({_HOURS})?|{_HOURS}|\d{{1,6}}W)",
    "email": rf"[\w+-]{{1,24}}(\.[\w+-]{{1,12}}){{0,3}}@{_HOST}",
    "hostname": f"{_HOST}|{_LABEL}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "uri": _URI,
    "uuid": _UUID % (_HEX, _HEX),
    **{f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(["password", "binary", "path"], "(?s:.*)"),
}

_QUOTE = text('"')
_ESCAPED = [*range(0x20), ord('"'), ord("\\")]


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class Strings:
    """The strings of one schema. Each character has one spelling, so overlaps of the spellings are exact."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._patterns: dict[tuple[str, bool], Node] = {}
        self._escaped: dict[Node, Node] = {EMPTY: EMPTY, NOTHING: NOTHING}

    def contents(self, schemas: Sequence[dict[str, Any]]) -> Node:
        """The texts that all the schemas allow."""
        parts = [self.pattern(schema["pattern"]) for schema in schemas if "pattern" in schema]
        for name in (schema["format"] for schema in schemas if "format" in schema):
            if name not in FORMATS:
                raise ConstraintError(f"format {name!r:.60} is not supported; use one of {', '.join(FORMATS)}.")
            parts.append(self.pattern(rf"(?a)^({FORMATS[name]})\Z"))
        least, most = bounds(schemas, "Length")
        if least or most is not None:
            parts.append(nodes.repeat(ANY, least, most))
        return nodes.overlap(parts or [ANYTHING])

    def pattern(self, pattern: str, *, exact: bool = False) -> Node:
        if (pattern, exact) not in self._patterns:
            try:
                self._patterns[pattern, exact] = regex.search(pattern, self._clock, exact=exact)
            except ConstraintError as error:
                raise ConstraintError(f"pattern {pattern!r:.60}: {error}") from None
        return self._patterns[pattern, exact]

    def quoted(self, contents: Node) -> Node:
        for node in nodes.bottom_up(contents):
            if node not in self._escaped:
                self._clock.check()
                self._escaped[node] = self._escape(node)
        return nodes.lexeme(chain(_QUOTE, self._escaped[contents], _QUOTE))

    def _escape(self, node: Node) -> Node:
        if isinstance(node, nodes.Text):
            return text(dumps(node.text)[1:-1])
        if not isinstance(node, nodes.Chars):
            return replace(node, parts=tuple(self._escaped[part] for part in node.parts))
        codes = [code for code in _ESCAPED if code in node]
        plain = nodes.chars(node.spans, without=[(code, code + 1) for code in codes]) if codes else node
        return either([plain, nodes.one_of(dumps(chr(code))[1:-1] for code in codes)])


def bounds(schemas: Sequence[dict[str, Any]], noun: str) -> tuple[int, int | None]:
    """The tightest of the keywords `min<noun>` and `max<noun>`."""
    least = max((int(schema.get(f"min{noun}", 0)) for schema in schemas), default=0)
    return least, min((int(schema[f"max{noun}"]) for schema in schemas if f"max{noun}" in schema), default=None)
