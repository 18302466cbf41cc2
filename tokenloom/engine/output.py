"""What the worker says about a request, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenloom.errors import TokenloomError
from tokenloom.kernels.sampling import SampledToken
from tokenloom.sampling.stops import Piece

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Timing:
    queue_ms: float
    first_token_ms: float
    total_ms: float


@dataclass(frozen=True)
class Finish:
    finish_reason: FinishReason
    seed: int
    usage: Usage
    timing: Timing
    steered: bool
    stop_string: str | None = None  # the one that ended the answer
    warnings: tuple[str, ...] = ()


@dataclass(slots=True)
class Output:
    """What one step added to one answer. A request's last output, and only that, has `finish` or `error`."""

    id: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: list[SampledToken] | None = None  # one for each token, if log-probabilities were asked for
    pieces: list[Piece] = field(default_factory=list)  # the text, a token at a time, with the markup in it
    prompt_scores: list[SampledToken] | None = (
        None  # for all prompt tokens but the first; comes once, in the first output
    )
    finish: Finish | None = None
    error: TokenloomError | None = None
    vector: Any = None  # a pooled row, as a numpy array, in place of tokens

    @property
    def last(self) -> bool:
        return self.finish is not None or self.error is not None

    def as_json(self) -> dict[str, Any]:
        """The shape of /generate's answer and of its events."""
        fields: dict[str, Any] = {"text": self.text, "token_ids": self.token_ids}
        if self.scores is not None:
            fields["logprobs"] = [score.logprob for score in self.scores]
        if finish := self.finish:
            fields |= {"finish_reason": finish.finish_reason, "seed": finish.seed}
            fields |= {"usage": vars(finish.usage).copy(), "timing": vars(finish.timing).copy()}
            if finish.steered:
                fields["steered"] = True
            if finish.warnings:
                fields["warnings"] = list(finish.warnings)
        return fields


def join(outputs: Sequence[Output]) -> Output:
    """Consecutive outputs of one request, as one."""
    first, last = outputs[0], outputs[-1]
    tokens = [token for output in outputs for token in output.token_ids]
    scores = None if first.scores is None else [score for output in outputs for score in output.scores or ()]
    text = "".join(output.text for output in outputs)
    pieces = [piece for output in outputs for piece in output.pieces]
    return Output(first.id, text, tokens, scores, pieces, first.prompt_scores, last.finish, last.error, last.vector)
