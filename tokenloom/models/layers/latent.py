"""Multi-head latent attention, which caches one small vector for each position in place of every head's own."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import StartupError
from tokenloom.kernels.ops import Batch, Cache, LatentAttention, Matrix, Rows
from tokenloom.models.layers.part import Forward, ForwardPass, Store
from tokenloom.models.reader import AnyNorm, Projection, Reader, RmsNorm
from tokenloom.models.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class MultiHeadLatentAttention:
    """A query or key head has a plain part, and then a rotary part. The kernels' `LatentAttention` has the rest."""

    norm: AnyNorm
    name: str  # before those of its weights, which every family calls as DeepSeek does
    heads: int
    query_rank: int | None  # if given, queries come through a normalized bottleneck of this size
    latent_size: int
    plain_size: int
    rotary_size: int
    value_size: int
    rotary: Rotary
    scale: float
    bias: bool
    eps: float  # of the norms of the latent and the bottleneck

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        ops, norm, name, rank = read.kernels, read.norm(self.norm), self.name, self.query_rank
        if self.rotary.size != self.rotary_size:
            raise StartupError(f"The config rotates {self.rotary.size} dimensions, and a head has {self.rotary_size}.")
        bottleneck = read.matrix([Projection(f"{name}.q_a_proj", rank, self.bias)], read.hidden) if rank else None
        query_norm = read.norm(RmsNorm(f"{name}.q_a_layernorm", self.eps), rank) if rank else norm
        head_size, key_size = self.plain_size + self.rotary_size, self.latent_size + self.rotary_size
        stored = Projection(f"{name}.q_b_proj" if rank else f"{name}.q_proj", self.heads * head_size)
        query = read.matrix([stored[self._rotary_last(self.heads, head_size)]], rank or read.hidden)
        stored = Projection(f"{name}.kv_a_proj_with_mqa", key_size, self.bias)
        latent = read.matrix([stored[self._rotary_last(1, key_size)]], read.hidden)
        key_up, value_up = self._up_projections(read)
        out = read.matrix([Projection(f"{name}.o_proj", read.hidden, self.bias)], self.heads * self.value_size)
        latent_norm = read.norm(RmsNorm(f"{name}.kv_a_layernorm", self.eps), self.latent_size)
        angles = read.per_position(self.rotary.table, read.context)
        attention = LatentAttention(self.heads, self.scale, angles, latent_norm)
        cache = read.keep(attention.keeps)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            narrow = x if bottleneck is None else ops.project(x, bottleneck, norm=norm)
            queries, latents = ops.project(narrow, query, norm=query_norm), ops.project(x, latent, norm=norm)
            mixed = ops.attend_latent(step.batch, queries, latents, key_up, value_up, attention, step.caches[cache])
            return ops.project(mixed, out, residual=residual)

        return forward

    def load_with_store(
        self, read: Reader[Batch, Rows, Matrix, Cache]
    ) -> tuple[Forward[Batch, Rows, Cache], Store[Batch, Rows, Cache]]:
        """The kernels write a latent only as they attend."""
        forward = self.load(read)
        return forward, lambda step, x: forward(step, x, None)

    def _rotary_last(self, heads: int, size: int) -> NDArray[np.int64]:
        """The outputs of all heads that do not turn, and then each head's that do, paired by halves."""
        still, turning = np.hsplit(np.arange(heads * size).reshape(heads, size), [size - self.rotary_size])
        if self.rotary.interleaved:
            turning = np.hstack([turning[:, 0::2], turning[:, 1::2]])
        return np.concatenate([still.flatten(), turning.flatten()])

    def _up_projections(self, read: Reader[Batch, Rows, Matrix, Cache]) -> tuple[Matrix, Matrix]:
        """For each head, from a query's plain part to the latent's space, and from there to a value."""
        heads, latent, plain, value = self.heads, self.latent_size, self.plain_size, self.value_size
        if f"{self.name}.k_b_proj.weight" in read:  # GGUF stores just these
            keys = read.linears(Projection(f"{self.name}.k_b_proj", heads * latent).split(*[latent] * heads), plain)
            values = read.linears(Projection(f"{self.name}.v_b_proj", heads * value).split(*[value] * heads), latent)
        else:
            fused = Projection(f"{self.name}.kv_b_proj", heads * (plain + value))
            parts = read.linears(fused.split(*[plain, value] * heads), latent)
            keys, values = [part.transposed(read.kernels.precision) for part in parts[0::2]], parts[1::2]
        pack = read.kernels.pack_experts
        return pack(([each] for each in keys), heads), pack(([each] for each in values), heads)
