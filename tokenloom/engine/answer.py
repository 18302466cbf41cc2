"""What a sequence has published: its text, its log-probabilities and how it ended."""

import time
from dataclasses import dataclass, field

from tokenloom.engine.output import Output
from tokenloom.kernels.sampling import SampledToken
from tokenloom.sampling.detokenizer import Detokenizer


@dataclass(eq=False, kw_only=True, slots=True)
class Answer:
    """Gathers tokens into the next Output. A token that is published here is never taken back."""

    text: Detokenizer
    silent_end_tokens: frozenset[int] = frozenset()  # these add no text when they end the answer
    echo: str = ""  # of the prompt, before the first text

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
        if self.min_tokens and self.text.stops:
            self.text.stops.ignored = self.length <= self.min_tokens
        if not (last and token in self.silent_end_tokens):
            self.text.push(token)
        return self.text.stopped

    def take(self, sequence: int) -> Output:
        """What has been published since the last call."""
        text, pieces = self.text.take()
        output = Output(sequence, text, self.new_tokens, self.new_scores, pieces)
        self.new_tokens = []
        if self.new_scores is not None:
            self.new_scores = []
        if self.first_token is None:
            self.first_token = time.monotonic()
            output.prompt_scores = self.prompt_scores
            if self.echo:
                output.text, output.pieces = self.echo + text, [self.echo, *pieces]
        return output
