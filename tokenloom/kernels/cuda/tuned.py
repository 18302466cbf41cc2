"""The operations on Triton's kernels and cuBLAS. Weights and cache are laid out as the reference has them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels.cuda import dense
from tokenloom.kernels.cuda.attention import attend, tile_heights
from tokenloom.kernels.cuda.batch import Batch, ragged
from tokenloom.kernels.cuda.card import Card
from tokenloom.kernels.cuda.sampler import sample
from tokenloom.kernels.ops import Activation, Attention, Norm
from tokenloom.kernels.reference import Dense
from tokenloom.kernels.step import Draw, Pick, Step


@dataclass
class Residual:
    """The float32 residual stream. Its latest term is added by the norm that reads it next."""

    total: Tensor
    addend: Tensor | None = None

    def settle(self) -> Tensor:
        if self.addend is not None:
            self.total += self.addend
            self.addend = None
        return self.total


class Tuned:
    """Rows outside the residual stream are in `dtype`. With `fixed`, no sum's order depends on the step."""

    def __init__(self, card: Card, dtype: torch.dtype, fixed: bool) -> None:
        self.card = card
        self.dtype = dtype
        self.fixed = fixed
        self.heights = tile_heights(dtype, fixed)

    def batch(self, step: Step) -> Batch:
        return ragged(step, self.card, self.heights)

    def embed(self, batch: Batch, tokens: Dense, positions: Dense | None) -> Residual:
        addend = None if positions is None else positions.weight.index_select(0, batch.positions)
        return Residual(tokens.weight.index_select(0, batch.tokens).float(), addend)

    def project(
        self,
        x: Tensor | Residual,
        matrix: Dense,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Residual | None = None,
    ) -> Tensor | Residual:
        if norm:
            stream = x if isinstance(x, Residual) else Residual(x.float())
            y = dense.normalize(stream.total, stream.addend, norm, self.dtype)
            stream.addend = None
        else:
            y = x.settle().to(self.dtype) if isinstance(x, Residual) else x
        y = dense.multiply(y, matrix) if self.fixed else functional.linear(y, matrix.weight, matrix.bias)
        if activation:
            y = dense.activate(y, activation, matrix.gated)
        return y if residual is None else Residual(residual.settle(), y)

    def attend(self, batch: Batch, qkv: Tensor, attention: Attention, cache: Tensor) -> Tensor:
        return attend(batch, qkv, attention, cache, self.fixed)

    def outputs(self, batch: Batch, x: Tensor | Residual) -> Tensor | Residual:
        if isinstance(x, Residual):
            return Residual(x.settle().index_select(0, batch.outputs))
        return x.index_select(0, batch.outputs)

    def sample(self, logits: Tensor, size: int, draws: Sequence[Draw]) -> list[Pick]:
        return sample(self.card, logits.contiguous(), size, draws)
