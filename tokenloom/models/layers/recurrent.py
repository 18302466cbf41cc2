"""The mixers that keep a state of fixed size in place of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenloom.errors import StartupError
from tokenloom.kernels.ops import Activation, Batch, Cache, Convolution, DeltaRule, Matrix, Rows
from tokenloom.models.layers.part import Forward, ForwardPass
from tokenloom.models.reader import AnyNorm, Projection, Reader, RmsNorm


@dataclass(frozen=True)
class CausalConv1d:
    name: str
    taps: int
    bias: bool = False
    activation: Activation | None = None

    def describe(self, read: Reader[Batch, Rows, Matrix, Cache], channels: int) -> Convolution:
        weight = read.on_device(read.values(f"{self.name}.weight", channels, 1, self.taps)[:, 0].T)
        return Convolution(weight, read.floats(f"{self.name}.bias", channels) if self.bias else None, self.activation)


@dataclass(frozen=True, kw_only=True)
class ShortConvolution:
    """out(output_gate(x) * convolution(input_gate(x) * value(x)))"""

    norm: AnyNorm
    input_gate: Projection
    value: Projection
    convolution: CausalConv1d
    output_gate: Projection
    out: Projection

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        ops, norm = read.kernels, read.norm(self.norm)
        gated_value = read.matrix([self.input_gate, self.value], read.hidden, gated=True)
        convolution = self.convolution.describe(read, self.value.width)
        output_gate, out = read.matrix([self.output_gate], read.hidden), read.matrix([self.out], self.value.width)
        cache = read.keep(convolution.keeps)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            mixed = ops.convolve(step.batch, ops.project(x, gated_value, norm=norm), convolution, step.caches[cache])
            return ops.project(ops.multiply(mixed, ops.project(x, output_gate, norm=norm)), out, residual=residual)

        return forward


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """Queries, keys and values pass a short convolution and then the gated delta rule, whose result silu(z) gates."""

    norm: AnyNorm
    qkv: Projection
    convolution: CausalConv1d
    b_and_a: Sequence[Projection]  # the write strength and the decay, before their nonlinearities
    a_log: str
    dt_bias: str
    head_norm: RmsNorm
    z: Projection
    out: Projection
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        ops, norm, heads = read.kernels, read.norm(self.norm), self.value_heads
        if heads % self.key_heads:
            raise StartupError(f"The config has {heads} value heads, which {self.key_heads} key heads do not divide.")
        qkv, convolution = read.matrix([self.qkv], read.hidden), self.convolution.describe(read, self.qkv.width)
        gates = read.matrix(self.b_and_a, read.hidden, precise=True)
        z, out = read.matrix([self.z], read.hidden), read.matrix([self.out], self.z.width)
        rule = DeltaRule(
            self.key_heads,
            heads,
            self.key_size,
            self.value_size,
            decay_rate=read.on_device(np.exp(read.values(self.a_log, heads), dtype=np.float64)),
            decay_bias=read.floats(self.dt_bias, heads),
            norm=read.norm(self.head_norm, self.value_size),
        )
        recent_inputs, state = read.keep(convolution.keeps), read.keep(rule.keeps)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            y = ops.convolve(step.batch, ops.project(x, qkv, norm=norm), convolution, step.caches[recent_inputs])
            y = ops.delta_rule(step.batch, y, ops.project(x, gates, norm=norm), rule, step.caches[state])
            y = ops.multiply(y, ops.project(x, z, norm=norm, activation="silu"))
            return ops.project(y, out, residual=residual)

        return forward
