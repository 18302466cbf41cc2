"""Speculation by prompt lookup: guess that the text goes on as it did when it last read like this."""

_CONTEXTS = (8, 3)  # how many of the last tokens must have occurred before, best first
_LONGEST_PAUSE = 16


class Drafter:
    """Drafts grow while they come true and pause while they do not, so wrong guesses cost little."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, which makes the search one call
        self._length = 2
        self._misses = 0
        self._resume = 0

    def propose(self, tokens: list[int], most: int) -> list[int]:
        if len(tokens) < self._resume:
            return []
        self._text += "".join([chr(token % 0x110000) for token in tokens[len(self._text) :]])
        for size in _CONTEXTS:
            if (at := self._text.rfind(self._text[-size:], 0, -1)) >= 0:
                count = min(most, self._length)
                # A match near the end is a loop, and the guess is more of that loop.
                return (tokens[at + size : at + size + count] * count)[:count]
        return []

    def review(self, drafted: int, accepted: int) -> None:
        self._length = min(64, 2 * drafted + 1) if accepted == drafted else max(2, accepted + 1)
        self._misses = 0 if accepted else self._misses + 1
        self._resume = len(self._text) + min(2**self._misses, _LONGEST_PAUSE)
