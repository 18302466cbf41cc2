"""The operations on Triton's kernels and cuBLAS. Weights and caches are laid out as the reference has them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels import reference
from tokenloom.kernels.cuda import attention as attention_kernels
from tokenloom.kernels.cuda import cublas, experts, latent, products, recurrent, rows, sampler, widening
from tokenloom.kernels.cuda.batch import Batch, Capacity, upload
from tokenloom.kernels.cuda.card import Card
from tokenloom.kernels.cuda.products import Groups
from tokenloom.kernels.ops import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    LatentAttention,
    Norm,
    Routing,
    StateSpace,
)
from tokenloom.kernels.packed import Matrix, Stored
from tokenloom.kernels.sampling import PendingSamples, SamplingBatch
from tokenloom.kernels.step import Step


class Way(NamedTuple):
    """What the kernels do without, so that answers repeat. Start-up turns these on only where its proof fails."""

    no_cublas: bool = False
    one_attention_tile: bool = False
    one_product_tile: bool = False

    def __str__(self) -> str:
        names = ("no cuBLASLt", "one tile for attention", "one tile for products")
        return ", ".join(name for name, on in zip(names, self, strict=True) if on) or "all kernels"


# The fastest first.
WAYS = [Way(level > 0, one_tile, level > 1) for level in range(3) for one_tile in (False, True)]


@dataclass
class Adapters:
    """Each row's adapter, or -1 for padding."""

    numbers: Tensor
    _groups: dict[int, Groups] = field(default_factory=dict)
    _heads: dict[int, Groups] = field(default_factory=dict)

    def heads(self, count: int) -> Groups:
        """The rows as if each had chosen all of `count` experts, listed once for all layers."""
        if count not in self._heads:
            every = torch.arange(count, dtype=torch.int32, device=self.numbers.device)
            self._heads[count] = products.group_rows(every.repeat(len(self.numbers), 1), count)
        return self._heads[count]

    def groups(self, count: int) -> Groups:
        """The rows of adapters 1 to `count`, listed once for all layers."""
        if count not in self._groups:
            self._groups[count] = products.group_rows(self.numbers[:, None], count, first=1)
        return self._groups[count]


@dataclass
class Rows:
    """values + addend_scale * addend. The norm that next reads the residual stream also adds its latest term."""

    values: Tensor
    adapters: Adapters
    addend: Tensor | None = None
    addend_scale: float = 1.0
    normalized: tuple[Norm, Tensor] | None = None  # a router and its experts read the same

    def settled(self) -> Tensor:
        if self.addend is not None:
            self.values = rows.combine(self.values, torch.float32, addend=self.addend, addend_scale=self.addend_scale)
            self.addend = None
        return self.values

    def normalize(self, norm: Norm, dtype: torch.dtype) -> Tensor:
        self.values, out = rows.normalize(self.values, norm, dtype, addend=self.addend, addend_scale=self.addend_scale)
        self.addend = None
        return out

    def like(self, values: Tensor) -> "Rows":
        return Rows(values, self.adapters)


