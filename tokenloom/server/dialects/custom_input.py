"""A custom tool's input. `chat` gives it as the arguments {"input": "..."}, and OpenAI's protocols as bare text."""

import json
import re

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# The first half of a surrogate pair waits until what follows it is known.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u\w{4}|(?=[^\\]|\\[^u])))*')
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class InputDecoder:
    """Reads one call. What it gives does not depend on how the arguments are cut into pieces."""

    def __init__(self) -> None:
        self._held, self._opened = "", False

    def push(self, arguments: str) -> str:
        """The text that this piece of the arguments adds."""
        self._held += arguments
        if not self._opened:
            if not (opening := _OPENING.match(self._held)):
                return ""
            self._held, self._opened = self._held[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole  # it matches the empty text too
        self._held = self._held[whole.end() :]
        return _LONE_SURROGATE.sub("\ufffd", json.loads(f'"{whole[0]}"', strict=False))
