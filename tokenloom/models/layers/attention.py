"""Multi-head and grouped-query attention."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from tokenloom.errors import StartupError
from tokenloom.kernels.ops import Attention, Batch, Cache, Matrix, Rows
from tokenloom.models.layers.part import Forward, ForwardPass, Store
from tokenloom.models.reader import AnyNorm, Projection, Reader, RmsNorm
from tokenloom.models.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    """The options that it shares with the kernels' `Attention` are explained there."""

    norm: AnyNorm | None
    query: Projection
    key: Projection
    value: Projection
    out: Projection
    head_size: int
    scale: float | None = None  # 1 / sqrt(head_size) if not given
    rotary: Rotary | None
    window: int = 0
    chunked: bool = False
    query_norm: RmsNorm | None = None
    key_norm: RmsNorm | None = None
    value_norm: RmsNorm | None = None
    norms_span_heads: bool = False  # the query and key norms run over all heads at once
    query_scales: Callable[[int], ArrayLike] | None = None  # gives those of so many positions
    soft_cap: float = 0.0
    sinks: str | None = None
    causal: bool = False
    output_gate: Projection | None = None  # its sigmoid multiplies the heads' results
    output_scale: float = 1.0
    shares_cache_of: int | None = None  # an earlier layer, whose keys and values stand in for this one's

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        ops, norm, attention = read.kernels, read.optional_norm(self.norm), self.describe(read)
        parts = [self._paired_by_halves(self.query)]
        if self.shares_cache_of is None:
            parts += [self._paired_by_halves(self.key), self.value]
            cache = read.kv_caches[read.layer] = read.keep(attention.keeps)
        else:
            cache = read.kv_caches[self.shares_cache_of]
        qkv = read.matrix(parts, read.hidden)
        gate = read.matrix([self.output_gate], read.hidden) if self.output_gate else None
        out = read.matrix([self.out], self.query.width)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            mixed = ops.attend(step.batch, ops.project(x, qkv, norm=norm), attention, step.caches[cache])
            if gate is not None:
                mixed = ops.multiply(mixed, ops.project(x, gate, norm=norm, activation="sigmoid"))
            return ops.project(mixed, out, scale=self.output_scale, residual=residual)

        return forward

    def load_with_store(
        self, read: Reader[Batch, Rows, Matrix, Cache]
    ) -> tuple[Forward[Batch, Rows, Cache], Store[Batch, Rows, Cache]]:
        ops, norm, storing = read.kernels, read.optional_norm(self.norm), replace(self.describe(read), heads=0)
        kv = read.matrix([self._paired_by_halves(self.key), self.value], read.hidden)
        cache = read.kv_caches[read.layer] = read.keep(storing.keeps)
        attend = replace(self, shares_cache_of=read.layer).load(read)

        def store(step: ForwardPass[Batch, Rows, Cache], x: Rows) -> None:
            ops.store(step.batch, ops.project(x, kv, norm=norm), storing, step.caches[cache])

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            store(step, x)
            return attend(step, x, residual)

        return forward, store

    def describe(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Attention:
        size, shared = self.head_size, self.shares_cache_of is not None
        heads, kv_heads = self.query.width // size, self.key.width // size
        if not kv_heads or heads % kv_heads:
            raise StartupError(f"The config has {heads} attention heads, which {kv_heads} key heads do not divide.")
        if self.rotary and self.rotary.size > size:
            raise StartupError(f"The config rotates {self.rotary.size} dimensions, and a head has {size}.")
        query_size, key_size = (self.query.width, self.key.width) if self.norms_span_heads else (size, size)
        axes = self.rotary.axes if self.rotary else None
        window = self.window if self.window < read.context else 0
        chunked = self.chunked and window > 0
        return Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=size**-0.5 if self.scale is None else self.scale,
            window=window,
            rotary=read.per_position(self.rotary.table, window if chunked else read.context) if self.rotary else None,
            query_norm=read.optional_norm(self.query_norm, query_size),
            key_norm=None if shared else read.optional_norm(self.key_norm, key_size),
            value_norm=None if shared else read.optional_norm(self.value_norm, size),
            query_scales=read.per_position(self.query_scales, read.context) if self.query_scales else None,
            soft_cap=self.soft_cap,
            sinks=read.floats(self.sinks, heads) if self.sinks else None,
            shares_cache=shared,
            causal=self.causal,
            rotary_axes=None if axes is None else read.kernels.to_device(axes),
            chunked=chunked,
        )

    def _paired_by_halves(self, projection: Projection) -> Projection:
        """Reordering a head's dimensions alike in queries and keys leaves their products as they were."""
        if not (self.rotary and self.rotary.interleaved):
            return projection
        rows, size = np.arange(projection.width).reshape(-1, self.head_size), self.rotary.size
        return projection[np.hstack([rows[:, 0:size:2], rows[:, 1:size:2], rows[:, size:]]).flatten()]
