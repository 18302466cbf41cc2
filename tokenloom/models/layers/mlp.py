"""The dense feed-forward."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenloom.kernels.ops import Activation, Batch, Cache, Matrix, Rows
from tokenloom.models.layers.part import Forward, ForwardPass
from tokenloom.models.reader import AnyNorm, Projection, Reader


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """down(activation(up(x))) or, with a gate, down(activation(gate(x)) * up(x))."""

    norm: AnyNorm | None
    gate: Projection | None = None
    up: Projection
    down: Projection
    activation: Activation
    output_gate: Projection | None = None  # its sigmoid multiplies the result
    output_scale: float = 1.0

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        up, down = self.load_halves(read)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            return down(up(x), residual)

        return forward

    def load_halves(
        self, read: Reader[Batch, Rows, Matrix, Cache]
    ) -> tuple[Callable[[Rows], Rows], Callable[[Rows, Rows | None], Rows]]:
        ops, norm = read.kernels, read.optional_norm(self.norm)
        up = read.matrix([self.gate, self.up] if self.gate else [self.up], read.hidden, gated=bool(self.gate))
        output_gate = read.matrix([self.output_gate], read.hidden, precise=True) if self.output_gate else None
        down = read.matrix([self.down], self.up.width)

        def project_up(x: Rows) -> Rows:
            inner = ops.project(x, up, norm=norm, activation=self.activation)
            if output_gate is not None:  # one number a row, so it may as well come before the down projection
                inner = ops.multiply(inner, ops.project(x, output_gate, norm=norm, activation="sigmoid"))
            return inner

        def project_down(inner: Rows, residual: Rows | None) -> Rows:
            return ops.project(inner, down, scale=self.output_scale, residual=residual)

        return project_up, project_down
