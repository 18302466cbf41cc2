"""Building a decoder from its tensors' names and shapes alone, on kernels that keep nothing.

It meets every fault of a real load but those in the values, and tells what the layers keep between steps.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.kernels.precision import Precision
from tokenloom.kernels.weights import Linear, LowRank, QuantizedWeight, Weight
from tokenloom.models.checkpoints.checkpoint import Checkpoint


@dataclass(frozen=True)
class Shapes:
    """A checkpoint in which every value is one, and takes no memory."""

    checkpoint: Checkpoint
    read: set[str] = field(default_factory=set)

    def __contains__(self, name: str) -> bool:
        return name in self.checkpoint

    def tensor(self, name: str) -> Tensor:
        shape = self.checkpoint.shape(name)
        self.checkpoint.refuse_unscaled([name])
        self.read.add(name)
        return torch.ones(()).expand(shape)

    def weight(self, name: str) -> Weight:
        ones, stored = self.tensor(name), self.checkpoint.tensors[name]
        if stored.dtype:
            return ones
        codes = torch.ones((), dtype=torch.uint8).expand(ones.shape)
        return QuantizedWeight(codes, bits=8, group=ones.shape[-1], scales=ones[..., :1])

    def adapters(self, name: str) -> dict[int, LowRank]:
        return self.checkpoint.adapters(name)

    def ignore(self, pattern: str) -> None:
        self.checkpoint.ignore(pattern)

    def refuse_unread(self) -> None:
        """A bias that nothing reads is harmless if it is zero, which only a real load can see."""
        unread = (name for name in self.checkpoint.names() if name not in self.read and not name.endswith(".bias"))
        self.checkpoint.refuse_unread(unread)


@dataclass(frozen=True)
class NoKernels:
    """As much of `Kernels` as a decoder calls while it loads."""

    precision: Precision

    def to_device(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    to_host = to_device

    def pack(self, parts: Sequence[Linear], **options: bool) -> object:
        return object()

    def pack_experts(self, experts: Iterable[Sequence[Linear]], count: int, **options: bool) -> object:
        return sum(1 for _ in experts)
