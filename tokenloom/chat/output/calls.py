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
from typing import TypeVar

from tokenloom.chat.formats import GEMMA_QUOTE, CallFormat, Tags, pattern
from tokenloom.chat.messages import NAME_CHARACTER
from tokenloom.chat.output.events import ToolCall
from tokenloom.chat.tools import Tool

T = TypeVar("T")
Reading = Generator[None, None, T]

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
        name = rf"(?P<name>{NAME_CHARACTER}++)(?=[\s\S])" if calls.named else "(?P<name>)"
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
        """Nothing marks a string here. A value is one unless the schema allows another type that it reads as."""
        tool = self._tools.get(self._calls[-1][1])
        types = tool.types_of(name) if tool else {"string"}
        first = (yield from self._match(re.compile("(?=(.))", re.S)))[1]
        if "string" in types and not any(first in _FIRST_CHARACTERS.get(kind, "") for kind in types):
            yield from self._read_bare_string(tags.end, tags.padding)
        elif "string" not in types and first in "[{":
            yield from self._read_literal()
            yield from self._match(re.compile(rf"\s*{re.escape(tags.end)}"))
        else:
            found = yield from self._match(re.compile(f"(.*?){re.escape(tags.end)}", re.S))
            text = found[1].removesuffix(tags.padding)
            value = _as_type(text, types) if "string" in types else _WORDS.get(text, text)
            # The constraint may have let it through as a string only, as it does 5 beside integers from 10 up.
            # And a version such as 1.10 would lose a digit as a number.
            if tool and "string" in types and value != "null" and not value.startswith('"'):
                before, respelled = "".join(self._arguments), value[-1].isdigit() and value != text.strip()
                if (respelled or not tool.may_begin(before + value)) and tool.may_begin(before + _dumps(text)):
                    value = _dumps(text)
            self._write(value)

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
