"""The guides: one for a constraint, and one for token healing without a constraint."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from tokenloom.constraints.limits import BURST_SECONDS, STEP_SECONDS, Clock, ConstraintError, blaming
from tokenloom.constraints.position import Position
from tokenloom.constraints.spelling import Spelling, allows
from tokenloom.constraints.steering import Place
from tokenloom.errors import FieldName, GenerationError, RequestError
from tokenloom.sampling.guide import Mask

_MAX_FORCED = 256  # tokens in one step


class HealingGuide:
    """The first token starts with the prefix, and the rest are free."""

    finished = steered = False
    warnings = ()

    def __init__(self, spelling: Spelling, prefix: bytes) -> None:
        self._mask = spelling.mask(spelling.starting_with(prefix)) if prefix else None

    def begin(self) -> list[int]:
        return []

    def mask(self) -> Mask | None:
        return self._mask

    def advance(self, token: int) -> list[int]:
        self._mask = None
        return [token]

    def draft(self, most: int) -> list[int]:
        return []

    def masks(self, draft: Sequence[int]) -> list[Mask | None]:
        return [self._mask, *[None] * len(draft)]

    def may_stop(self, offset: int) -> bool:
        return True


class ConstraintGuide:
    """Keeps an answer within its grammar and, with `finish_match`, always leaves room for an ending.

    If what the model would say unconstrained is a match, it says just that, token for token. Even fixed text can be
    split into tokens in several ways, so there the model samples without a mask, and its token stands if it fits.
    Once one does not, the model is overruled: its free answer was no match. From then on fixed text is written for
    it, as the tokenizer would split it, with no steps spent.
    """

    def __init__(
        self,
        name: str,
        warnings: tuple[str, ...],
        position: Position,
        clock: Clock,
        *,
        budget: int,
        finish_match: bool,
        ends: frozenset[int],
    ) -> None:
        self.finished = self.steered = False
        self.warnings = warnings
        self._name, self._position, self._spelling = name, position, position.spelling
        self._left, self._finish_match, self._ends = budget, finish_match, ends
        self._overruled = False
        self._size = 0  # of the answer, in bytes
        self._credit = BURST_SECONDS
        if position.place and not self._fits(position.place, 0, clock):
            needed = len(position.place.ending(clock) or ())
            raise RequestError(
                "max_length",
                "the shortest match that we can find for ",
                FieldName(name),
                f" needs {needed:,} tokens, and {budget:,} are allowed. Raise it, or set finish_match to false.",
            )
        if not position.owed:
            self._finish_if_done(clock)
        if not self.finished:
            self._mask(clock)  # so that a grammar which cannot even begin is refused before the answer starts

    def begin(self) -> list[int]:
        return []

    def mask(self) -> Mask | None:
        with self._charged() as clock:
            return self._mask(clock)

    def advance(self, token: int) -> list[int]:
        self._credit = min(self._credit + STEP_SECONDS, BURST_SECONDS)
        with self._charged() as clock:
            choices = self._position.choices(clock)
            tokens = self._advance(token, clock)
            if tokens and self._spelling.pieces[tokens[0]]:
                choices.note(tokens[0], self._spelling.pieces[tokens[0]])
            return tokens

    def draft(self, most: int) -> list[int]:
        tokens: list[int] = []
        with self._charged() as clock:
            if self._position.owed or self._position.choices(clock).likely is None:
                return tokens
        with self._rehearsal() as (guide, clock):
            while len(tokens) < most and not guide.finished and guide._left:
                clock.check()
                if (token := guide._position.choices(clock).likely) is None or not guide._may_sample(token, clock):
                    break
                tokens += guide._advance(token, clock)
        return tokens[:most]

    def masks(self, draft: Sequence[int]) -> list[Mask | None]:
        masks = [self.mask()]
        if not draft:
            return masks
        with self._rehearsal() as (guide, clock):
            while (done := len(masks) - 1) < len(draft) and guide._may_sample(draft[done], clock):
                clock.check()
                tokens = guide._advance(draft[done], clock)
                if guide.finished or not guide._left or tokens != list(draft[done : done + len(tokens)]):
                    break
                masks += [*[None] * (len(tokens) - 1), guide._mask(clock)]
        return masks

    def may_stop(self, offset: int) -> bool:
        with self._charged():
            matcher = self._position.matcher.copy()
            matcher.take_back(self._size - offset)
            return matcher.accepting

    @contextmanager
    def _charged(self) -> Iterator[Clock]:
        clock = Clock(self._credit)
        with blaming(self._name):
            yield clock
            clock.check()
        self._credit = clock.left

    @contextmanager
    def _rehearsal(self) -> Iterator[tuple["ConstraintGuide", Clock]]:
        """A copy to try a draft on, with the time that this answer can spare. A fault only cuts the draft short."""
        guide = copy.copy(self)
        guide._position = self._position.copy()
        allowance = min(STEP_SECONDS, self._credit - BURST_SECONDS / 2)
        clock = Clock(allowance)
        with suppress(ConstraintError):
            yield guide, clock
        self._credit = max(self._credit - (allowance - clock.left), min(self._credit, BURST_SECONDS / 4))

    def _mask(self, clock: Clock) -> Mask | None:
        position, spelling = self._position, self._spelling
        if owed := position.owed:
            healed = spelling.starting_with(owed)
            mask = spelling.mask(t for t in healed if position.matcher.allows(spelling.pieces[t][len(owed) :]))
        else:
            choices, ends = position.choices(clock), spelling.cached_mask(self._ends)
            if choices.fixed:
                return None
            # An end token may have text of its own, and must not end the answer where that text would be allowed.
            mask = choices.mask | ends if choices.accepting else choices.mask & ~ends
        if not np.count_nonzero(mask):
            raise ConstraintError("allows no token of this model here.")
        return mask

    def _may_sample(self, token: int, clock: Clock) -> bool:
        mask = self._mask(clock)
        return mask is None or allows(mask, token)

    def _advance(self, token: int, clock: Clock) -> list[int]:
        position = self._position
        if position.owed:
            return self._extend([token], clock)
        choices = position.choices(clock)
        if token in self._ends and choices.accepting:
            self.finished = True
            return [token]
        allowed = allows(choices.mask, token) and token not in self._ends
        if not choices.fixed:
            if not allowed:
                raise GenerationError(f"{self._name}: token {token} was sampled, which its mask did not allow.")
            if (place := position.place) and place.automaton.is_stricter:
                piece = self._spelling.pieces[token]
                if not place.after(piece, clock).is_alive(clock):
                    return self._extend(place.instead_of(piece, clock), clock)
        elif self._overruled or not allowed or not self._fits(position.place_after([token], clock), 1, clock):
            self._overruled = True
            return self._extend(choices.fixed, clock)
        return self._extend([token], clock)

    def _extend(self, tokens: list[int], clock: Clock) -> list[int]:
        """Take the tokens and then any forced ones, as far as they leave room for an ending."""
        position = self._position
        taken: list[int] = []
        while tokens:
            place = position.place_after(tokens, clock)
            if not self._fits(place, len(tokens), clock):
                return taken + self._steer(clock)
            taken += self._take(tokens[: self._left], place if len(tokens) <= self._left else None)
            forcing = self._overruled and self._left and len(taken) < _MAX_FORCED
            tokens = position.choices(clock).fixed if forcing else []
        self._finish_if_done(clock)
        return taken

    def _fits(self, place: Place | None, spent: int, clock: Clock) -> bool:
        if place is None:
            return True
        return place.fits(self._left - spent, clock) if self._finish_match else place.is_alive(clock)

    def _steer(self, clock: Clock) -> list[int]:
        place = self._position.place
        ending = self._take(((place and place.ending(clock)) or [])[: self._left], None)
        self.finished = self.steered = self._position.matcher.accepting
        if not self.finished and (self._left or self._finish_match):
            raise ConstraintError("has no ending from here.")
        return ending

    def _take(self, tokens: list[int], place: Place | None) -> list[int]:
        self._position.take(tokens, place)
        self._left -= len(tokens)
        self._size += sum(len(self._spelling.pieces[token]) for token in tokens)
        return tokens

    def _finish_if_done(self, clock: Clock) -> None:
        if self._position.matcher.accepting:
            exhausted = not np.count_nonzero(self._position.choices(clock).mask)
            self.steered = self._finish_match and not self._left and not exhausted
            self.finished = exhausted or self.steered
