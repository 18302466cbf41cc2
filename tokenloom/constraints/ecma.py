"""ECMA-262, the dialect of a schema's patterns: its syntax that Python lacks, and its classes that differ."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache
from itertools import groupby

from tokenloom.constraints import nodes
from tokenloom.constraints.limits import MAX_REGEX_LENGTH, at_most, off_the_clock
from tokenloom.constraints.nodes import Span

LINE_ENDS: list[Span] = [(0x0A, 0x0B), (0x0D, 0x0E), (0x2028, 0x202A)]  # which a dot does not match

_DIGIT = [(0x30, 0x3A)]
_WORD = [*_DIGIT, (0x41, 0x5B), (0x5F, 0x60), (0x61, 0x7B)]
_LONE_SPACES = (0x20, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF)
_SPACE = [(0x09, 0x0E), (0x2000, 0x200B), *LINE_ENDS, *((code, code + 1) for code in _LONE_SPACES)]
_CLASSES = {"DIGIT": _DIGIT, "WORD": _WORD, "SPACE": _SPACE}
CATEGORIES = {f"CATEGORY_{name}": spans for name, spans in _CLASSES.items()}
CATEGORIES |= {f"CATEGORY_NOT_{name}": nodes.invert(spans) for name, spans in _CLASSES.items()}

_LONG_NAMES = {"Letter": "L", "Mark": "M", "Number": "N", "Punctuation": "P", "Symbol": "S", "Separator": "Z"}
_LONG_NAMES |= {"Uppercase_Letter": "Lu", "Lowercase_Letter": "Ll", "Decimal_Number": "Nd"}
_ESCAPE = r"\\(?:(?P<sign>[pP])\{(?P<property>\w+)\}|u\{(?P<code>[0-9a-fA-F]{1,6})\}|c(?P<control>[a-zA-Z])|.)"
_OUTSIDE = re.compile(rf"{_ESCAPE}|\[(?P<negated>\^?+)(?P<members>(?:\\.|[^\]\\])*+)\]|(?P<group>\(\?<\w+>)", re.S)
_INSIDE = re.compile(rf"{_ESCAPE}|(?P<dash>(?<=\\[dwsDWS])-|-(?=\\[dwsDWSpP]))", re.S)


def to_python(pattern: str) -> str:
    """The pattern in Python's syntax. What neither dialect has is left for Python's parser to name."""
    size = len(pattern)

    def rewrite(found: re.Match[str]) -> str:
        nonlocal size
        written = _outside(found, rewrite) if found.re is _OUTSIDE else _inside(found)
        at_most(size := size + len(written), 10 * MAX_REGEX_LENGTH, "or more characters with its classes written out")
        return written

    return _OUTSIDE.sub(rewrite, pattern)


def _outside(found: re.Match[str], rewrite: Callable[[re.Match[str]], str]) -> str:
    if found["group"]:
        return "(?:"
    if found["members"] == "":
        return r"[\s\S]" if found["negated"] else r"[^\s\S]"
    if found["members"]:
        return f"[{found['negated']}{_INSIDE.sub(rewrite, found['members'])}]"
    return f"[{_inside(found)}]" if found["property"] else _inside(found)


def _inside(found: re.Match[str]) -> str:
    if found["property"] and (spans := _property(found["property"])):
        spans = spans if found["sign"] == "p" else nodes.invert(spans)
        return "".join(f"{re.escape(chr(first))}-{re.escape(chr(end - 1))}" for first, end in spans)
    if found["code"]:
        return rf"\U{int(found['code'], 16):08x}"
    if found["control"]:
        return rf"\x{ord(found['control']) % 32:02x}"
    return r"\-" if found[0] == "-" else found[0]


def _property(name: str) -> list[Span]:
    """The characters of a general category such as `Lu`, or of a group of them such as `L`."""
    name = _LONG_NAMES.get(name, name)
    return [span for category, span in _general_categories() if name in (category, category[0])]


@cache
@off_the_clock()
def _general_categories() -> list[tuple[str, Span]]:
    runs, first = [], 0
    for category, run in groupby(unicodedata.category(chr(code)) for code in range(0x110000)):
        end = first + sum(1 for _ in run)
        runs.append((category, (first, end)))
        first = end
    return runs
