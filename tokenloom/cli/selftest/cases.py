"""Each operation of `Kernels` with random weights, at the sizes of head that published models have."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.block_format import BlockScales
from tokenloom.kernels.cache import CacheSize, CacheSpec
from tokenloom.kernels.ops import (
    Activation,
    AnyKernels,
    Attention,
    Convolution,
    DeltaRule,
    DeviceArray,
    LatentAttention,
    Norm,
    Routing,
    StateSpace,
)
from tokenloom.kernels.quantize import quantize_int4
from tokenloom.kernels.weights import BlockWeight, Linear, LowRank, QuantizedWeight, Weight
from tokenloom.models.checkpoints.gguf import blocks

CONTEXT = 1024
TABLE_ROWS = 300
HIDDEN = 512

Stage = tuple[Callable[..., Any], Sequence[int]]  # as `compile_stage` takes it


class Maker:
    """Random arguments for some kernels. Each maker draws the same ones."""

    def __init__(self, ops: AnyKernels, cache_size: CacheSize) -> None:
        self.ops = ops
        self.random = np.random.default_rng(0)
        self._cache_size = cache_size

    def noise(self, *shape: int) -> Tensor:
        return torch.from_numpy(self.random.standard_normal(shape, np.float32))

    def between(self, low: float, high: float, *shape: int) -> DeviceArray:
        return self.ops.to_device(self.random.uniform(low, high, shape).astype(np.float32))

    def norm(self, size: int, centered: bool = False) -> Norm:
        return Norm(self.between(0.5, 1.5, size), self.between(-1, 1, size) if centered else None, 1e-5, centered)

    def weight(self, outputs: int, inputs: int) -> Tensor:
        return self.noise(outputs, inputs).div_(inputs**0.5)

    def rotary(self, size: int) -> DeviceArray:
        angles = np.arange(CONTEXT)[:, None] * self.random.random(size // 2)
        return self.ops.to_device(np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32))

    def cache(self, spec: CacheSpec) -> Any:
        return self.ops.allocate([spec], self._cache_size)[0]


@dataclass(frozen=True)
class Case:
    build: Callable[[Maker], Stage]
    settings: dict[str, Any] = field(default_factory=dict)  # of EngineConfig
    embedded: bool = False  # the sequence's span brings embeddings, in two parts


MakeWeight = Callable[[Maker, int, int], Weight]


def _int4(make: Maker, outputs: int, inputs: int) -> QuantizedWeight:
    return quantize_int4(make.weight(outputs, inputs))


def _gptq(make: Maker, outputs: int, inputs: int) -> Weight:
    codes = torch.from_numpy(make.random.integers(16, size=(outputs, inputs), dtype=np.uint8))
    scales, order = (1 + make.noise(outputs, inputs // 128).abs()) / 200, make.random.permutation(inputs)
    return QuantizedWeight(codes, 4, 128, scales, -7 * scales, order=torch.from_numpy(order))


def _fp8(make: Maker, outputs: int, inputs: int) -> Weight:
    codes, scales = make.noise(outputs, inputs).to(torch.float8_e4m3fn), 1 + make.noise(outputs, inputs // 128).abs()
    levels = torch.arange(256).byte().view(codes.dtype).float()
    return QuantizedWeight(codes.view(torch.uint8), 8, 128, scales / 40, levels=levels)


def _gguf(kind: str, make: Maker, outputs: int, inputs: int) -> Weight:
    """Every bit is random, but for the floats among the scales, which must be finite."""
    empty = blocks.weight(np.empty((1, 1), np.uint8), kind, (1, inputs))
    assert isinstance(empty, BlockWeight)
    form = empty.format
    bits = make.random.integers(2, size=(outputs * inputs // form.inputs, 8 * form.size), dtype=np.uint8)
    step = (1 + make.noise(len(bits), 1).abs()) / 1024

    def write(scales: BlockScales, values: Tensor) -> None:
        if (places := scales.coarse.ravel()).max() < bits.shape[1]:  # or else a table makes them
            bits[:, places] = np.unpackbits(values.to(scales.dtype).view(torch.uint8).numpy(), 1, bitorder="little")

    write(form.scales, step)
    if form.offsets:  # they centre the weights on zero, as in a trained model
        write(form.offsets, -step * (2 ** form.codes.shape[1] - 1) / 2 / form.offsets.unit)
    data = np.packbits(bits, axis=1, bitorder="little")
    coarse = form.read(torch.from_numpy(data))[1]
    assert coarse is not None
    data[~coarse.isfinite().all(1).numpy()] = 0
    return replace(empty, data=data.reshape(outputs, -1))


def _product(weight: MakeWeight, make: Maker) -> Stage:
    matrix = make.ops.pack([Linear(weight(make, 320, 2 * HIDDEN))])
    return lambda batch, x: make.ops.project(x, matrix), [2 * HIDDEN]


def _mlp(activation: Activation, gated: bool, make: Maker, rank: int = 0) -> Stage:
    def linear(outputs: int, inputs: int) -> Linear:
        adapters = {1: LowRank(make.weight(rank, inputs), make.weight(outputs, rank))} if rank else {}
        return Linear(make.weight(outputs, inputs), None if gated else make.noise(outputs), adapters)

    ops, norm = make.ops, make.norm(HIDDEN, centered=not gated)
    up, down = ops.pack([linear(640, HIDDEN) for _ in range(1 + gated)], gated=gated), ops.pack([linear(HIDDEN, 640)])

    def forward(batch: Any, x: Any) -> Any:
        return ops.project(ops.project(x, up, norm=norm, activation=activation), down, scale=2.0, residual=x)

    return forward, [HIDDEN]


def _embedding(weight: MakeWeight, make: Maker) -> Stage:
    ops, norm = make.ops, make.norm(HIDDEN)
    tables = [ops.pack([Linear(weight(make, rows, HIDDEN))], table=True) for rows in (TABLE_ROWS, CONTEXT)]
    return lambda batch: ops.normalize(ops.embed(batch, *tables, scale=3.0), norm), []


def _overlay(make: Maker) -> Stage:
    return lambda batch, x: make.ops.overlay(batch, make.ops.overlay(batch, x, 0, 2), 1, 2), [HIDDEN]


def _elementwise(make: Maker) -> Stage:
    ops, norm = make.ops, make.norm(HIDDEN)

    def forward(batch: Any, x: Any, y: Any) -> Any:
        gated = ops.multiply(ops.clamp(x, -1.0, 2.0, "gelu_tanh"), y)
        turned = ops.join(ops.columns(gated, 128, HIDDEN - 128), ops.columns(gated, 0, 128))
        return ops.add(turned, y, norm=norm, scale=0.5)

    return forward, [HIDDEN, HIDDEN]


def _experts(weight: MakeWeight, make: Maker, grouped: bool = False) -> Stage:
    ops, count, inner, routing = make.ops, 16, 256, Routing(16, 4)
    if grouped:
        routing = replace(routing, scores="sigmoid", bias=make.between(-0.2, 0.2, count), groups=4, top_groups=2)
    halves = ([Linear(weight(make, inner, HIDDEN)) for _ in range(2)] for _ in range(count))
    up = ops.pack_experts(halves, count, gated=True)
    down = ops.pack_experts(([Linear(weight(make, HIDDEN, inner))] for _ in range(count)), count)
    return lambda batch, x, logits: ops.experts(x, logits, routing, up, down, activation="silu"), [HIDDEN, count]


def _attention(
    size: int, rotated: int, make: Maker, normed: bool = False, window: int = 0, int8: bool = False
) -> Stage:
    """Scores are spread widely enough for each position to matter. The one with a window has the rarer options too."""
    attention = Attention(8, 2, size, 1.5 * size**-0.5, window, make.rotary(rotated))
    if normed:
        attention = replace(attention, query_norm=make.norm(size), key_norm=make.norm(size))
    if window:
        attention = replace(attention, soft_cap=3.0, sinks=make.between(0, 3, attention.heads))
    cache = make.cache(replace(attention.keeps, int8=int8))
    return lambda batch, qkv: make.ops.attend(batch, qkv, attention, cache), [12 * size]


def _stored_attention(make: Maker) -> Stage:
    """As an encoder of pictures attends: the keys are stored first, and the queries come by themselves."""
    ops, size = make.ops, 72
    attention = Attention(4, 4, size, 1.5 * size**-0.5, 0, make.rotary(size))
    cache = make.cache(attention.keeps)

    def forward(batch: Any, queries: Any, kv: Any) -> Any:
        ops.store(batch, kv, replace(attention, heads=0), cache)
        return ops.attend(batch, queries, replace(attention, shares_cache=True), cache)

    return forward, [4 * size, 8 * size]


def _latent_attention(make: Maker, int8: bool = False) -> Stage:
    ops, heads, size, plain, rotated = make.ops, 4, 512, 128, 64
    attention = LatentAttention(heads, 1.5 * (plain + rotated) ** -0.5, make.rotary(rotated), make.norm(size))
    key_up = ops.pack_experts(([Linear(make.weight(plain, size).T)] for _ in range(heads)), heads)
    value_up = ops.pack_experts(([Linear(make.weight(plain, size))] for _ in range(heads)), heads)
    cache = make.cache(replace(attention.keeps, int8=int8))

    def forward(batch: Any, queries: Any, latents: Any) -> Any:
        return ops.attend_latent(batch, queries, latents, key_up, value_up, attention, cache)

    return forward, [heads * (plain + rotated), size + rotated]


def _convolution(make: Maker) -> Stage:
    convolution = Convolution(make.between(-1, 1, 4, HIDDEN), make.between(-1, 1, HIDDEN), "silu")
    cache = make.cache(convolution.keeps)
    return lambda batch, x: make.ops.convolve(batch, x, convolution, cache), [HIDDEN]


def _delta_rule(make: Maker) -> Stage:
    rule = DeltaRule(2, 4, 128, 128, make.between(0.01, 0.1, 4), make.between(-1, 1, 4), make.norm(128))
    cache = make.cache(rule.keeps)
    return lambda batch, qkv, gates: make.ops.delta_rule(batch, qkv, gates, rule, cache), [8 * 128, 8]


def _scan(make: Maker) -> Stage:
    heads, size, groups, state = 8, 64, 2, 128
    rates, biases, skips = make.between(0.01, 0.1, heads), make.between(-1, 1, heads), make.between(0.5, 1.5, heads)
    space = StateSpace(heads, size, groups, state, rates, biases, skips, (0.0, 2.0), make.norm(heads * size))
    cache, widths = make.cache(space.keeps), [heads * size + 2 * groups * state, heads * size + heads]
    return lambda batch, xbc, gates: make.ops.scan(batch, xbc, gates, space, cache), widths


_QUANTIZED: dict[str, MakeWeight] = {"int4": _int4, "GPTQ": _gptq, "FP8": _fp8}
_QUANTIZED |= {kind: partial(_gguf, kind) for kind in blocks.TYPES if kind not in blocks.DENSE}

# Those that most models need come first, in case the time runs out.
CASES = {
    "embedding": Case(partial(_embedding, Maker.weight)),
    "product": Case(partial(_product, Maker.weight)),
    "gated MLP": Case(partial(_mlp, "silu", True)),
    "attention, heads of 128": Case(partial(_attention, 128, 128)),
    "attention, heads of 256": Case(partial(_attention, 256, 64, normed=True)),
    "attention in a window, heads of 64": Case(partial(_attention, 64, 64, window=128)),
    "attention on stored keys": Case(_stored_attention),
    "latent attention": Case(_latent_attention),
    "convolution": Case(_convolution),
    "delta rule": Case(_delta_rule),
    "selective scan": Case(_scan),
    "experts": Case(partial(_experts, Maker.weight)),
    "experts in groups, int4": Case(partial(_experts, _int4, grouped=True)),
    "elementwise": Case(_elementwise),
    "a picture's embeddings": Case(_overlay, embedded=True),
    "MLP with biases and a layer norm": Case(partial(_mlp, "gelu", False)),
    "MLP with an adapter": Case(partial(_mlp, "silu", True, rank=16)),
    "gated MLP, float16": Case(partial(_mlp, "silu", True), {"dtype": "float16"}),
    "gated MLP, float32": Case(partial(_mlp, "silu", True), {"dtype": "float32"}),
    "attention, float16": Case(partial(_attention, 128, 128), {"dtype": "float16"}),
    "attention, int8 cache": Case(partial(_attention, 128, 128, int8=True)),
    "latent attention, int8 cache": Case(partial(_latent_attention, int8=True)),
    "embedding, int4": Case(partial(_embedding, _int4)),
    "product, int8": Case(partial(_product, Maker.weight), {"quantize": "int8"}),
    **{f"product, {kind}": Case(partial(_product, weight)) for kind, weight in _QUANTIZED.items()},
}
