"""A sequence that is read once, for an embedding or a score."""

from dataclasses import dataclass

import numpy as np

from tokenloom.engine.output import Finish, Output, Usage
from tokenloom.engine.sequence import Sequence
from tokenloom.errors import GenerationError
from tokenloom.kernels.ops import Floats


@dataclass(frozen=True)
class PoolingRequest:
    """One text, as `Pooler` has checked and tokenized it. Ids past the vocabulary mark a pair's second text."""

    tokens: list[int]
    rows: int  # how many of its last positions are pooled
    priority: int = 0
    cache_scope: str = ""
    adapter: str | None = None


@dataclass(eq=False, kw_only=True)
class Pooling(Sequence):
    rows: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scored_tokens -= self.rows - 1
        self._vector: Floats | None = None

    def finish(self, vector: Floats) -> None:
        if not np.isfinite(vector).all():
            raise GenerationError("The model's output for this text is not finite.")
        self._vector, self.ending, self.scored_tokens = vector, "stop", len(self.tokens)

    def take_output(self) -> Output | None:
        if self._vector is None:
            return None
        usage = Usage(self.prompt_length, 0, self.stats.cached_tokens)
        return Output(self.id, finish=Finish("stop", 0, usage, self.stats.timing(), False), vector=self._vector)
