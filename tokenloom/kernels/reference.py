"""The operations in plain torch: what the tuned kernels are tested against, and what serves without them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenloom.host import free_memory
from tokenloom.kernels import packed
from tokenloom.kernels.cache import Bytes, CacheSize, CacheSpec, LayerCache, State
from tokenloom.kernels.cache_codes import decode, encode, spread
from tokenloom.kernels.ops import (
    HOST_CACHE_SHARE,
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    LatentAttention,
    Norm,
    Routing,
    StateSpace,
)
from tokenloom.kernels.packed import Matrix
from tokenloom.kernels.reference_math import ACTIVATIONS, activate, mix, normalize, rotate, route
from tokenloom.kernels.reference_sampler import sample
from tokenloom.kernels.sampling import PendingSamples, SamplingBatch
from tokenloom.kernels.step import AXES, BLOCK, Chunk, Step
from tokenloom.kernels.weights import Linear, precision_of


@dataclass(frozen=True)
class Rows:
    values: Tensor  # float32 [rows, width]
    adapters: Tensor  # [rows]: each row's adapter

    def like(self, values: Tensor) -> "Rows":
        return replace(self, values=values)


class RaggedBatch:
    """A step's indices as tensors."""

    def __init__(self, step: Step, device: torch.device) -> None:
        def each_row(values: Iterable[int]) -> Tensor:
            return torch.tensor(list(values)).repeat_interleave(torch.tensor(self.counts)).to(device)

        self.step, self.chunks = step, step.chunks
        self.counts = [chunk.stop - chunk.start for chunk in self.chunks]
        self.tokens = torch.tensor(step.tokens, dtype=torch.long, device=device)
        self.outputs = torch.tensor(step.outputs, dtype=torch.long, device=device)
        self.positions = torch.cat([torch.arange(chunk.start, chunk.stop) for chunk in self.chunks]).to(device)
        self.rotary_rows = torch.tensor(step.rotary_rows, dtype=torch.long, device=device).view(AXES, -1)
        self.ends = torch.tensor(step.ends, device=device)
        self.adapters = each_row(chunk.adapter for chunk in self.chunks)

    def split(self, x: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        return zip(self.chunks, x.split(self.counts), strict=True)

    def slots(self, window: int) -> Tensor:
        """Where each row's key and value go, in a layer with this window."""
        slots = [_slots(chunk, window, chunk.start, chunk.stop) for chunk in self.chunks]
        return torch.cat(slots).to(self.tokens.device)


def _slots(chunk: Chunk, window: int, start: int, stop: int) -> Tensor:
    table = chunk.window_blocks if window and chunk.window_blocks is not None else chunk.blocks
    return (torch.tensor(table)[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[start:stop]


def overlay(step: Step, x: Tensor, part: int, parts: int) -> Tensor:
    if not step.embedded_rows:
        return x
    rows = torch.tensor(step.embedded_rows, dtype=torch.long, device=x.device)
    embeddings = torch.from_numpy(step.embeddings(parts * x.shape[1])).chunk(parts, 1)[part].to(x.device)
    return x.index_copy(0, rows, x[rows] + embeddings if part else embeddings)


def _angles(batch: RaggedBatch, rotary: Tensor, axes: Tensor | None = None, period: int = 0) -> Tensor:
    rows = batch.rotary_rows % period if period else batch.rotary_rows
    if axes is None:
        return rotary[rows[0]]
    return rotary.gather(0, rows[axes].T[:, None].expand(-1, 2, -1))


def _heads(batch: RaggedBatch, x: Tensor, attention: Attention, norm: Norm | None, rotated: bool = True) -> Tensor:
    x = normalize(x, norm).unflatten(1, (-1, attention.head_size))
    if not rotated or attention.rotary is None:
        return x
    return rotate(x, _angles(batch, attention.rotary, attention.rotary_axes, attention.chunked * attention.window))


def _visible(attention: Attention, positions: Tensor, ends: Tensor, cached: range, rows: slice) -> Tensor:
    """Which of the cached positions some of a chunk's rows see."""
    i, j = positions[rows, None], torch.arange(cached.start, cached.stop, device=positions.device)
    visible = j <= i if attention.causal else j < ends[rows, None]
    if attention.window:
        visible &= j >= i - i % attention.window if attention.chunked else j > i - attention.window
    return visible


def _adapters(matrix: Matrix) -> Iterator[tuple[int, Tensor, Tensor]]:
    if matrix.lora_a is not None and matrix.lora_b is not None:
        yield from zip(itertools.count(1), matrix.lora_a, matrix.lora_b)


def _expert(matrix: Matrix, index: int) -> Matrix:
    bias = None if matrix.bias is None else matrix.bias[index]
    adapters = [None if each is None else each[:, index] for each in (matrix.lora_a, matrix.lora_b)]
    return Matrix([weight[index] for weight in matrix.weights], bias, matrix.gated, *adapters)


def _state(chunk: Chunk, cache: Tensor) -> Tensor:
    return torch.zeros_like(cache[0]) if chunk.state < 0 else cache[chunk.state].clone()


def _row_states(batch: RaggedBatch, cache: Tensor, shape: tuple[int, ...]) -> Iterator[Tensor]:
    """The state before each row. The caller advances it in place, and it is then saved if its chunk asks for that."""
    for chunk in batch.chunks:
        state, saves = _state(chunk, cache).view(shape), dict(chunk.saves)
        for position in range(chunk.start, chunk.stop):
            yield state
            if position + 1 in saves:
                cache[saves[position + 1]] = state.flatten()


def stored(cache: Tensor, slots: Tensor, attention: Attention) -> Tensor:
    """[2, slots, key heads, size]: the keys and values there. From eight bits they come as float32, and keys spread."""
    if cache.dtype != torch.int8:
        return cache[:, slots]
    values = decode(cache[:, slots], [attention.head_size] * attention.kv_heads)
    return values.view(2, len(slots), attention.kv_heads, attention.head_size)


def _by_place(layer: LayerCache) -> Tensor:
    """A view of its bytes, with the block or the slot as the first axis."""
    memory: Tensor = layer.memory.view(torch.uint8)
    return memory if isinstance(layer.spec, State) else memory.unflatten(1, (-1, BLOCK)).flatten(2).transpose(0, 1)


def _added(y: Rows, scale: float, residual: Rows | None) -> Rows:
    return y.like(y.values * scale if residual is None else residual.values + y.values * scale)


class ReferenceKernels:
    """Activations are float32 between operations; products and the KV cache are in `dtype`."""

    name = "reference"
    repeatable = False
    asynchronous = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.device_type = device.type
        self.precision = precision_of(dtype)

    def to_device(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self.device).contiguous()

    def to_host(self, values: Tensor) -> NDArray[Any]:
        return values.numpy(force=True)

    def recover(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()

    def pack(
        self, parts: Sequence[Linear], *, gated: bool = False, table: bool = False, precise: bool = False
    ) -> Matrix:
        return packed.pack(parts, self.device, self.dtype, gated=gated)

    def pack_experts(self, experts: Iterable[Sequence[Linear]], count: int, *, gated: bool = False) -> Matrix:
        return packed.pack_experts(experts, self.device, self.dtype, gated=gated)

    def allocate(self, specs: Sequence[CacheSpec], size: CacheSize) -> Sequence[Tensor]:
        def cache(spec: CacheSpec) -> Tensor:
            if isinstance(spec, State):
                return torch.empty(size.states, spec.size, dtype=torch.float32, device=self.device)
            slots = spec.tensors, size.count(spec) * BLOCK
            if spec.int8:
                return torch.empty(*slots, spec.slot_bytes(1), dtype=torch.int8, device=self.device)
            return torch.empty(*slots, spec.kv_heads, spec.head_size, dtype=self.dtype, device=self.device)

        return [cache(spec) for spec in specs]

    def read_cache(self, layer: LayerCache, places: Sequence[int]) -> Bytes:
        """On a GPU every thread has the default stream, so this comes after the steps that have been launched."""
        return _by_place(layer)[list(places)].flatten(1).contiguous().numpy(force=True)

    def write_cache(self, layer: LayerCache, places: Sequence[int], data: Bytes) -> None:
        memory = _by_place(layer)
        memory[list(places)] = torch.from_numpy(data).to(self.device).view(len(places), *memory.shape[1:])

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else free_memory()

    def cache_room(self, rehearse: Callable[[], Tensor]) -> int:
        return int(self.free_memory() * HOST_CACHE_SHARE)

    def compile(self, forward: Callable[[RaggedBatch], Rows]) -> Callable[[Step], Tensor]:
        return lambda step: forward(RaggedBatch(step, self.device)).values

    compile_drafting = compile

    def compile_stage(self, forward: Callable[..., Rows], widths: Sequence[int]) -> Callable[..., Tensor]:
        def run(step: Step, *inputs: Tensor) -> Tensor:
            batch = RaggedBatch(step, self.device)
            return forward(batch, *(Rows(values, batch.adapters) for values in inputs)).values

        return run

    def check_stages(self, rehearse: Callable[[], object]) -> None:
        """There is nothing to compare the reference with."""

    def embed(self, batch: RaggedBatch, tokens: Matrix, positions: Matrix | None = None, *, scale: float = 1.0) -> Rows:
        def look_up(table: Matrix, index: Tensor) -> Tensor:
            x = table.weights[0][index].to(torch.float32)
            for number, a, b in _adapters(table):
                x = x.where(batch.adapters[:, None] != number, x + b[index].float() @ a.float())
            return x

        x = look_up(tokens, batch.tokens)
        return Rows(scale * (x if positions is None else x + look_up(positions, batch.positions)), batch.adapters)

    def overlay(self, batch: RaggedBatch, x: Rows, part: int = 0, parts: int = 1) -> Rows:
        return x.like(overlay(batch.step, x.values, part, parts))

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
        inputs = normalize(x.values, norm).to(self.dtype)
        weights = [weight.to(self.dtype) for weight in matrix.weights]
        y = functional.linear(inputs, torch.cat(weights) if len(weights) > 1 else weights[0], matrix.bias).float()
        for number, a, b in _adapters(matrix):
            y = y.where(x.adapters[:, None] != number, y + inputs @ a.T @ b.T)
        return _added(x.like(activate(y, activation, matrix.gated)), scale, residual)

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
        chosen, weights = route(logits.values, routing)
        results = x.values.new_empty(*chosen.shape, x.values.shape[1])
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            inputs = normalize(x.values[rows], norm) * (weights[rows, ranks, None] if routing.weighs_inputs else 1)
            inner = self.project(Rows(inputs, x.adapters[rows]), _expert(up, expert), activation=activation)
            results[rows, ranks] = self.project(inner, _expert(down, expert)).values
        return _added(
            x.like((results if routing.weighs_inputs else results * weights[..., None]).sum(1)), scale, residual
        )

    def attend(self, batch: RaggedBatch, qkv: Rows, attention: Attention, cache: Tensor) -> Rows:
        width, window = attention.heads * attention.head_size, attention.window
        q = _heads(batch, qkv.values[:, :width], attention, attention.query_norm)
        if attention.query_scales is not None:
            q = q * attention.query_scales[batch.positions, None, None]
        if not attention.shares_cache:
            self.store(batch, qkv.like(qkv.values[:, width:]), attention, cache)
        results, row = [], 0
        for chunk, query in batch.split(spread(q) if cache.dtype == torch.int8 else q.to(self.dtype)):
            rows = slice(row, row := row + len(query))
            oldest = max(0, chunk.start + 1 - window) if window else 0
            end = batch.step.ends[row - 1]
            visible = partial(_visible, attention, batch.positions[rows], batch.ends[rows], range(oldest, end))
            keys, values = stored(cache, _slots(chunk, window, oldest, end).to(self.device), attention)
            results.append(mix(query, keys, values, visible, attention).flatten(1))
        return qkv.like(torch.cat(results).float())

    def attend_latent(
        self,
        batch: RaggedBatch,
        queries: Rows,
        latents: Rows,
        key_up: Matrix,
        value_up: Matrix,
        attention: LatentAttention,
        cache: Tensor,
    ) -> Rows:
        def by_head(x: Tensor, matrix: Matrix) -> Tensor:
            return torch.stack(
                [self.project(queries.like(x[:, h]), _expert(matrix, h)).values for h in range(heads)], 1
            )

        heads, size, angles = attention.heads, attention.size, _angles(batch, attention.rotary)
        parts = queries.values.tensor_split([-heads * attention.rotated], 1)
        plain, turning = (part.unflatten(1, (heads, -1)) for part in parts)
        latent, key = latents.values[:, None].tensor_split([size], -1)
        asked = by_head(plain, key_up), rotate(turning, angles)
        written = normalize(latent, attention.norm), rotate(key, angles)
        if coded := cache.dtype == torch.int8:
            q = torch.cat([*map(spread, asked)], -1)
            cache[0, batch.slots(0)] = encode([spread(each[:, 0]) for each in written], cache.shape[-1])
        else:
            q = torch.cat(asked, -1).to(self.dtype)
            cache[0, batch.slots(0)] = torch.cat(written, -1).to(self.dtype)
        results, row, shared = [], 0, Attention(heads, 1, size, attention.scale, 0, None)
        for chunk, query in batch.split(q):
            rows = slice(row, row := row + len(query))
            visible = partial(_visible, shared, batch.positions[rows], batch.ends[rows], range(chunk.stop))
            keys = cache[0, _slots(chunk, 0, 0, chunk.stop).to(self.device)]
            keys = decode(keys, [size, attention.rotated])[:, None] if coded else keys
            results.append(mix(query, keys, keys[..., :size], visible, shared))
        mixed = torch.cat(results)
        return queries.like(by_head(spread(mixed) if coded else mixed, value_up).flatten(1))

    def store(self, batch: RaggedBatch, kv: Rows, attention: Attention, cache: Tensor) -> Rows:
        k, v = kv.values.chunk(2, 1)
        k, v = _heads(batch, k, attention, attention.key_norm), _heads(batch, v, attention, attention.value_norm, False)
        if cache.dtype == torch.int8:
            cache[:, batch.slots(attention.window)] = encode(torch.stack([spread(k), v]).unbind(2), cache.shape[-1])
        else:
            cache[:, batch.slots(attention.window)] = torch.stack([k, v]).to(self.dtype)
        return kv

    def convolve(self, batch: RaggedBatch, x: Rows, convolution: Convolution, cache: Tensor) -> Rows:
        taps, channels = convolution.weight.shape
        results = []
        for chunk, rows in batch.split(x.values):
            inputs = torch.cat([_state(chunk, cache).view(taps - 1, channels), rows])
            results.append((inputs.unfold(0, taps, 1) * convolution.weight.T).sum(-1))
            for positions, slot in chunk.saves:
                cache[slot] = inputs[positions - chunk.start :][: taps - 1].flatten()
        y = torch.cat(results)
        return x.like(ACTIVATIONS[convolution.activation](y if convolution.bias is None else y + convolution.bias))

    def delta_rule(self, batch: RaggedBatch, qkv: Rows, gates: Rows, rule: DeltaRule, cache: Tensor) -> Rows:
        def unit_heads(x: Tensor) -> Tensor:
            x = x.unflatten(1, (rule.key_heads, -1)).repeat_interleave(rule.value_heads // rule.key_heads, 1)
            return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)

        q, k, v = qkv.values.split([rule.key_heads * rule.key_size] * 2 + [rule.value_heads * rule.value_size], 1)
        q, k, v = unit_heads(q) / rule.key_size**0.5, unit_heads(k), v.unflatten(1, (rule.value_heads, -1))
        b, a = gates.values.chunk(2, 1)
        beta, decay = b.sigmoid(), torch.exp(-rule.decay_rate * functional.softplus(a + rule.decay_bias))
        results = []
        for row, state in enumerate(_row_states(batch, cache, (rule.value_heads, rule.key_size, rule.value_size))):
            state *= decay[row, :, None, None]
            delta = beta[row, :, None, None] * (v[row, :, None] - k[row, :, None] @ state)
            state += k[row, :, :, None] * delta
            results.append((q[row, :, None] @ state).flatten())
        return qkv.like(normalize(torch.stack(results), rule.norm))

    def scan(self, batch: RaggedBatch, xbc: Rows, gates: Rows, space: StateSpace, cache: Tensor) -> Rows:
        heads, groups, width = space.heads, space.groups, space.heads * space.head_size
        x, z = xbc.values[:, :width].unflatten(1, (heads, -1)), gates.values[:, :width]
        b, c = xbc.values[:, width:].unflatten(1, (2, groups, -1)).repeat_interleave(heads // groups, 2).unbind(1)
        step = functional.softplus(gates.values[:, width:] + space.step_bias).clamp(*space.step_limits)
        decay, written = torch.exp(-space.decay_rate * step), step[..., None] * x
        results = []
        for row, state in enumerate(_row_states(batch, cache, (heads, space.state_size, space.head_size))):
            state *= decay[row, :, None, None]
            state += b[row, :, :, None] * written[row, :, None]
            results.append((c[row, :, None] @ state)[:, 0])
        y = (torch.stack(results) + space.skip[:, None] * x).flatten(1) * functional.silu(z)
        y = functional.rms_norm(y.unflatten(1, (groups, -1)), [width // groups], eps=space.norm.eps)
        return xbc.like(y.flatten(1) * space.norm.weight)

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        return x.like(normalize(x.values, norm))

    def add(self, residual: Rows, x: Rows, *, norm: Norm | None = None, scale: float = 1.0) -> Rows:
        return x.like(scale * (residual.values + normalize(x.values, norm)))

    def multiply(self, x: Rows, gate: Rows) -> Rows:
        return x.like(x.values * gate.values)

    def clamp(self, x: Rows, low: float, high: float, activation: Activation | None = None) -> Rows:
        return x.like(ACTIVATIONS[activation](x.values.clamp(low, high)))

    def join(self, left: Rows, right: Rows) -> Rows:
        return left.like(torch.cat([left.values, right.values], 1))

    def columns(self, x: Rows, start: int, width: int) -> Rows:
        return x.like(x.values[:, start : start + width])

    def outputs(self, batch: RaggedBatch, x: Rows) -> Rows:
        return Rows(x.values[batch.outputs], x.adapters[batch.outputs])

    def sample(self, logits: Tensor, size: int, sampling: SamplingBatch) -> PendingSamples:
        sampled = sample(logits, size, sampling)
        return lambda: sampled
