"""Calls that a model writes before it has closed its reasoning.

Reasoning may mention a marker, or draft a whole call and then think again. So calls in it count only if they fit
their tools and the turn ends with them. Until that is known they are held back.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tokenloom.chat.output.scanner import WHITESPACE, Markers, Part, Phase

if TYPE_CHECKING:
    from tokenloom.constraints import Grammar


class EarlyCalls:
    """Takes a scanner's parts. `spelled` gives special tokens their plain names, as the grammar of `calls` has them."""

    def __init__(self, markers: Markers, calls: "Grammar | None", spelled: Callable[[bytes], bytes]) -> None:
        self.tried_a_call = False  # the reasoning holds a call's marker
        self._markers, self._calls, self._spelled = markers, calls, spelled
        self._held = bytearray()
        self._start = self._checked = 0  # where calls begin in what is held, and how many bytes of them may be such
        self._last = b""  # the end of the reasoning that has been passed on

    def push(self, scanned: list[Part]) -> list[Part]:
        """The parts that these settle."""
        if self._calls is None or not self._markers.calls_in_reasoning:
            return scanned
        parts = []
        for phase, data in scanned:
            if phase is Phase.REASONING:
                self._held += self._spelled(data)
                parts += self._settle(whole=False)
            elif data:
                parts += [*self._release(), (phase, data)]
        return parts

    def finish(self, scanned: list[Part], ended: bool) -> list[Part]:
        """The rest, given the last parts. `ended` says that the model itself ended the turn."""
        parts = self.push(scanned)
        if ended and self._checked:
            parts += self._settle(whole=True)
        if ended and self._checked:
            return [*parts, (Phase.CALLS, bytes(self._held).strip(WHITESPACE))]
        return parts + self._release()

    def _release(self) -> list[Part]:
        held, self._held, self._checked = bytes(self._held), bytearray(), 0
        return [(Phase.REASONING, held)] if held else []

    def _settle(self, whole: bool) -> list[Part]:
        """Pass on the reasoning that cannot be part of the turn's calls."""
        settled = bytearray()
        while count := self._only_reasoning(whole):
            settled += self._held[:count]
            self._last = (self._last + self._held[:count])[-len(self._markers.call_end) - 1 :]
            del self._held[:count]
            self._checked = 0
        return [(Phase.REASONING, bytes(settled))] if settled else []

    def _only_reasoning(self, whole: bool) -> int:
        """How many of the held bytes are known to be that."""
        held, markers = self._held, self._markers
        if not self._checked:
            at, marker = markers.find(held, markers.calls_in_reasoning)
            if (before := len(held[:at].rstrip(WHITESPACE))) or not marker:
                return before
            self.tried_a_call = True
            self._start, self._checked = at, len(marker)
            # The later half of a run of calls may depend on the half that was refused.
            if markers.call_end and self._last.endswith(markers.call_end):
                return at + 1
        return 0 if self._may_be_calls(whole) else self._start + 1

    def _may_be_calls(self, whole: bool) -> bool:
        """They are checked each time that their length has doubled, so the work grows no faster than they do."""
        assert self._calls is not None
        while (stop := self._start + 2 * self._checked) <= len(self._held):
            if not self._calls.allows(bytes(self._held[self._start : stop]).rstrip(WHITESPACE)):
                return False
            self._checked *= 2
        return not whole or self._calls.matches(bytes(self._held).strip(WHITESPACE))
