"""The operations in C: packed weights, a fixed order for every sum, and one call for a whole forward pass."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import StartupError
from tokenloom.host import free_memory
from tokenloom.kernels.cache import Bytes, CacheSize, CacheSpec, KeysAndValues, LayerCache, State
from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.image import Image
from tokenloom.kernels.cpu.memory import pages, round_up
from tokenloom.kernels.cpu.native import Packed, address
from tokenloom.kernels.cpu.program import Program, Slot
from tokenloom.kernels.cpu.sampler import sample
from tokenloom.kernels.cpu.stages import Stages
from tokenloom.kernels.cpu.threads import shared_pool
from tokenloom.kernels.ops import (
    HOST_CACHE_SHARE,
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Floats,
    LatentAttention,
    Norm,
    Routing,
    StateSpace,
)
from tokenloom.kernels.precision import Precision
from tokenloom.kernels.sampling import PendingSamples, SamplingBatch
from tokenloom.kernels.step import BLOCK

if TYPE_CHECKING:
    from tokenloom.kernels.cpu.packing import Packer
    from tokenloom.kernels.weights import Linear

Cache = NDArray[Any]
_CODES = {"int8": native.CODES8, "int16": native.CODES16}


def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first; none if the extension was not built."""
    return list(native.instruction_sets())


def _norm(norm: Norm | None) -> Any:
    return native.Norm(address(norm.weight), address(norm.bias), norm.eps, norm.centered) if norm else native.Norm()


