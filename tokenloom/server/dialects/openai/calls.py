"""Finding tool calls in an answer's text. What a reader finds never depends on how the text is cut into pieces."""

import json
import re
import secrets
import string
from collections.abc import Container
from typing import Any

from tokenloom.chat.template import CALL_END, CALL_START

_HEAD = re.compile(r'[\[,]\{"name":"([^"]*)","arguments":')
# Up to the first closing tag that is not inside a string.
_INSIDE = re.compile(rf'(?>"(?:[^"\\\n]|\\.)*+"?|[^"])*?(?={CALL_END})')


class Reader:
    def __init__(self) -> None:
        self._count = 0
        self._deltas: list[dict[str, Any]] = []

    def read(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        """The content that this text settles, and one delta for each call that it begins or extends."""
        self._deltas = []
        return self._take(text, last), self._deltas

    def _take(self, text: str, last: bool) -> str:
        raise NotImplementedError

    def _begin(self, name: str) -> None:
        # Mistral's templates insist on nine letters or digits when the id comes back.
        key = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        function = {"name": name, "arguments": ""}
        self._deltas.append({"index": self._count, "id": key, "type": "function", "function": function})
        self._count += 1

    def _extend(self, arguments: str) -> None:
        if self._deltas:
            self._deltas[-1]["function"]["arguments"] += arguments
        elif arguments:
            self._deltas.append({"index": self._count - 1, "function": {"arguments": arguments}})


class ArgumentsReader(Reader):
    """The text is the arguments of one known function."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def _take(self, text: str, last: bool) -> str:
        if not self._count:
            self._begin(self._name)
        self._extend(text)
        return ""


class ListReader(Reader):
    """The text is `[{"name":"f","arguments":{...}},...]`, compact and valid, as the constraint makes it."""

    def __init__(self) -> None:
        super().__init__()
        self._head: str | None = ""  # the text since the last arguments; None inside them
        self._nesting = _Nesting()

    def _take(self, text: str, last: bool) -> str:
        for char in text:
            if self._head is None:
                self._extend(char)
                self._head = None if self._nesting.inside_after(char) else ""
                continue
            self._head += char
            if char == ":" and (found := _HEAD.search(self._head)):
                self._begin(found[1])
                self._head = None
        return ""


class _Nesting:
    """Follows JSON far enough to tell where an object ends."""

    def __init__(self) -> None:
        self._depth, self._quoted, self._escaped = 0, False, False

    def inside_after(self, char: str) -> bool:
        if self._quoted:
            self._quoted, self._escaped = self._escaped or char != '"', char == "\\" and not self._escaped
        else:
            self._quoted = char == '"'
            self._depth += (char == "{") - (char == "}")
        return self._depth > 0


class TagReader(Reader):
    """Free text with `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` in it.

    Nothing makes the model get this right, so a call is held until it is whole, and stays content if it is not a call.
    """

    def __init__(self, names: Container[str]) -> None:
        super().__init__()
        self._names = names
        self._held = ""
        self._after_call = False

    def _take(self, text: str, last: bool) -> str:
        content, held = "", self._held + text
        while (start := held.find(CALL_START)) >= 0:
            opened = held[start + len(CALL_START) :]
            closed = CALL_END in opened and _INSIDE.match(opened)
            if not (closed or last):
                break
            inside, rest = (closed[0], opened[closed.end() + len(CALL_END) :]) if closed else (opened, "")
            if self._call(inside):
                content += self._content(held[:start].rstrip())
                self._after_call = True
            else:
                content += self._content(held[: len(held) - len(rest)])
            held = rest
        if start < 0:
            start = at if (at := held.rfind("<")) >= 0 and CALL_START.startswith(held[at:]) else len(held)
        cut = len(held) if last else len(held[:start].rstrip())  # spaces beside a call are part of its markup
        self._held = held[cut:]
        return content + self._content(held[:cut])

    def _content(self, text: str) -> str:
        if self._after_call:
            text = text.lstrip()
            self._after_call = not text
        return text

    def _call(self, text: str) -> bool:
        try:
            call = json.loads(text)
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            written.encode()
            if name not in self._names or not isinstance(arguments, dict):
                return False
        except (ValueError, LookupError, TypeError, RecursionError):
            return False
        self._begin(name)
        self._extend(written)
        return True
