"""Drafts by prompt lookup: guess that the text goes on as it did when it last read like this."""

LONG_MATCH, SHORT_MATCH = 8, 3  # how many of the last tokens must have occurred before
_LONGEST_PAUSE = 16


def agreement(draft: list[int], tokens: list[int]) -> int:
    """How many tokens at the start of a draft came true."""
    pairs = list(zip(draft, tokens, strict=False))
    return next((index for index, (guess, token) in enumerate(pairs) if guess != token), len(pairs))


class PromptLookup:
    """Drafts grow while they come true and pause while they do not, so wrong drafts cost little."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, which makes the search one call
        self._length = 2
        self._misses = 0
        self._resume = 0
        self._draft: list[int] = []  # the last one, which followed `_text`

    def propose(self, tokens: list[int], most: int, in_flight: int = 0, shortest_match: int = SHORT_MATCH) -> list[int]:
        """What may follow the tokens, after those `in_flight`, which are sampled but not known yet."""
        if self._draft:
            self._review(tokens)
        if len(tokens) < self._resume:
            return []
        self._text += "".join([chr(token % 0x110000) for token in tokens[len(self._text) :]])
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
