"""The guides: one for a constraint, and one for token healing without a constraint."""

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import GenerationError, RequestError
from tokenloom.sampling.constraints.limits import BURST_SECONDS, STEP_SECONDS, Clock, ConstraintError
from tokenloom.sampling.constraints.matcher import Matcher
from tokenloom.sampling.constraints.spelling import Spelling
from tokenloom.sampling.constraints.steering import Place


class HealingGuide:
    """The first token starts with the prefix, and the rest are free."""

    finished = steered = False

    def __init__(self, spelling: Spelling, prefix: bytes) -> None:
        self._mask = spelling.mask(spelling.starting_with(prefix)) if prefix else None

    def begin(self) -> list[int]:
        return []

    def mask(self) -> NDArray[np.int32] | None:
        return self._mask

    def advance(self, token: int) -> list[int]:
        self._mask = None
        return [token]


class ConstraintGuide:
    """Masks and forced tokens come from the matcher. Given a `place`, an ending always fits what is left."""

    def __init__(
        self,
        kind: str,
        spelling: Spelling,
        matcher: Matcher,
        place: Place | None,
        clock: Clock,
        *,
        budget: int,
        finish_match: bool,
        end_tokens: frozenset[int],
        prefix: bytes,
    ) -> None:
        self.finished = self.steered = False
        self._kind, self._spelling, self._matcher, self._place = kind, spelling, matcher, place
        self._left, self._finish_match, self._prefix = budget, finish_match, prefix
        self._end_tokens, self._end_mask = end_tokens, spelling.mask(end_tokens)
        self._credit = BURST_SECONDS
        self._mask: NDArray[np.int32] | None = None
        if place and not place.fits(budget, clock):
            needed = len(place.ending(clock) or ())
            raise RequestError(
                "max_length",
                f"the shortest match that we can find for {kind} needs {needed:,} tokens, and {budget:,} are allowed. "
                "Raise it, or set finish_match to false.",
            )
        matcher.mask()  # first, because it does the forcing without the GIL
        self._first = [] if prefix else self._extend([], clock)
        if not self.finished:
            self._mask = self._allowed()

    def begin(self) -> list[int]:
        return self._first

    def mask(self) -> NDArray[np.int32]:
        if self._mask is None:
            clock = Clock(self._credit)
            try:
                self._mask = self._allowed()
                self._charge(clock)
            except ConstraintError as error:
                raise GenerationError(f"{self._kind}: {error}") from None
        return self._mask

    def advance(self, token: int) -> list[int]:
        self._mask = None
        clock = Clock(min(self._credit + STEP_SECONDS, BURST_SECONDS))
        try:
            if token in self._end_tokens and not self._prefix and self._matcher.accepting:
                self.finished = True
                return [token]
            tokens = self._extend([token], clock)
            self._charge(clock)
        except (ConstraintError, UnicodeDecodeError) as error:
            raise GenerationError(f"{self._kind}: {error}") from None
        return tokens

    def _charge(self, clock: Clock) -> None:
        clock.check()
        self._credit = clock.left

    def _allowed(self) -> NDArray[np.int32]:
        if self._prefix:
            pieces, skip = self._spelling.pieces, len(self._prefix)
            healed = self._spelling.starting_with(self._prefix)
            mask = self._spelling.mask(token for token in healed if self._matcher.allows(pieces[token][skip:]))
        else:
            # An end token may have text of its own, and must not end the answer where that text would be allowed.
            mask = self._matcher.mask() & ~self._end_mask
            mask = mask | self._end_mask if self._matcher.accepting else mask
        if not np.count_nonzero(mask):
            raise ConstraintError("allows no token of this model here.")
        return mask

    def _extend(self, chosen: list[int], clock: Clock) -> list[int]:
        """The chosen tokens and those they force, or as many of the two as leave room for an ending."""
        place = self._place and self._place.after(chosen, clock)
        if place and not place.fits(self._left - len(chosen), clock):
            return self._steer([], clock)
        self._take(chosen, place)
        forced = self._matcher.forced()
        place = place and place.after(forced, clock)
        if place and forced and not place.fits(self._left - len(forced), clock):
            return self._steer(chosen, clock)
        forced = forced[: self._left]
        self._take(forced, place)
        if self._matcher.accepting:
            exhausted = not np.count_nonzero(self._matcher.mask())
            self.steered = self._finish_match and not self._left and not exhausted
            self.finished = exhausted or self.steered
        return chosen + forced

    def _steer(self, kept: list[int], clock: Clock) -> list[int]:
        ending = self._place and self._place.ending(clock)
        self._take(ending or [], None)
        if self._left < 0 or not self._matcher.accepting:
            raise ConstraintError("has no ending from here.")
        self.finished = self.steered = True
        return kept + (ending or [])

    def _take(self, tokens: list[int], place: Place | None) -> None:
        if self._prefix:
            self._matcher.take_bytes(b"".join(self._spelling.pieces[token] for token in tokens)[len(self._prefix) :])
        else:
            self._matcher.take(tokens)
        self._prefix, self._place = b"", place
        self._left -= len(tokens)
