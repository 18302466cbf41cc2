"""What a grammar leaves for the model to choose at one place: a mask, and the text that is fixed from there."""

import re
from dataclasses import dataclass
from itertools import accumulate

from tokenloom.constraints.limits import Clock, ConstraintError
from tokenloom.constraints.matcher import Matcher
from tokenloom.constraints.spelling import Spelling
from tokenloom.sampling.guide import Mask

_WINDOW = 96  # bytes of fixed text that are read ahead at a time
_MARGIN = 32  # of a full window's last bytes, where the tokenizer might split otherwise if it saw more
_LAYOUT = re.compile(rb'[\s"{}\[\],:]+')


@dataclass(slots=True)
class Choices:
    """These depend only on the place, so answers share them. The habit is used for drafts alone."""

    mask: Mask  # of text tokens
    accepting: bool
    text: bytes  # which every match goes on with
    tokens: tuple[int, ...]  # the tokenizer's own for that text
    fixed: list[int]  # the first of those, which no token that reaches past the text could replace
    habit: int | None = None  # the token last chosen here, if it was layout or fixed text
    streak: int = 1  # how often in a row the same has been chosen

    @property
    def likely(self) -> int | None:
        if self.habit is not None and self.streak > 1:
            return self.habit
        return self.tokens[0] if self.tokens else None

    def note(self, token: int, piece: bytes) -> None:
        # Values are never learned: the time that a draft saves would tell one caller what another was answered.
        habit = token if self.text.startswith(piece) or _LAYOUT.fullmatch(piece) else -1
        self.streak = self.streak + 1 if self.habit in (None, habit) and habit >= 0 else 0
        self.habit = habit


def look_ahead(matcher: Matcher, spelling: Spelling, known: bytes, clock: Clock) -> Choices:
    """`known` is text that is already known to be fixed here."""
    mask, accepting = matcher.mask(), matcher.accepting
    text, following = known, b""
    if not accepting and (known or len(matcher.next_bytes()) == 1):
        scout = matcher.copy()
        scout.take_bytes(known)
        while len(following := scout.next_bytes()) == 1 and not scout.accepting and len(text) < _WINDOW:
            clock.check()
            scout.take_bytes(following)
            text += following
    tokens = spelling.tokenize(text) if text else ()
    if max(tokens, default=0) >= spelling.width:
        raise ConstraintError("needs a byte that this model has no token for.")
    settled = len(text) - _MARGIN if len(text) == _WINDOW else _first_crossing(spelling, text, following)
    ends = accumulate(len(spelling.pieces[token]) for token in tokens)
    return Choices(mask, accepting, text, tokens, [t for t, end in zip(tokens, ends, strict=True) if end <= settled])


def _first_crossing(spelling: Spelling, text: bytes, following: bytes) -> int:
    """Where the first token starts that could reach from the text into one of the bytes that may follow it."""
    for start in range(len(text)):
        rest = text[start:]
        if spelling.begins_a_token(rest) and any(spelling.begins_a_token(rest + bytes([b])) for b in following):
            return start
    return len(text)
