"""Drafts by prompt lookup: guess that the text goes on as it did when it last read like this."""

from collections import defaultdict

from tokenloom.engine.proposers.proposer import Drafts, Openings
from tokenloom.engine.sequence import Sequence

LONG_MATCH, SHORT_MATCH = 8, 3  # how many of the last tokens must have occurred before
_LONGEST_PAUSE = 16
_CHARACTERS = 0x110000  # that Unicode has


def agreement(draft: list[int], tokens: list[int]) -> int:
    """How many tokens at the start of a draft came true."""
    pairs = list(zip(draft, tokens, strict=False))
    return next((index for index, (guess, token) in enumerate(pairs) if guess != token), len(pairs))


class PromptLookup:
    fills_step = False

    def __init__(self, shortest_match: int) -> None:
        self._shortest_match = shortest_match
        self._searches: defaultdict[Sequence, _Search] = defaultdict(_Search)

    def propose(self, openings: Openings, rows: int) -> Drafts:
        drafts = {}
        for sequence, (chunk, most) in openings.items():
            search, in_flight = self._searches[sequence], len(chunk.speculative_tokens)
            if draft := search.propose(sequence.tokens, most if most < rows else rows, in_flight, self._shortest_match):
                drafts[sequence] = draft
                if (rows := rows - len(draft)) <= 0:
                    break
        return drafts

    def release(self, sequence: Sequence) -> None:
        self._searches.pop(sequence, None)


class _Search:
    """Drafts grow while they come true and pause while they do not, so wrong drafts cost little."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, which makes the search one call
        self._length = 2
        self._misses = 0
        self._resume = 0
        self._draft: list[int] = []  # the last one, which followed `_text`

    def propose(self, tokens: list[int], most: int, in_flight: int, shortest_match: int) -> list[int]:
        if self._draft:
            self._review(tokens)
        if len(tokens) < self._resume:
            return []
        if len(tokens) == len(self._text) + 1:  # as in most steps
            self._text += chr(tokens[-1] % _CHARACTERS)
        else:
            self._text += "".join([chr(token % _CHARACTERS) for token in tokens[len(self._text) :]])
        for size in (LONG_MATCH, shortest_match):
            if (at := self._text.rfind(self._text[-size:], 0, -1)) >= 0:
                count = min(most, self._length) + in_flight
                # A match near the end is a loop, and the guess is more of that loop.
                self._draft = (tokens[at + size : at + size + count] * count)[:count]
                return self._draft[in_flight:]
        return []

    def _review(self, tokens: list[int]) -> None:
        drafted, accepted = len(self._draft), agreement(self._draft, tokens[len(self._text) :])
        self._length = min(64, 2 * drafted + 1) if accepted == drafted else max(2, accepted + 1)
        self._misses = 0 if accepted else self._misses + 1
        self._resume = len(self._text) + min(2**self._misses, _LONGEST_PAUSE)
        self._draft = []
