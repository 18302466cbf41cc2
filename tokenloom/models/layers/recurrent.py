"""The mixers that keep a state of fixed size in place of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenloom.errors import StartupError
from tokenloom.kernels.ops import Activation, Batch, Cache, Convolution, DeltaRule, Matrix, Rows, StateSpace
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


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    """x, B and C pass a short convolution and then the selective scan, whose options `StateSpace` explains."""

    norm: AnyNorm
    name: str  # before those of its weights, which every family calls as Mamba-2's own code does
    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int
    activation: Activation
    bias: bool
    convolution_bias: bool
    step_limits: tuple[float, float]
    eps: float  # of the norm after the scan
    output_scale: float = 1.0

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        ops, norm, name, heads = read.kernels, read.norm(self.norm), self.name, self.heads
        if self.groups < 1 or heads % self.groups:
            raise StartupError(f"The config has {heads} Mamba heads, which {self.groups} groups do not divide.")
        width = heads * self.head_size
        channels = width + 2 * self.groups * self.state_size
        fused = Projection(f"{name}.in_proj", width + channels + heads, self.bias)
        z, xbc, dt = read.linears(fused.split(width, channels, heads), read.hidden)
        inputs, gates = ops.pack([xbc]), ops.pack([z, dt])
        conv1d = CausalConv1d(f"{name}.conv1d", self.taps, self.convolution_bias, self.activation)
        convolution = conv1d.describe(read, channels)
        space = StateSpace(
            heads,
            self.head_size,
            self.groups,
            self.state_size,
            decay_rate=read.on_device(np.exp(read.values(f"{name}.A_log", heads), dtype=np.float64)),
            step_bias=read.floats(f"{name}.dt_bias", heads),
            skip=read.floats(f"{name}.D", heads),
            step_limits=self.step_limits,
            norm=read.norm(RmsNorm(f"{name}.norm", self.eps), width),
        )
        out = read.matrix([Projection(f"{name}.out_proj", read.hidden, self.bias)], width)
        recent_inputs, state = read.keep(convolution.keeps), read.keep(space.keeps)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            y = ops.convolve(step.batch, ops.project(x, inputs, norm=norm), convolution, step.caches[recent_inputs])
            y = ops.scan(step.batch, y, ops.project(x, gates, norm=norm), space, step.caches[state])
            return ops.project(y, out, scale=self.output_scale, residual=residual)

        return forward
