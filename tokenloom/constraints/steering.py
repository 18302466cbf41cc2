"""Finding an ending that fits a budget."""

import codecs
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from tokenloom.constraints.automaton import Automaton
from tokenloom.constraints.limits import Clock
from tokenloom.constraints.spelling import Spelling, allows, tokens_in
from tokenloom.constraints.states import State
from tokenloom.sampling.guide import Mask

_TRIED = 16  # the shortest ending in bytes is not always the shortest in tokens
_SEARCHED = 2  # of these, how many are also spelled in the fewest tokens there are
_FEW_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Place:
    """How far an answer has come. `owed` is the healed prefix, and `partial` a character that is under way."""

    automaton: Automaton
    spelling: Spelling
    state: State
    owed: bytes = b""
    partial: bytes = b""

    def after(self, data: bytes, clock: Clock) -> "Place":
        if not data:
            return self
        data = self.partial + data[len(self.owed) :]
        text, used = codecs.utf_8_decode(data, "strict", False)
        return Place(self.automaton, self.spelling, self.automaton.read(self.state, text, clock), b"", data[used:])

    def is_alive(self, clock: Clock) -> bool:
        return any(state.distance < math.inf for _, state in self._whole_characters(clock))

    def narrowed(self, mask: Mask, clock: Clock) -> Mask:
        """Take out of llguidance's mask the tokens that would repeat a unique item, or break a wide object."""
        spelled = self.state.spells_in_wide_object
        if not (spelled or self.state.guarded):
            return mask
        suspects = tokens_in(mask)
        if len(suspects) > _FEW_TOKENS and not spelled:
            rests = (rest.encode()[len(self.partial) :] for rest in self.automaton.repeats(self.state))
            heads = {lead + rest for rest in rests if rest for lead in (b"", b" ")}
            near = {token for head in heads for token in self.spelling.within(head) + self.spelling.starting_with(head)}
            suspects = [token for token in near if token < self.spelling.width and allows(mask, token)]
        pieces = self.spelling.pieces
        # Runs of whitespace are most of the tokens between values, and there they repeat nothing.
        suspects = [token for token in suspects if len(pieces[token]) == 1 or not pieces[token].isspace()]
        return mask & ~self.spelling.mask(t for t in suspects if not self.after(pieces[t], clock).is_alive(clock))

    def instead_of(self, piece: bytes, clock: Clock) -> list[int]:
        """For a token that `narrowed` left in, as there were too many to try, and that turns out to be wrong.

        It is cut short, as `"}` is to `"` while a member is missing. If nothing is left, an ending is begun.
        """
        starts = (piece[:end] for end in range(len(piece) - 1, 0, -1))
        start = next((start for start in starts if self.after(start, clock).is_alive(clock)), None)
        if start is None:
            start = b"".join(self.spelling.pieces[token] for token in self.ending(clock) or ())[:1]
        return list(self.spelling.tokenize(start))

    def fits(self, budget: int, clock: Clock) -> bool:
        # An ending never takes more tokens than bytes, so far from the budget there is nothing to tokenize.
        if not self.partial and len(self.owed) + self.state.distance <= budget:
            return True
        return any(len(ending) <= budget for ending in self._endings(clock))

    def ending(self, clock: Clock) -> list[int] | None:
        """The fewest tokens that we can find from here to a full match."""
        return min(map(list, self._endings(clock)), key=len, default=None)

    def _whole_characters(self, clock: Clock) -> list[tuple[bytes, State]]:
        """The bytes that must come before anything else can, and the state after them, in each way."""
        if not self.partial:
            return [(self.owed, self.state)]
        letters = self.automaton.letters([self.state], *_code_points(self.partial))
        return [(c.encode()[len(self.partial) :], self.automaton.read(self.state, c, clock)) for c in letters]

    def _endings(self, clock: Clock) -> Iterator[tuple[int, ...]]:
        starts = sorted(self._whole_characters(clock), key=lambda start: start[1].distance)
        texts = ((head, text.encode()) for head, state in starts for text in self.automaton.endings(state, clock))
        for index, (head, text) in enumerate(islice(texts, _TRIED)):
            clock.check()
            for spell in [self.spelling.tokenize, self.spelling.fewest][: 1 + (index < _SEARCHED)]:
                for parts in [[head + text], [head, text]] if head else [[text]]:
                    tokens = sum(map(spell, parts), ())
                    if max(tokens, default=0) < self.spelling.width:
                        yield tokens


def _code_points(partial: bytes) -> tuple[int, int]:
    """The span of the characters whose UTF-8 starts with these bytes."""
    size = 2 if partial[0] < 0xE0 else 3 if partial[0] < 0xF0 else 4
    code = partial[0] & 0x7F >> size
    for byte in partial[1:]:
        code = code << 6 | byte & 0x3F
    shift = 6 * (size - len(partial))
    return max(code << shift, (0x80, 0x800, 0x10000)[size - 2]), min(code + 1 << shift, 0x110000)
