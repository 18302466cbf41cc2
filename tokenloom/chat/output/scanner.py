"""Cuts an answer into reasoning, text and calls at its markers.

The guide and the reader both follow an answer with this, so they cannot disagree about where a call begins. What it
finds does not depend on how the answer is cut into tokens.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import chain

WHITESPACE = b" \t\r\n"


class Phase(Enum):
    OPENING = auto()  # before a part of the answer, while it is not known which
    REASONING = auto()
    TEXT = auto()
    CALLS = auto()


@dataclass(frozen=True, kw_only=True)
class Markers:
    """The markers that count in one turn, each with the phase that it begins."""

    first: Phase
    opening: Mapping[bytes, Phase] = field(default_factory=dict)  # they count only before any other text of a part
    inside: Mapping[Phase, Mapping[bytes, Phase]] = field(default_factory=dict)  # they count anywhere in that phase
    unmarked: Phase = Phase.TEXT  # of a part that begins with none of them
    drop_first_space: bool = False  # as SentencePiece does when it decodes
    # Whether whitespace before such a part is markup: at the very start, and after a marker.
    trim_first: bool = False
    trim_later: bool = True
    reasons_again: bool = False  # or else a turn reasons once, before anything else
    calls_in_reasoning: tuple[bytes, ...] = ()  # spelled out; they count only as `EarlyCalls` says
    call_end: bytes = b""  # spelled out

    @cached_property
    def later_opening(self) -> Mapping[bytes, Phase]:
        return {m: phase for m, phase in self.opening.items() if self.reasons_again or phase is not Phase.REASONING}

    def find(self, text: bytes | bytearray, markers: Collection[bytes]) -> tuple[int, bytes | None]:
        """Where the first of these markers begins or may be beginning, and which it is if that is known by now."""
        for first in self._first_bytes.finditer(text) if markers else ():
            if (marker := _marker_at(text, first.start(), markers)) is not None:
                return first.start(), marker or None
        return len(text), None

    @cached_property
    def _first_bytes(self) -> re.Pattern[bytes]:
        markers = chain(self.calls_in_reasoning, *self.inside.values())
        return re.compile(b"|".join(sorted({re.escape(marker[:1]) for marker in markers})))


Part = tuple[Phase, bytes]
_INTERRUPTIONS = (Phase.TEXT, Phase.REASONING)  # text goes on after a stray marker, and after reasoning
_UNDECIDED = b""


@dataclass(slots=True)
class Scanner:
    """The calls are passed on whole, with the marker that began them.

    Whitespace beside a marker is markup, except where text goes on after it: there it keeps two words apart.
    """

    markers: Markers
    phase: Phase
    trimming: bool  # leading whitespace is markup here
    held: bytes = b""  # whitespace and the beginning of what may be a marker
    length: int = 0  # of everything pushed so far
    entered: tuple[tuple[int, Phase], ...] = ()  # each later phase, with the offset of its marker or its first byte
    unmarked: bool = False  # this phase began without a marker
    interrupted: bool = False  # text has been broken off by reasoning

    @classmethod
    def start(cls, markers: Markers) -> "Scanner":
        return cls(markers, markers.first, markers.trim_first or markers.first is Phase.REASONING)

    def copy(self) -> "Scanner":
        place = self.held, self.length, self.entered, self.unmarked, self.interrupted
        return Scanner(self.markers, self.phase, self.trimming, *place)

    @property
    def expected(self) -> Mapping[bytes, Phase]:
        """The markers that count here."""
        if self.phase is not Phase.OPENING:
            return self.markers.inside.get(self.phase, {})
        return self.markers.later_opening if self.entered else self.markers.opening

    @property
    def partial_marker(self) -> bytes:
        return self.held.lstrip(WHITESPACE)

    def push(self, data: bytes) -> list[Part]:
        """The parts that these bytes settle."""
        first, self.length = not self.length, self.length + len(data)
        if first and self.markers.drop_first_space:
            data = data.removeprefix(b" ")
        parts: list[Part] = []
        self.held += data
        while self._open() if self.phase is Phase.OPENING else self._go_on(parts):
            pass
        return parts

    def flush(self) -> list[Part]:
        """What was held back for a marker that never came."""
        if begun := [marker for marker in self.expected if self.partial_marker.startswith(marker)]:
            self.held = self.partial_marker[max(map(len, begun)) :]  # a whole one, which might have grown into another
        held, self.held = self.held, b""
        if self.phase is Phase.OPENING:
            return [(self.markers.unmarked, held.lstrip(WHITESPACE) if self.trimming else held)] if held else []
        return [(self.phase, held)] if held else []

    def begin_unmarked(self) -> None:
        """Leave an opening for the part that has no marker."""
        self.phase, self.unmarked = self.markers.unmarked, True
        self.entered += ((self.length - len(self.partial_marker if self.trimming else self.held), self.phase),)

    def _open(self) -> bool:
        """Enter the phase that the held bytes begin, if that is known by now."""
        if not (text := self.partial_marker):
            return False
        if (marker := _marker_at(text, 0, self.expected)) is None:
            self.begin_unmarked()
        elif marker:
            self._enter(self.expected[marker], text, len(marker))
        return marker != _UNDECIDED

    def _go_on(self, parts: list[Part]) -> bool:
        """Pass on what cannot be markup, and say whether a marker has ended the phase."""
        text = self.held.lstrip(WHITESPACE) if self.trimming else self.held
        expected = self.expected
        end, marker = self.markers.find(text, expected)
        goes_on = not expected or (marker and self.phase is Phase.TEXT and expected[marker] in _INTERRUPTIONS)
        if settled := text[:end] if goes_on else text[:end].rstrip(WHITESPACE):
            parts.append((self.phase, settled))
            self.trimming = False
        if marker:
            self._enter(expected[marker], text[end:], len(marker))
        else:
            self.held = text[len(settled) :]
        return bool(marker)

    def _enter(self, phase: Phase, text: bytes, marker_length: int) -> None:
        self.interrupted |= self.phase is Phase.TEXT and phase is Phase.REASONING
        if phase is not self.phase:
            self.phase, self.entered = phase, (*self.entered, (self.length - len(text), phase))
            self.unmarked = False
        trim_opening = self.markers.trim_later and not self.interrupted
        self.trimming = phase is Phase.REASONING or (phase is Phase.OPENING and trim_opening)
        self.held = text if phase is Phase.CALLS else text[marker_length:]


def _marker_at(text: bytes | bytearray, at: int, markers: Collection[bytes]) -> bytes | None:
    """The longest marker that begins there, if any. It is undecided while the text could grow into a longer one."""
    found, left = None, len(text) - at
    for marker in markers:
        if len(marker) > left and marker.startswith(text[at:]):
            return _UNDECIDED
        if text.startswith(marker, at) and len(marker) > len(found or b""):
            found = marker
    return found