class CpuKernels:
    """For one thread at a time. torch takes no part in a step, as its threads would compete with ours."""

    repeatable = True
    asynchronous = False
    device_type = "cpu"

    def __init__(
        self,
        name: str,
        precision: Precision,
        threads: int,
        quantize: str | None = None,
        keep_float32: bool = False,
        pin: bool | None = None,
    ) -> None:
        """With `keep_float32`, a float32 matrix is not narrowed to `precision`."""
        self.name = name
        int16 = precision.name == "bfloat16" and native.instruction_sets()[name].int16_dot  # as cache_codes.h explains
        self.precision = precision._replace(scale_size=4) if int16 else precision
        self._quantize, self._keep_float32 = quantize, keep_float32
        self._pool = shared_pool(name, threads, pin)

    @cached_property
    def _packer(self) -> "Packer":
        from tokenloom.kernels.cpu.packing import Packer  # only packing needs torch

        isa = native.instruction_sets()[self.name]
        return Packer(isa, self._pool, self.precision, self._quantize, self._keep_float32)

    @cached_property
    def _stages(self) -> Stages:
        return Stages(self._pool, owner=None)

    def to_device(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(values)

    def to_host(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    def recover(self) -> None:
        """A failed step leaves nothing behind."""

    def pack(
        self, parts: Sequence["Linear"], *, gated: bool = False, table: bool = False, precise: bool = False
    ) -> Packed:
        return self._packer.pack([parts], gated=gated, table=table, precise=precise)

    def pack_experts(self, experts: Iterable[Sequence["Linear"]], count: int, *, gated: bool = False) -> Packed:
        return self._packer.pack(experts, gated=gated, table=False, precise=False)

    def allocate(self, specs: Sequence[CacheSpec], size: CacheSize) -> Sequence[Cache]:
        """Layers of one kind share their memory, shelf by shelf, so that a little use touches few pages."""
        # Abridged states keep to the last slots.
        light = size.states // 3 if any(isinstance(spec, State) and spec.abridges for spec in specs) else 0

        def caches(spec: CacheSpec, layers: int) -> Sequence[Cache]:
            if isinstance(spec, State):
                return list(pages((layers, size.states, spec.size), np.float32, sparse=light))
            codes = self._codes_of(spec)
            head_bytes = round_up(spec.head_size, 16) * (codes.itemsize if codes is not None else self.precision.size)
            head_bytes += 4 * (1 + spec.latent) if codes is not None else 0  # their scales
            shelves = -(-size.count(spec) // native.SHELF)
            shape = shelves, layers, spec.tensors, spec.kv_heads, native.SHELF, BLOCK * head_bytes
            return list(pages(shape).view(np.uint8 if codes is None else codes).swapaxes(0, 1))

        of_kind = {spec: iter(caches(spec, specs.count(spec))) for spec in set(specs)}
        return [next(of_kind[spec]) for spec in specs]

    def _codes_of(self, spec: KeysAndValues) -> np.dtype[Any] | None:
        """The integers that a cache holds in place of floats."""
        if spec.int8:
            return np.dtype(np.int8)
        return np.dtype(np.int16) if self.precision.scale_size and not spec.latent else None

    def _format_of(self, cache: Cache) -> int:
        return _CODES.get(cache.dtype.name, native.FLOAT_FORMATS[self.precision.name])

    def read_cache(self, layer: LayerCache, places: Sequence[int]) -> Bytes:
        if isinstance(layer.spec, State):  # a view, since even one copy of a state is too long beside a step
            found = layer.memory[places[0], None] if len(places) == 1 else layer.memory[list(places)]
        else:
            shelves, slots = np.divmod(places, native.SHELF)
            found = np.ascontiguousarray(layer.memory[shelves, :, :, slots])
        data: Bytes = found.reshape(len(places), -1).view(np.uint8)
        return data

    def write_cache(self, layer: LayerCache, places: Sequence[int], data: Bytes) -> None:
        if isinstance(layer.spec, State):
            layer.memory[list(places)] = data.view(np.float32)
        else:
            shelves, slots = np.divmod(places, native.SHELF)
            layer.memory[shelves, :, :, slots] = data.view(layer.memory.dtype).reshape(
                len(places), *layer.memory.shape[1:3], -1
            )

    def free_memory(self) -> int:
        return free_memory()

    def cache_room(self, rehearse: Callable[[], object] | None = None) -> int:
        return int(free_memory() * HOST_CACHE_SHARE)

    def compile(self, forward: Callable[[Program], Slot]) -> Program:
        program = Program(self._pool, owner=self)
        program.finish(forward(program))
        return program

    compile_drafting = compile

    def link(self, image: Image, caches: Sequence[Cache]) -> list[Program]:
        return image.link(self._pool, caches)

    def compile_stage(self, forward: Callable[..., Slot], widths: Sequence[int]) -> Callable[..., Floats]:
        return self._stages.trace(forward, widths)

    def check_stages(self, rehearse: Callable[[], object]) -> None:
        """The tests hold these kernels to the reference, and they compute the same on every machine."""

    def embed(self, batch: Program, tokens: Packed, positions: Packed | None = None, *, scale: float = 1.0) -> Slot:
        target = Slot(batch, tokens.inputs, False)
        tables = {"matrix": tokens.matrix, "positions": positions.matrix if positions else native.Matrix()}
        return batch.record(native.EMBED, None, target, tokens, positions, scale=scale, **tables)

    def overlay(self, batch: Program, x: Slot, part: int = 0, parts: int = 1) -> Slot:
        batch.embedding_width = parts * x.width
        return batch.record(native.OVERLAY, None, x, source_width=parts * x.width, column=part * x.width)

    def project(
        self,
        x: Slot,
        matrix: Packed,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        scale: float = 1.0,
        residual: Slot | None = None,
    ) -> Slot:
        fields = {"matrix": matrix.matrix, "norm": _norm(norm), "scale": scale}
        fields |= {"activation": native.ACTIVATIONS.index(activation)}
        if residual is None:
            return x.program.record_projection(x, matrix.outputs, matrix, norm, **fields)
        return x.program.record(native.PROJECT, x, residual, matrix, norm, residual=True, **fields)

    def experts(
        self,
        x: Slot,
        logits: Slot,
        routing: Routing,
        up: Packed,
        down: Packed,
        *,
        activation: Activation,
        norm: Norm | None = None,
        scale: float = 1.0,
        residual: Slot | None = None,
    ) -> Slot:
        described = native.Routing(
            bias=address(routing.bias),
            scales=address(routing.scales),
            experts=routing.experts,
            top_k=routing.top_k,
            sigmoid=routing.scores == "sigmoid",
            normalize=routing.normalize,
            groups=routing.groups,
            top_groups=routing.top_groups,
            weighs_inputs=routing.weighs_inputs,
        )
        if not 0 < routing.top_k <= routing.experts // routing.groups * routing.top_groups <= routing.experts:
            raise StartupError(f"The router cannot choose {routing.top_k} experts as the config describes.")
        target = residual or Slot(x.program, down.outputs, x.outputs_only)
        fields = {"matrix": up.matrix, "down": down.matrix, "routing": described, "norm": _norm(norm), "scale": scale}
        fields |= {"activation": native.ACTIVATIONS.index(activation), "residual": residual is not None}
        return x.program.record(native.EXPERTS, x, target, up, down, routing, norm, other=logits, **fields)

    def attend(self, batch: Program, qkv: Slot, attention: Attention, cache: Cache) -> Slot:
        described = native.Attention(
            keys=address(cache[0, 0]),
            values=address(cache[0, 1]),
            rotary=address(attention.rotary),
            query_scales=address(attention.query_scales),
            sinks=address(attention.sinks),
            rotary_axes=address(attention.rotary_axes),
            query_norm=_norm(attention.query_norm),
            key_norm=_norm(attention.key_norm),
            value_norm=_norm(attention.value_norm),
            shelf_stride=cache.strides[0] // (cache.shape[-1] * cache.itemsize),
            format=self._format_of(cache),
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_size=attention.head_size,
            rotated=0 if attention.rotary is None else 2 * attention.rotary.shape[2],
            window=attention.window,
            wide_norms=bool(attention.query_norm and len(attention.query_norm.weight) > attention.head_size),
            shares_cache=attention.shares_cache,
            chunked=attention.chunked,
            causal=attention.causal,
            scale=attention.scale,
            soft_cap=attention.soft_cap,
        )
        target = Slot(batch, attention.heads * attention.head_size, False) if attention.heads else qkv
        return batch.record(native.ATTEND, qkv, target, attention, cache, attention=described)

    def attend_latent(
        self,
        batch: Program,
        queries: Slot,
        latents: Slot,
        key_up: Packed,
        value_up: Packed,
        attention: LatentAttention,
        cache: Cache,
    ) -> Slot:
        described = native.Attention(
            keys=address(cache[0, 0]),
            rotary=address(attention.rotary),
            key_norm=_norm(attention.norm),
            shelf_stride=cache.strides[0] // (cache.shape[-1] * cache.itemsize),
            format=self._format_of(cache),
            heads=attention.heads,
            kv_heads=1,
            head_size=attention.size,
            rotated=attention.rotated,
            scale=attention.scale,
        )
        target = Slot(batch, attention.heads * value_up.outputs, False)
        fields = {"matrix": key_up.matrix, "down": value_up.matrix, "attention": described}
        owners = key_up, value_up, attention, cache
        return batch.record(native.ATTEND_LATENT, queries, target, *owners, other=latents, **fields)

    def store(self, batch: Program, kv: Slot, attention: Attention, cache: Cache) -> Slot:
        return self.attend(batch, kv, attention, cache)

    def convolve(self, batch: Program, x: Slot, convolution: Convolution, cache: Cache) -> Slot:
        weight = convolution.weight
        fields = {
            "convolution": native.Convolution(*map(address, (cache, weight, convolution.bias)), len(weight)),
            "activation": native.ACTIVATIONS.index(convolution.activation),
        }
        return batch.record(native.CONVOLVE, x, Slot(batch, x.width, False), convolution, cache, **fields)

    def delta_rule(self, batch: Program, qkv: Slot, gates: Slot, rule: DeltaRule, cache: Cache) -> Slot:
        addresses = map(address, (cache, rule.decay_rate, rule.decay_bias))
        described = native.DeltaRule(*addresses, rule.key_heads, rule.value_heads, rule.key_size, rule.value_size)
        target = Slot(batch, rule.value_heads * rule.value_size, False)
        return batch.record(
            native.DELTA_RULE, qkv, target, rule, cache, other=gates, norm=_norm(rule.norm), delta_rule=described
        )

    def scan(self, batch: Program, xbc: Slot, gates: Slot, space: StateSpace, cache: Cache) -> Slot:
        addresses = map(address, (cache, space.decay_rate, space.step_bias, space.skip))
        sizes = space.heads, space.head_size, space.groups, space.state_size
        fields = {"state_space": native.StateSpace(*addresses, *sizes, *space.step_limits), "norm": _norm(space.norm)}
        target = Slot(batch, space.heads * space.head_size, False)
        return batch.record(native.SCAN, xbc, target, space, cache, other=gates, **fields)

    def normalize(self, x: Slot, norm: Norm) -> Slot:
        target = Slot(x.program, x.width, x.outputs_only)
        return x.program.record(native.NORMALIZE, x, target, norm, norm=_norm(norm), scale=1.0)

    def add(self, residual: Slot, x: Slot, *, norm: Norm | None = None, scale: float = 1.0) -> Slot:
        return x.program.record(native.NORMALIZE, x, residual, norm, norm=_norm(norm), scale=scale, residual=True)

    def multiply(self, x: Slot, gate: Slot) -> Slot:
        return x.program.record(native.MULTIPLY, x, Slot(x.program, x.width, x.outputs_only), other=gate)

    def clamp(self, x: Slot, low: float, high: float, activation: Activation | None = None) -> Slot:
        fields = {"low": low, "high": high, "activation": native.ACTIVATIONS.index(activation)}
        return x.program.record(native.CLAMP, x, Slot(x.program, x.width, x.outputs_only), other=None, **fields)

    def join(self, left: Slot, right: Slot) -> Slot:
        target = Slot(left.program, left.width + right.width, left.outputs_only)
        return left.program.record(native.JOIN, left, target, other=right)

    def columns(self, x: Slot, start: int, width: int) -> Slot:
        return x.program.record(native.TAKE_COLUMNS, x, Slot(x.program, width, x.outputs_only), column=start)

    def outputs(self, batch: Program, x: Slot) -> Slot:
        return batch.record(native.OUTPUTS, x, Slot(batch, x.width, True))

    def sample(self, logits: Floats, size: int, sampling: SamplingBatch) -> PendingSamples:
        sampled = sample(self._pool, logits, size, sampling)
        return lambda: sampled
