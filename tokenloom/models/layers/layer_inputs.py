"""Per-layer embeddings: every layer gets an input of its own from the token, beside the residual stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenloom.kernels.ops import Activation, Batch, Cache, Matrix, Rows
from tokenloom.models.layers.part import Forward, ForwardPass
from tokenloom.models.reader import Projection, Reader, RmsNorm


@dataclass(frozen=True, kw_only=True)
class LayerInputs:
    """A layer's input is (its columns of a table + the norm of its columns of a projected embedding) / sqrt(2)."""

    table: Projection  # a row for each token
    projection: Projection
    norm: RmsNorm
    size: int  # for each layer

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Callable[[Batch, Rows], Sequence[Rows]]:
        ops, size, width = read.kernels, self.size, self.projection.outputs
        table = ops.pack(read.linears([self.table], width), table=True)
        projection, norm = read.matrix([self.projection], read.hidden), read.norm(self.norm, size)

        def forward(batch: Batch, x: Rows) -> Sequence[Rows]:
            embedded = ops.embed(batch, table, scale=size**0.5)
            projected = ops.project(x, projection, scale=read.hidden**-0.5)
            return [
                ops.add(ops.columns(embedded, at, size), ops.columns(projected, at, size), norm=norm, scale=0.5**0.5)
                for at in range(0, width, size)
            ]

        return forward


@dataclass(frozen=True, kw_only=True)
class GatedLayerInput:
    """out(activation(gate(x)) * the layer's input)"""

    gate: Projection
    activation: Activation
    out: Projection

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        ops = read.kernels
        gate, out = read.matrix([self.gate], read.hidden), read.matrix([self.out], self.gate.outputs)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            own = step.layer_inputs[read.layer]
            own = ops.outputs(step.batch, own) if step.outputs_only else own
            gated = ops.multiply(own, ops.project(x, gate, activation=self.activation))
            return ops.project(gated, out, residual=residual)

        return forward
