"""Reads calls as a model writes them, and gives their arguments as JSON, piece by piece.

The text has been through the constraint, so nothing here checks it. Each reading function is a generator that yields
when it needs more text, which lets it be written as if the text were all there.
"""

import ast
import json
import re
import secrets
import string
from collections.abc import Collection, Generator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from tokenloom.chat.markup import GEMMA_QUOTE, KINDS, CallFormat, Elements, Tags, pattern
from tokenloom.chat.messages import NAME_CHARACTER
from tokenloom.chat.output.events import ToolCall
from tokenloom.chat.tokenizing import any_of
from tokenloom.chat.tools import Tool

if TYPE_CHECKING:
    from tokenloom.constraints.arguments import Shape

T = TypeVar("T")
Reading = Generator[None, None, T]
Element = str | list[tuple[str, "Element"]]  # its text, or the elements in it by their names

DELIMITERS = "(){}[],:='\"<"  # they end a bare key or word
_BARE = rf"[^{re.escape(DELIMITERS)}]"
_QUOTES = rf"""'|"|{re.escape(GEMMA_QUOTE)}"""
_LITERAL_TOKEN = re.compile(rf"\s*+(?:(?P<mark>[][(){{}},:=])|(?P<quote>{_QUOTES})|(?P<word>{_BARE}++)(?=(?P<next>.)))")
_JSON_TOKEN = re.compile(r'[^"{}]+|.', re.S)
_STRING_TOKEN = re.compile(r"""[^\\"']+|\\.|["']""", re.S)
_MARKS = {"(": "{", ")": "}", ",": ", ", ":": ": ", "=": ": "}
_WORDS = {"True": "true", "False": "false", "None": "null"}
_FIRST_CHARACTERS = {"null": "nN", "boolean": "tTfF", "array": "[", "object": "{"}
_FIRST_CHARACTERS |= dict.fromkeys(["integer", "number"], "-0123456789")
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}  # what an empty element may stand for
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class CallReader:
    """In a format that writes no name, the first of the tools is meant."""

    def __init__(self, calls: CallFormat, tools: Sequence[Tool]) -> None:
        self._format, self._tools = calls, {tool.name: tool for tool in tools}
        self._arguments: list[str] = []  # of the current call
        self._text, self._at = "", 0
        self._calls: list[tuple[str, str]] = []  # the id and name of each
        self._pieces: dict[int, list[str]] = {}  # of arguments, since the last push
        self._reading = self._read_calls()

    def push(self, text: str) -> list[ToolCall]:
        """One event for each call that this text opens or extends."""
        self._text, self._at, self._pieces = self._text[self._at :] + text, 0, {}
        next(self._reading, None)
        return [ToolCall(index, *self._calls[index], "".join(pieces)) for index, pieces in self._pieces.items()]

    def _read_calls(self) -> Reading[None]:
        calls = self._format
        # A name ends at the first character that no name has, unless what follows it could be part of one.
        name = "+?)" if re.match(NAME_CHARACTER, calls.after_name[0]) else r"++)(?=[\s\S])"
        name = f"(?P<name>{NAME_CHARACTER}{name}" if calls.named else "(?P<name>)"
        head = pattern(*calls.before_name) + name + pattern(*calls.after_name)
        before = r"\s*" + pattern(*calls.starts) + pattern(calls.open)
        while True:
            found = yield from self._match(re.compile(before + head))
            # Mistral's templates insist on nine letters or digits when the id comes back.
            key = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
            self._pieces[len(self._calls)] = []
            self._calls.append((key, found["name"] or next(iter(self._tools))))
            self._arguments = []
            if isinstance(calls.arguments, Tags):
                yield from self._read_tagged(calls.arguments)
            elif isinstance(calls.arguments, Elements):
                yield from self._read_elements(calls.arguments.prefix)
            else:
                yield from self._read_json() if calls.arguments == "json" else self._read_literal()
            if calls.separator is None:
                return
            before = pattern(*calls.after_arguments) + pattern(calls.separator)

    def _read_json(self) -> Reading[None]:
        """An object, which is passed on in the model's own layout."""
        yield from self._match(re.compile(r"\s*(?={)"))
        depth = 0
        while True:
            token = (yield from self._match(_JSON_TOKEN))[0]
            if token == '"':
                yield from self._read_string(token)
            else:
                self._write(token)
            if not (depth := depth + (token == "{") - (token == "}")):
                return

    def _read_literal(self) -> Reading[None]:
        """A list, an object or Python's keyword arguments, with strings, keys and words in any of our notations."""
        depth = 0
        while True:
            token = yield from self._match(_LITERAL_TOKEN)
            if mark := token["mark"]:
                self._write(_MARKS.get(mark, mark))
                if not (depth := depth + (mark in "([{") - (mark in ")]}")):
                    return
            elif token["quote"] == GEMMA_QUOTE:
                yield from self._read_bare_string(GEMMA_QUOTE)
            elif token["quote"]:
                yield from self._read_string(token["quote"])
            else:
                word = token["word"].rstrip()
                self._write(_dumps(word) if token["next"] in ":=" else _WORDS.get(word, word))

    def _read_string(self, quote: str) -> Reading[None]:
        """The rest of a string with backslash escapes."""
        self._write('"')
        while (token := (yield from self._match(_STRING_TOKEN))[0]) != quote:
            self._write({"\\'": "'", '"': '\\"'}.get(token, token.replace("\t", "\\t")))
        self._write('"')

    def _read_bare_string(self, end: str, padding: str = "") -> Reading[None]:
        self._write('"')
        while (found := self._text.find(end, self._at)) < 0:
            starts = range(max(self._at, len(self._text) - len(padding + end)), len(self._text) + 1)
            held = next(at for at in starts if any(e.startswith(self._text[at:]) for e in (padding + end, end)))
            self._write(_dumps(self._text[self._at : held])[1:-1])
            self._at = held
            yield
        self._write(_dumps(self._text[self._at : found].removesuffix(padding))[1:])
        self._at = found + len(end)

    def _read_tagged(self, tags: Tags) -> Reading[None]:
        key = rf"{pattern(tags.before_key)}(?P<key>.*?){pattern(tags.after_key)}{tags.padding}"
        member = re.compile(rf"{key}|(?={pattern(*self._format.after_arguments)})", re.S)
        self._write("{")
        comma = ""
        while (name := (yield from self._match(member))["key"]) is not None:
            self._write(f"{comma}{_dumps(name)}: ")
            yield from self._read_tagged_value(tags, name)
            comma = ", "
        self._write("}")

    def _read_tagged_value(self, tags: Tags, name: str) -> Reading[None]:
        """Where no label marks a string, a value is one unless the schema allows another type that it reads as."""
        if any(tags.labels):
            label = (yield from self._match(re.compile(any_of(tags.labels))))[0]
            types: Collection[str] = [kind for kind in KINDS if tags.label(kind) == label]
        else:
            types = self._types_of(name)
        first = (yield from self._match(re.compile("(?=(.))", re.S)))[1]
        if "string" in types and not any(first in _FIRST_CHARACTERS.get(kind, "") for kind in types):
            yield from self._read_bare_string(tags.end, tags.padding)
        elif "string" not in types and first in "[{":
            yield from self._read_literal()
            yield from self._match(re.compile(rf"\s*{re.escape(tags.end)}"))
        else:
            found = yield from self._match(re.compile(f"(.*?){re.escape(tags.end)}", re.S))
            self._write(self._typed(found[1].removesuffix(tags.padding), types))

    def _read_elements(self, prefix: str) -> Reading[None]:
        tag = re.compile(rf"(?P<text>.*?){re.escape(prefix)}<(?P<closes>/?)(?P<name>[^>]*)>", re.S)
        self._write("{")
        comma = ""
        while True:
            start = yield from self._match(re.compile(rf"(?={tag.pattern})", re.S))
            if start["closes"]:
                return self._write("}")
            name = (yield from self._match(tag))["name"]
            self._write(f"{comma}{_dumps(name)}: ")
            comma = ", "
            if self._types_of(name) == {"string"}:
                yield from self._read_bare_string(f"{prefix}</")
                yield from self._match(re.compile("[^>]*>"))
            else:
                self._write_element(name, (yield from self._read_element(tag)))

    def _read_element(self, tag: re.Pattern[str]) -> Reading[Element]:
        """The rest of one that has been opened."""
        unclosed: list[tuple[str, list[tuple[str, Element]]]] = [("", [])]
        while True:
            if not (found := (yield from self._match(tag)))["closes"]:
                unclosed.append((found["name"], []))
                continue
            name, inside = unclosed.pop()
            if not unclosed:
                return inside or found["text"]
            unclosed[-1][1].append((name, inside or found["text"]))

    def _write_element(self, argument: str, root: Element) -> None:
        """Only the schema can tell 1 from "1", and an empty list from an empty string."""
        assert self._tool
        # What is left to write, in reverse. There is no recursion, since a model may nest them to any depth.
        pending: list[str | tuple[Element, Shape]] = [(root, self._tool.shape().inside(argument))]
        while pending:
            match pending.pop():
                case str(mark):
                    self._write(mark)
                case "", shape:
                    values = [value for kind, value in _EMPTY.items() if kind in shape.types]
                    self._write(next(filter(self._fits, values[:-1]), values[-1]))
                case str(text), shape:
                    self._write(self._typed(text, shape.types - {"array", "object"}))
                case list(inside), shape:
                    listed = "array" in shape.types and all(name == "item" for name, _ in inside)
                    self._write("[" if listed else "{")
                    pending.append("]" if listed else "}")
                    for index, (name, element) in reversed(list(enumerate(inside))):
                        pending.append((element, shape.inside(index if listed else name)))
                        pending.append(", " * (index > 0) + ("" if listed else f"{_dumps(name)}: "))

    def _typed(self, text: str, types: Collection[str]) -> str:
        """A bare value as JSON."""
        if "string" not in types:
            return _WORDS.get(text, text)
        value = _as_type(text, types)
        # The constraint may have let it through as a string only, as it does 5 beside integers from 10 up.
        # And a version such as 1.10 would lose a digit as a number.
        if value != "null" and not value.startswith('"'):
            respelled = value[-1].isdigit() and value != text.strip()
            if (respelled or not self._fits(value)) and self._fits(_dumps(text)):
                return _dumps(text)
        return value

    @property
    def _tool(self) -> Tool | None:
        """Of the current call. There is none while a format is being detected."""
        return self._tools.get(self._calls[-1][1])

    def _types_of(self, name: str) -> Collection[str]:
        return self._tool.types_of(name) if self._tool else {"string"}

    def _fits(self, value: str) -> bool:
        return self._tool is None or self._tool.may_begin("".join(self._arguments) + value)

    def _match(self, regex: re.Pattern[str]) -> Reading[re.Match[str]]:
        while not (found := regex.match(self._text, self._at)):
            yield
        self._at = found.end()
        return found

    def _write(self, arguments: str) -> None:
        if arguments:
            self._arguments.append(arguments)
            self._pieces.setdefault(len(self._calls) - 1, []).append(arguments)


def _as_type(text: str, types: Collection[str]) -> str:
    """As JSON, the value of one of the types that this text spells, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            kind = _JSON_TYPES.get(type(value))
            # Python would also read 1_000, 0x10 and a comment, which are more likely to be text.
            plain = parse is json.loads or text in _WORDS or kind in ("array", "object")
            if plain and (kind in types or (kind == "integer" and "number" in types)):
                return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return _dumps(text)


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
