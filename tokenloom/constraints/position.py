"""Where an answer stands in its grammar, as both llguidance and the automaton see it."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from tokenloom.constraints.choices import Choices, look_ahead
from tokenloom.constraints.limits import STEP_SECONDS, Clock, OutOfTimeError
from tokenloom.constraints.matcher import Matcher
from tokenloom.constraints.spelling import Spelling
from tokenloom.constraints.states import State
from tokenloom.constraints.steering import Place

_SHARED_BYTES = 4 << 20  # of masks, for each grammar


class Position:
    """The matcher gives masks. The automaton's `place` gives endings, and a key by which answers share their masks.

    Where the key is all that the automaton is followed for, it is dropped if it proves slow.
    `owed` is what token healing took from the prompt: the next token starts with it, and it is no part of the match.
    """

    def __init__(
        self, spelling: Spelling, matcher: Matcher, place: Place | None, shared: dict[State, Choices], steered: bool
    ) -> None:
        self.spelling, self.matcher, self.place = spelling, matcher, place
        self.owed = b""
        self._needs_place = steered or bool(place and place.automaton.is_stricter)
        self._shared = shared
        self._choices: Choices | None = None
        self._fixed_text = b""

    def copy(self) -> "Position":
        other = copy.copy(self)
        other.matcher = self.matcher.copy()
        return other

    def owe(self, prefix: bytes) -> None:
        self.owed, self.place = prefix, self.place and replace(self.place, owed=prefix)

    def choices(self, clock: Clock) -> Choices:
        if self._choices is None:
            key = self.place.state if self.place and not self.place.partial else None
            self._choices = self._shared.get(key) if key else None
            if self._choices is None:
                self._choices = self._look_ahead(clock)
                if len(self._shared) * self._choices.mask.nbytes > _SHARED_BYTES:
                    self._shared.clear()
                if key:
                    self._shared[key] = self._choices
        return self._choices

    def place_after(self, tokens: Sequence[int], clock: Clock) -> Place | None:
        return self._read(self._spell(tokens), clock)

    def take(self, tokens: Sequence[int], place: Place | None) -> None:
        """`place` is what `place_after` gave for these tokens."""
        data = self._spell(tokens)[len(self.owed) :]
        if self.owed:
            self.matcher.take_bytes(data)
        else:
            self.matcher.take(tokens)
        self._fixed_text = self._choices.text[len(data) :] if self._choices else b""
        self.owed, self.place, self._choices = b"", place, None

    def take_bytes(self, data: bytes, clock: Clock) -> None:
        self.matcher.take_bytes(data)
        self.place, self._choices, self._fixed_text = self._read(data, clock), None, b""

    def _spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join([self.spelling.pieces[token] for token in tokens])

    def _read(self, data: bytes, clock: Clock) -> Place | None:
        if self._needs_place or not self.place:
            return self.place and self.place.after(data, clock)
        try:
            return self.place.after(data, Clock(STEP_SECONDS / 4))
        except OutOfTimeError:
            return None

    def _look_ahead(self, clock: Clock) -> Choices:
        choices = look_ahead(self.matcher, self.spelling, self._fixed_text, clock)
        if self.place:
            choices.mask = replace(self.place, owed=b"").narrowed(choices.mask, clock)
        return choices
