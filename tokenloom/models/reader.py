"""From names in a checkpoint to weights in the kernels' own form."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Generic, Protocol, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.kernels.cache import CacheSpec
from tokenloom.kernels.ops import Batch, Cache, DeviceArray, Floats, Kernels, Matrix, Norm, Rows
from tokenloom.kernels.weights import Linear, LowRank, Weight

RowIndex = slice | NDArray[np.int64]


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def tensor(self, name: str) -> Tensor: ...

    def weight(self, name: str) -> Weight: ...

    def adapters(self, name: str) -> dict[int, LowRank]: ...

    def ignore(self, pattern: str) -> None:
        """Tensors whose names hold a match of this regex are knowingly left unread."""


@dataclass(frozen=True)
class Projection:
    """A linear layer in a checkpoint. Indexing takes some of its outputs, as in a fused gate_up_proj[:size]."""

    name: str
    outputs: int
    bias: bool = False
    transposed: bool = False  # stored [inputs, outputs]
    rows: RowIndex | None = None

    def __getitem__(self, rows: RowIndex) -> Self:
        return replace(self, rows=rows if self.rows is None else np.arange(self.outputs)[self.rows][rows])

    def split(self, *sizes: int) -> list[Self]:
        return [self[sum(sizes[:i]) : sum(sizes[: i + 1])] for i in range(len(sizes))]

    @property
    def width(self) -> int:
        """How many outputs are taken."""
        return self.outputs if self.rows is None else len(np.arange(self.outputs)[self.rows])


@dataclass(frozen=True)
class RmsNorm:
    name: str | None  # None has no weight
    eps: float
    offset: float = 0.0  # added to the stored weight
    gain: float = 1.0  # multiplies the result
    parameter: str = "weight"  # what the weight is called


@dataclass(frozen=True)
class LayerNorm:
    name: str
    eps: float


AnyNorm = RmsNorm | LayerNorm


class Reader(Generic[Batch, Rows, Matrix, Cache]):
    """Reads names under a prefix. Shapes are checked against the config here, because the kernels trust them."""

    def __init__(
        self, source: TensorSource, kernels: Kernels[Batch, Rows, Matrix, Cache], hidden: int, context: int
    ) -> None:
        self.source = source
        self.kernels = kernels
        self.hidden = hidden
        self.context = context
        self.prefix = ""
        self.layer = 0
        self.cache_specs: list[CacheSpec] = []
        self.sparsities = [1]  # each router adds its experts for every one that a token uses
        self.kv_caches: dict[int, int] = {}  # by layer, for later layers that share them
        self._tables: dict[object, DeviceArray] = {}

    def under(self, prefix: str, layer: int = 0) -> Self:
        inner = copy(self)
        inner.prefix, inner.layer = self.prefix + prefix, layer
        return inner

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.source

    def keep(self, spec: CacheSpec) -> int:
        """Ask for a cache. The result is its index in `ForwardPass.caches`."""
        self.cache_specs.append(spec)
        return len(self.cache_specs) - 1

    def matrix(self, parts: Sequence[Projection], inputs: int, *, gated: bool = False, precise: bool = False) -> Matrix:
        return self.kernels.pack(self.linears(parts, inputs), gated=gated, precise=precise)

    def linears(self, parts: Sequence[Projection], inputs: int) -> list[Linear]:
        stored = {part.name: part for part in parts}  # several parts may be cut from one tensor
        whole = {name: self._linear(part, inputs) for name, part in stored.items()}
        return [whole[part.name] if part.rows is None else whole[part.name][part.rows] for part in parts]

    def _linear(self, part: Projection, inputs: int) -> Linear:
        name = f"{self.prefix}{part.name}.weight"
        weight = self.source.weight(name)
        # A quantized weight is always [outputs, inputs], whatever the family does with a plain one.
        if part.transposed and isinstance(weight, Tensor):
            _check_shape(name, weight, (inputs, part.outputs))
            weight = weight.T
        _check_shape(name, weight, (part.outputs, inputs))
        bias = self.tensor(f"{part.name}.bias", part.outputs) if part.bias else None
        return Linear(weight, bias, self.adapters(part, inputs))

    def adapters(self, part: Projection, inputs: int) -> dict[int, LowRank]:
        name = f"{self.prefix}{part.name}.weight"
        adapters = self.source.adapters(name)
        for adapter in adapters.values():
            _check_shape(f"{name}'s lora_A", adapter.a, (len(adapter.a), inputs))
            _check_shape(f"{name}'s lora_B", adapter.b, (part.outputs, len(adapter.a)))
        return adapters

    def tensor(self, name: str, *shape: int) -> Tensor:
        """As it is stored, and possibly mapped from its file."""
        tensor = self.source.tensor(self.prefix + name)
        _check_shape(self.prefix + name, tensor, shape)
        return tensor

    def values(self, name: str, *shape: int) -> Floats:
        return self.tensor(name, *shape).to(torch.float32, copy=True).numpy()

    def floats(self, name: str, *shape: int) -> DeviceArray:
        return self.on_device(self.values(name, *shape))

    def on_device(self, values: ArrayLike) -> DeviceArray:
        return self.kernels.to_device(np.asarray(values, np.float32))

    def norm(self, norm: AnyNorm, size: int | None = None) -> Norm:
        size = size or self.hidden
        if isinstance(norm, LayerNorm):
            weight, bias = self.floats(f"{norm.name}.weight", size), self.floats(f"{norm.name}.bias", size)
            return Norm(weight, bias, norm.eps, centered=True)
        weight = self.values(f"{norm.name}.{norm.parameter}", size) if norm.name else np.ones(size, np.float32)
        return Norm(self.on_device((weight + norm.offset) * norm.gain), None, norm.eps, centered=False)

    def optional_norm(self, norm: AnyNorm | None, size: int | None = None) -> Norm | None:
        return self.norm(norm, size) if norm else None

    def per_position(self, table: Callable[[int], ArrayLike], positions: int) -> DeviceArray:
        """Layers share such a table, which is large in a long context."""
        if (table, positions) not in self._tables:
            self._tables[table, positions] = self.on_device(table(positions))
        return self._tables[table, positions]


def _check_shape(name: str, weight: Weight, expected: tuple[int, ...]) -> None:
    if weight.shape != expected:
        raise StartupError(f"The weight {name} has shape {tuple(weight.shape)}, and the config implies {expected}.")
