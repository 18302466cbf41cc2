"""Finds stop strings in an answer's text, and holds back the tokens in which one may be beginning."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

Piece = str | int  # a token's text, or the id of a special token that is markup


class Written(NamedTuple):
    """What one token adds to an answer."""

    piece: Piece
    text: str  # as the caller sees it
    searched: str  # as a stop string sees it, which for a special token may be a name that is not shown
    offset: int  # how many bytes of the answer come before its end or, if it is a special token, before it
    special: bool = False


class StopStrings:
    """`may_stop` is asked whether a stop string counts, given how many bytes of the answer come before it."""

    def __init__(self, stops: Sequence[str], keep: bool = False) -> None:
        self.found: str | None = None
        self.may_stop: Callable[[int], bool] | None = None
        self.ignored = False  # while set, a stop string that is completed is ordinary text
        self._keep = keep
        self._starts = dict.fromkeys(stops, 0)  # each with the first place in the held text where it may still begin
        self._first_characters = re.compile("|".join(sorted({re.escape(stop[0]) for stop in stops})))
        self._held: deque[Written] = deque()
        self._text = ""  # of what is held, as it is searched

    def names(self, special: str) -> bool:
        return any(special in stop for stop in self._starts)

    def cannot_matter(self, text: str) -> bool:
        """Whether this next text can be passed on without a `push`, as most can."""
        return not self._held and not self._first_characters.search(text)

    def push(self, written: Written) -> list[Written]:
        """The tokens that are settled by this one. The last is cut short if a stop string is `found`."""
        self._held.append(written)
        text = self._text = self._text + written.searched
        # The stop that is completed first wins, so the cut does not depend on where tokens end.
        places = ((self._find(stop, start), stop) for stop, start in self._starts.items())
        if found := [(at + len(stop), at, stop) for at, stop in places if at >= 0]:
            _, cut, self.found = min(found)
            settled = self._release(cut)
            last = self._held[0].text[: cut - len(text) + len(self._text)] + (self.found if self._keep else "")
            self._held.clear()
            return [*settled, Written(last, last, last, written.offset)]
        starts = {stop: _unfinished(text, stop, start) for stop, start in self._starts.items()}
        settled = self._release(min(starts.values()))
        self._starts = {stop: start - len(text) + len(self._text) for stop, start in starts.items()}
        return settled

    def finish(self) -> list[Written]:
        """What was held back for a stop string that never came."""
        return self._release(len(self._text))

    def _release(self, limit: int) -> list[Written]:
        settled, length = [], 0
        while self._held and length + len(self._held[0].searched) <= limit:
            settled.append(self._held.popleft())
            length += len(settled[-1].searched)
        self._text = self._text[length:]
        return settled

    def _find(self, stop: str, start: int) -> int:
        at = -1 if self.ignored else self._text.find(stop, start)
        while at >= 0 and not self._counts(at, at + len(stop)):
            at = self._text.find(stop, at + 1)
        return at

    def _counts(self, start: int, stop: int) -> bool:
        """A special token that one stop string names is not cut in two by another."""
        (first, into_first), (last, into_last) = self._token_at(start), self._token_at(stop - 1)
        for token, is_cut in (first, into_first > 0), (last, into_last + 1 < len(last.searched)):
            if token.special and is_cut and self.names(token.searched):
                return False
        shift = into_first if first.special else -len(first.searched[into_first:].encode())
        return self.may_stop is None or self.may_stop(first.offset + shift)

    def _token_at(self, at: int) -> tuple[Written, int]:
        """The token that wrote this character of the held text, and the character's place in it."""
        start = len(self._text)
        for token in reversed(self._held):
            if (start := start - len(token.searched)) <= at:
                break
        return token, at - start


def _unfinished(text: str, stop: str, start: int) -> int:
    """Where the longest end of `text` that could still grow into `stop` begins."""
    at = text.find(stop[0], max(start, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
