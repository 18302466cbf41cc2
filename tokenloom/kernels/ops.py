"""The operations that the decoder and the sampler are written in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from tokenloom.kernels.step import Draw, Pick, Step

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

HOST_CACHE_SHARE = 0.4  # of the memory that the weights leave, where the cache shares it with everything else

# Each set of kernels has its own form of these, and only passes them back to itself.
Batch = Any  # a Step, as `compile` hands it to the forward function
Rows = Any  # activations, [rows, width]
Matrix = Any  # packed weights
Cache = Any  # one layer's keys and values


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm if `centered`. The tensors are float32, on the kernels' device."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


@dataclass(frozen=True)
class Attention:
    """One layer's attention, over rows laid out as [query heads | key heads | value heads]."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int  # a query sees this many positions, its own included; 0 is all
    rotary: Tensor | None  # float32 [positions, 2, r / 2]: cosines, sines. Dimension i < r / 2 pairs with i + r / 2.
    query_norm: Norm | None = None  # RMS norms over each head, before the rotation
    key_norm: Norm | None = None


class Kernels(Protocol):
    name: str
    repeatable: bool  # a row's result is bit-equal whatever else the step holds
    device: torch.device
    dtype: torch.dtype  # of the weights, unless they are quantized, and of the cache

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, table: bool = False) -> Matrix:
        """Copy a host weight [outputs, inputs] into the kernels' own form.

        A gated weight is the gate's rows, then the up projection's. A table is for `embed`, and is never quantized.
        """

    def allocate(self, layers: int, kv_heads: int, head_size: int, blocks: int) -> Sequence[Cache]: ...

    def free_memory(self) -> int:
        """Bytes that the device can still hold."""

    def cache_room(self, rehearse: Callable[[], object]) -> int:
        """Bytes to spare for the cache. `rehearse` runs the largest step, for kernels that need to measure one."""

    def compile(self, forward: Callable[[Batch], Rows]) -> Callable[[Step], Tensor]:
        """Make a function of these operations runnable. Its float32 result is valid until the next run.

        `forward` may be traced, so it must call the same operations for every step.
        """

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None) -> Rows: ...

    def project(
        self,
        x: Rows,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Rows | None = None,
    ) -> Rows:
        """residual + activation(norm(x) @ matrix + bias). The result may overwrite `residual`."""

    def attend(self, batch: Batch, qkv: Rows, attention: Attention, cache: Cache) -> Rows:
        """Rotate, write the keys and values to the cache, and attend over it."""

    def outputs(self, batch: Batch, x: Rows) -> Rows:
        """Keep the rows that need logits."""

    def sample(self, logits: Tensor, size: int, draws: Sequence[Draw]) -> list[Pick]:
        """One draw for each row of logits, among the first `size` tokens. The logits are left as they are."""