class Tuned:
    """The residual stream is float32, and other rows are in `dtype`. No operation writes to a tensor that it is given.

    With `repeatable`, no sum's order depends on the step. Only the products need care for that.
    """

    def __init__(self, card: Card, dtype: torch.dtype, repeatable: bool) -> None:
        self.card = card
        self.dtype = dtype
        self.repeatable = repeatable
        self.way = Way()
        self.cublas_trials: dict[tuple[int, int, bool], cublas.Trial] = {}  # by outputs, inputs and having a bias
        self._picks: Tensor | None = None

    def upload(self, step: Step, capacity: Capacity | None = None, into: Tensor | None = None) -> Batch:
        batch = upload(step, self.card, capacity or Capacity.of(step), into)
        if self._picks is not None and min(step.tokens) < 0:
            sampler.fill_placeholders(batch.tokens, self._picks)
        return batch

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None = None, *, scale: float = 1.0) -> Rows:
        adapters = Adapters(batch.adapters)
        x = self._look_up(tokens, batch.tokens, adapters)
        addend = None if positions is None else self._look_up(positions, batch.positions, adapters)
        return Rows(rows.combine(x, torch.float32, addend=addend, scale=scale), adapters)

    def overlay(self, batch: Batch, x: Rows, part: int = 0, parts: int = 1) -> Rows:
        return x.like(reference.overlay(batch.step, x.settled(), part, parts))

    def rows(self, batch: Batch, values: Tensor) -> Rows:
        return Rows(values, Adapters(batch.adapters))

    def _look_up(self, table: Matrix, index: Tensor, adapters: Adapters) -> Tensor:
        (weight,) = table.weights
        x = weight.index_select(0, index) if isinstance(weight, Tensor) else widening.look_up(weight, index)
        if table.lora_a is not None and table.lora_b is not None:
            low = table.lora_b[(adapters.numbers - 1).clamp(0, len(table.lora_b) - 1), index]
            x = x.contiguous()
            self._multiply(low, table.lora_a.mT.contiguous(), None, x, adapters.groups(len(table.lora_a)), add=True)
        return x

    def project(
        self,
        x: Rows,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        scale: float = 1.0,
        residual: Rows | None = None,
    ) -> Rows:
        inputs = self._operand(x, norm)
        y = self._cublas(inputs, matrix)
        if y is None:
            y = self._linear(inputs, matrix, len(inputs))
        if matrix.lora_a is not None and matrix.lora_b is not None:
            groups, low = x.adapters.groups(len(matrix.lora_a)), y.new_empty(len(y), matrix.lora_a.shape[1])
            self._multiply(inputs, matrix.lora_a, None, low, groups)
            self._multiply(low, matrix.lora_b, None, y, groups, add=True)
        if residual is not None:
            return Rows(residual.settled(), x.adapters, self._activate(y, activation, matrix.gated), scale)
        return x.like(self._activate(y, activation, matrix.gated, scale))

    def experts(
        self,
        x: Rows,
        logits: Rows,
        routing: Routing,
        up: Matrix,
        down: Matrix,
        *,
        activation: Activation,
        norm: Norm | None = None,
        scale: float = 1.0,
        residual: Rows | None = None,
    ) -> Rows:
        choices, weights = experts.route(logits.settled(), routing, x.adapters.numbers)
        groups = products.group_rows(choices, routing.experts)
        inputs = self._operand(x, norm)
        if routing.weighs_inputs:
            copies = inputs[:, None].expand(-1, routing.top_k, -1).flatten(0, 1)
            inputs, weights = rows.combine(copies, self.dtype, gate=weights.view(-1, 1)), torch.ones_like(weights)
        inner = self._activate(self._by_expert(inputs, up, groups, x.adapters), activation, up.gated)
        y = experts.mix(self._by_expert(inner, down, groups, x.adapters), weights)
        if residual is not None:
            return Rows(residual.settled(), x.adapters, y, scale)
        return x.like(self._activate(y, None, False, scale))

    def _by_expert(self, x: Tensor, matrix: Matrix, groups: Groups, adapters: Adapters) -> Tensor:
        """A row for each choice. Each pair of an adapter and an expert is a group of its own."""
        y = self._linear(x, matrix, groups.choices.numel(), groups)
        if matrix.lora_a is not None and matrix.lora_b is not None:
            a, b = matrix.lora_a.flatten(0, 1), matrix.lora_b.flatten(0, 1)
            pairs = (adapters.numbers[:, None] - 1) * len(groups.counts) + groups.choices  # below 0 with no adapter
            groups, low = products.group_rows(pairs, len(a)), y.new_empty(len(y), a.shape[1])
            self._multiply(x, a, None, low, groups)
            self._multiply(low, b, None, y, groups, add=True)
        return y

    def _operand(self, x: Rows, norm: Norm | None) -> Tensor:
        """The input of a product: contiguous, and in `dtype`."""
        if norm:
            if not x.normalized or x.normalized[0] is not norm:
                x.normalized = norm, x.normalize(norm, self.dtype)
            return x.normalized[1]
        values = x.settled()
        whole = values.stride(0) == values.shape[1] and values.dtype == self.dtype
        return values if whole else rows.combine(values, self.dtype)

    def try_cublas(self, matrix: Matrix, sizes: Sequence[int]) -> None:
        """Find out at which of these numbers of rows cuBLASLt may multiply by this matrix, in repeatable answers."""
        weight = matrix.weights[0]
        if isinstance(weight, Tensor) and len(matrix.weights) == 1 and _shape(matrix) not in self.cublas_trials:
            self.cublas_trials[_shape(matrix)] = cublas.try_shape(self.card, weight, matrix.bias is not None, sizes)

    def _cublas(self, x: Tensor, matrix: Matrix) -> Tensor | None:
        weight = matrix.weights[0]
        if not isinstance(weight, Tensor) or len(matrix.weights) > 1:
            return None
        if not self.repeatable:
            return self.card.linear(x, weight, matrix.bias, split=True)
        trial = self.cublas_trials.get(_shape(matrix), cublas.Trial())
        if self.way.no_cublas or not trial.takes(len(x)):
            return None
        return cublas.multiply(self.card, x, weight, matrix.bias, trial.sizes)

    def _linear(self, x: Tensor, matrix: Matrix, height: int, groups: Groups | None = None) -> Tensor:
        out, start = x.new_empty(height, matrix.outputs), 0
        for weight in matrix.weights:
            columns = slice(start, start := start + weight.shape[-2])
            self._multiply(
                x, weight, None if matrix.bias is None else matrix.bias[..., columns], out[:, columns], groups
            )
        return out

    def _multiply(
        self, x: Tensor, weight: Stored, bias: Tensor | None, out: Tensor, groups: Groups | None, add: bool = False
    ) -> None:
        height = len(out) / (len(groups.counts) if groups else 1)
        tile = products.choose_tile(weight, self.dtype, height, self.card.is_hopper(), self.way.one_product_tile)
        products.multiply(x, weight, bias, out, tile, groups, add=add, repeatable=self.repeatable)

    def _activate(self, y: Tensor, activation: Activation | None, gated: bool, scale: float = 1.0) -> Tensor:
        if not activation and not gated and scale == 1:
            return y
        x, gate = y.chunk(2, 1) if gated else (y, None)
        dtype = self.dtype if scale == 1 else torch.float32  # scaled logits are not rounded a second time
        return rows.combine(x, dtype, activation=activation, gate=gate, scale=scale)

    def attend(self, batch: Batch, qkv: Rows, attention: Attention, cache: Tensor) -> Rows:
        hopper, one_tile = self.card.is_hopper(), self.way.one_attention_tile
        return qkv.like(attention_kernels.attend(batch, qkv.settled(), attention, cache, self.dtype, hopper, one_tile))

    def attend_latent(
        self,
        batch: Batch,
        queries: Rows,
        latents: Rows,
        key_up: Matrix,
        value_up: Matrix,
        attention: LatentAttention,
        cache: Tensor,
    ) -> Rows:
        def by_head(x: Tensor, matrix: Matrix) -> Tensor:
            pairs, groups = x.view(len(x) * attention.heads, -1), queries.adapters.heads(attention.heads)
            return self._by_expert(pairs, matrix, groups, queries.adapters).view(len(x), -1)

        plain, turning = queries.settled().tensor_split([-attention.heads * attention.rotated], 1)
        absorbed = by_head(rows.combine(plain, self.dtype), key_up)
        hopper, one_tile = self.card.is_hopper(), self.way.one_attention_tile
        mixed = latent.attend(batch, absorbed, turning, latents.settled(), attention, cache, hopper, one_tile)
        return queries.like(by_head(mixed, value_up))

    def store(self, batch: Batch, kv: Rows, attention: Attention, cache: Tensor) -> Rows:
        attention_kernels.rotate_and_store(batch, kv.settled(), attention, cache, self.dtype)
        return kv

    def convolve(self, batch: Batch, x: Rows, convolution: Convolution, cache: Tensor) -> Rows:
        return x.like(recurrent.convolve(batch, x.settled(), convolution, cache, self.dtype))

    def delta_rule(self, batch: Batch, qkv: Rows, gates: Rows, rule: DeltaRule, cache: Tensor) -> Rows:
        return qkv.like(recurrent.delta_rule(batch, qkv.settled(), gates.settled(), rule, cache, self.dtype))

    def scan(self, batch: Batch, xbc: Rows, gates: Rows, space: StateSpace, cache: Tensor) -> Rows:
        return xbc.like(recurrent.scan(batch, xbc.settled(), gates.settled(), space, cache, self.dtype))

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        return x.like(x.normalize(norm, torch.float32))

    def add(self, residual: Rows, x: Rows, *, norm: Norm | None = None, scale: float = 1.0) -> Rows:
        if norm:
            return x.like(rows.normalize(x.settled(), norm, torch.float32, residual=residual.settled(), scale=scale)[1])
        if scale == 1:
            return Rows(residual.settled(), x.adapters, x.settled())
        return x.like(rows.combine(residual.settled(), torch.float32, addend=x.settled(), scale=scale))

    def multiply(self, x: Rows, gate: Rows) -> Rows:
        return x.like(rows.combine(x.settled(), self.dtype, gate=gate.settled()))

    def clamp(self, x: Rows, low: float, high: float, activation: Activation | None = None) -> Rows:
        return x.like(self._activate(x.settled().clamp(low, high), activation, gated=False))

    def join(self, left: Rows, right: Rows) -> Rows:
        return left.like(torch.cat([left.settled(), right.settled()], 1))

    def columns(self, x: Rows, start: int, width: int) -> Rows:
        return x.like(x.settled()[:, start : start + width])

    def outputs(self, batch: Batch, x: Rows) -> Rows:
        return Rows(x.settled().index_select(0, batch.outputs), Adapters(batch.output_adapters))

    def sample(self, logits: Tensor, size: int, sampling: SamplingBatch) -> PendingSamples:
        self._picks, pending = sampler.sample(self.card, logits.contiguous(), size, sampling)
        return pending


def _shape(matrix: Matrix) -> tuple[int, int, bool]:
    return matrix.outputs, matrix.weights[0].shape[-1], matrix.bias is not None
