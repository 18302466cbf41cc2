"""What a sequence has published: its text, its log-probabilities and how it ended."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenloom.engine.output import Output
from tokenloom.kernels.sampling import SampledToken
from tokenloom.sampling.text import TextStream


@dataclass(eq=False, kw_only=True, slots=True)
class Answer:
    """Gathers tokens into the next Output. A token that is published here is never taken back."""

    pieces: Sequence[bytes]  # each token's text
    text: TextStream = field(default_factory=TextStream)
    silent_end_tokens: frozenset[int] = frozenset()  # these add no text when they end the answer
    special_text: Mapping[int, bytes] = field(default_factory=dict)  # of tokens that may be shown or be in a stop
    show_special: bool = False
    new_text: str = ""  # at first, the echo of the prompt

    new_tokens: list[int] = field(default_factory=list)
    new_scores: list[SampledToken] | None = None  # None unless log-probabilities were asked for
    prompt_scores: list[SampledToken] | None = None
    min_tokens: int = 0
    length: int = 0  # tokens published
    first_token: float | None = None

    def publish(self, token: int, last: bool) -> bool:
        """Add a token, and say whether it completes a stop string."""
        self.new_tokens.append(token)
        self.length += 1
        if self.min_tokens:
            self.text.ignore_stops = self.length <= self.min_tokens
        if last and token in self.silent_end_tokens:
            return False
        if piece := self.pieces[token]:
            self.new_text += self.text.push(piece)
        elif token in self.special_text:
            self.new_text += self.text.push_special(self.special_text[token].decode(), self.show_special)
        return self.text.stopped

    def take(self, sequence: int) -> Output:
        """What has been published since the last call."""
        output = Output(sequence, self.new_text, self.new_tokens, self.new_scores)
        self.new_text, self.new_tokens = "", []
        if self.new_scores is not None:
            self.new_scores = []
        if self.first_token is None:
            self.first_token = time.monotonic()
            output.prompt_scores = self.prompt_scores
        return output
