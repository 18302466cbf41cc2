"""What a mixer or a feed-forward is to the layer that holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

from tokenloom.kernels.ops import Batch, Cache, Matrix, Rows
from tokenloom.models.reader import Reader


@dataclass
class ForwardPass(Generic[Batch, Rows, Cache]):
    """What the parts share during one step."""

    batch: Batch
    caches: Sequence[Cache]  # at the indices that `Reader.keep` gave
    layer_inputs: Sequence[Rows] = ()  # for families that give every layer an input of its own
    outputs_only: bool = False  # the rows that need no logits have been dropped


# (step, x, residual) to residual + part(x). The residual may be overwritten, and may be x itself, or None.
Forward = Callable[[ForwardPass[Batch, Rows, Cache], Rows, Rows | None], Rows]
# (step, x): write the rows to a mixer's cache, where its result is not wanted.
Store = Callable[[ForwardPass[Batch, Rows, Cache], Rows], object]


class Part(Protocol):
    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        """Read the weights, and ask for the caches that the part keeps."""
