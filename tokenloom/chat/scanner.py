"""Cuts an answer into reasoning, text and calls at its markers.

The guide and the reader both follow an answer with this, so they cannot disagree about where a call begins. What it
finds does not depend on how the answer is cut into tokens.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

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


Part = tuple[Phase, bytes]


@dataclass(slots=True)
class Scanner:
    """Whitespace beside a marker is markup. The calls are passed on whole, with the marker that began them."""

    markers: Markers
    phase: Phase
    trimming: bool  # leading whitespace is markup here
    held: bytes = b""  # whitespace and the beginning of what may be a marker
    length: int = 0  # of everything pushed so far
    entered: tuple[tuple[int, Phase], ...] = ()  # each later phase, with the offset of its marker or its first byte
    unmarked: bool = False  # this phase began without a marker

    @classmethod
    def start(cls, markers: Markers) -> "Scanner":
        return cls(markers, markers.first, markers.trim_first or markers.first is Phase.REASONING)

    def copy(self) -> "Scanner":
        return Scanner(self.markers, self.phase, self.trimming, self.held, self.length, self.entered, self.unmarked)

    @property
    def expected(self) -> Mapping[bytes, Phase]:
        """The markers that count here. A turn reasons once, before anything else."""
        if self.phase is not Phase.OPENING:
            return self.markers.inside.get(self.phase, {})
        opening = self.markers.opening
        return {m: phase for m, phase in opening.items() if phase is not Phase.REASONING} if self.entered else opening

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
        expected = self.expected
        for marker, phase in expected.items():
            if text.startswith(marker):
                self._enter(phase, text, len(marker))
                return True
        if any(marker.startswith(text) for marker in expected):
            return False
        self.begin_unmarked()
        return True

    def _go_on(self, parts: list[Part]) -> bool:
        """Pass on what cannot be markup, and say whether a marker has ended the phase."""
        text = self.held.lstrip(WHITESPACE) if self.trimming else self.held
        expected = self.expected
        found = min(((at, marker) for marker in expected if (at := text.find(marker)) >= 0), default=None)
        end = found[0] if found else min((_partial_start(text, marker) for marker in expected), default=len(text))
        if settled := text[:end].rstrip(WHITESPACE) if expected else text:
            parts.append((self.phase, settled))
            self.trimming = False
        if found:
            self._enter(expected[found[1]], text[end:], len(found[1]))
        else:
            self.held = text[len(settled) :]
        return found is not None

    def _enter(self, phase: Phase, text: bytes, marker_length: int) -> None:
        self.phase, self.entered = phase, (*self.entered, (self.length - len(text), phase))
        self.unmarked = False
        self.trimming = phase is Phase.REASONING or (phase is Phase.OPENING and self.markers.trim_later)
        self.held = text if phase is Phase.CALLS else text[marker_length:]


def _partial_start(text: bytes, marker: bytes) -> int:
    """Where the longest end of `text` that could still grow into `marker` begins."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
