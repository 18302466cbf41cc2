"""Ends a suggestion for an editor between two of its lines."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class LineLimits:
    """0 is no limit."""

    indent: int = 0  # the fewest spaces and tabs that a line after the first may begin with
    seconds: float = 0  # after the first token, from when the next line break is the last


class LineCutter:
    """Reads one answer."""

    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._began: float | None = None
        self._indent: int | None = None  # of the current line, for as long as it holds nothing else

    def end_in(self, text: str) -> int | None:
        """How much of this next piece belongs to the answer, if the answer ends in it."""
        now, limits = time.monotonic(), self._limits
        if self._began is None:
            self._began = now
        for at, character in enumerate(text):
            if self._indent is not None:
                if character in " \t":
                    self._indent += 1
                    continue
                if self._indent < limits.indent:
                    return at
                self._indent = None
            if character == "\n":
                if 0 < limits.seconds < now - self._began:
                    return at + 1
                self._indent = 0
        return None
