"""Tokenizes a text of any length in bounded memory.

A tokenizer takes up to 500 bytes for each character that it is given, and the allocator keeps them. So a long text is
read in overlapping windows, each of which takes over at a place where it agrees with the one before.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

Encoder = Callable[[str], "Encoding"]  # it adds no special tokens, and neither pads nor truncates

WINDOW = 32_768  # characters
_MARGIN = 512  # a window's edge changes no token that is this far from the word at that edge
# Some tokenizers put a space before a text, which can shift every token in a run such as "......". A lead takes it.
_LEADS = ("", "\n", "0")


def encoder_of(tokenizer: "Tokenizer") -> Encoder:
    # Unlike `encode`, this lets go of the GIL.
    return lambda text: tokenizer.encode_batch([text], add_special_tokens=False)[0]


def token_runs(encode: Encoder, text: str) -> Iterator[list[int]]:
    """The text's ids, a run at a time. It is read only as far as the caller asks.

    They are those of the whole text unless one word fills a quarter of a window and its start depends on its end. That
    takes a Unigram model and a repeated pattern, where the run's length decides which of its pieces comes first.
    """
    if len(text) <= WINDOW:
        yield encode(text).ids
        return
    window, done = _Window(encode, text, 0), 0
    while window.stop < len(text):
        last_word = window.boundary(window.stop - _MARGIN)
        start = window.boundary(last_word - 3 * _MARGIN)
        seam = start + _MARGIN
        for lead in _LEADS:
            following = _Window(encode, text, start, lead)
            if following.tokens_near(seam) == window.tokens_near(seam):
                break
        yield window.ids[done : window.index(seam)]
        window, done = following, following.index(seam)
    yield window.ids[done:]


class _Window:
    """The tokens of a part of a text. Positions count characters from the start of the whole text."""

    def __init__(self, encode: Encoder, text: str, start: int, lead: str = "") -> None:
        self.stop, self._origin = start + WINDOW, start - len(lead)
        self._encoding: Any = encode(lead + text[start : self.stop])
        self.ids: list[int] = self._encoding.ids
        self._indices = range(len(self.ids))

    def index(self, position: int) -> int:
        """Of the first token that starts at the position or after it."""
        return bisect_left(self._indices, position, key=self._start)

    def boundary(self, position: int) -> int:
        """The nearest start of a word up to this position, or else that of a token, if either is within reach."""
        token = bisect_right(self._indices, position, key=self._start) - 1
        if token >= 0:
            word_of = self._encoding.token_to_word
            for first in (bisect_left(self._indices, word_of(token), key=word_of), token):
                if self._start(first) > position - WINDOW // 4:
                    return self._start(first)
        return position

    def tokens_near(self, position: int) -> list[tuple[int, int]]:
        near = range(self.index(position), self.index(position + _MARGIN))
        return [(self._start(token), self.ids[token]) for token in near]

    def _start(self, token: int) -> int:
        start: int = self._encoding.token_to_chars(token)[0]
        return self._origin + start
