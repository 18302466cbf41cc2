"""Layers, and the ways in which they combine their parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenloom.kernels.ops import Batch, Cache, Matrix, Rows
from tokenloom.models.layers.mlp import Mlp
from tokenloom.models.layers.part import Forward, ForwardPass, Part
from tokenloom.models.reader import AnyNorm, Reader

LayerForward = Callable[[ForwardPass[Batch, Rows, Cache], Rows], Rows]


class AnyLayer(Protocol):
    def load(self, read: Reader[Batch, Rows, Matrix, Cache], last: bool) -> LayerForward[Batch, Rows, Cache]:
        """The last layer's result has only the rows that need logits."""


@dataclass(frozen=True)
class Layer:
    """A mixer, which looks at other positions, then a feed-forward, which does not. Each adds to the residual."""

    mixer: Part | None  # Nemotron-H's layers have only one of the two
    feed_forward: Part | None
    then: Sequence[Part] = ()  # further feed-forwards

    def load(self, read: Reader[Batch, Rows, Matrix, Cache], last: bool) -> LayerForward[Batch, Rows, Cache]:
        mixer = self.mixer.load(read) if self.mixer else None
        feed_forwards = [part.load(read) for part in (self.feed_forward, *self.then) if part]

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows) -> Rows:
            if mixer:
                x = mixer(step, x, x)
            if last:  # with the last cache written, only the rows that need logits matter
                x, step.outputs_only = read.kernels.outputs(step.batch, x), True
            for feed_forward in feed_forwards:
                x = feed_forward(step, x, x)
            return x

        return forward


@dataclass(frozen=True)
class ParallelLayer:
    """The mixer and the MLP both read the layer's input."""

    mixer: Part
    mlp: Mlp

    def load(self, read: Reader[Batch, Rows, Matrix, Cache], last: bool) -> LayerForward[Batch, Rows, Cache]:
        mixer, (up, down) = self.mixer.load(read), self.mlp.load_halves(read)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows) -> Rows:
            def wanted(rows: Rows) -> Rows:
                return read.kernels.outputs(step.batch, rows) if last else rows

            inner = up(wanted(x))  # first, since the mixer overwrites x
            return down(inner, wanted(mixer(step, x, x)))

        return forward


@dataclass(frozen=True)
class PostNorm:
    """A part whose result is normalized before it joins the residual."""

    part: Part
    norm: AnyNorm
    scalar: str | None = None  # a stored number that multiplies the new residual

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        ops, part, norm = read.kernels, self.part.load(read), read.norm(self.norm)
        scale = read.values(self.scalar, 1).item() if self.scalar else 1.0

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            y = part(step, x, None)
            return ops.normalize(y, norm) if residual is None else ops.add(residual, y, norm=norm, scale=scale)

        return forward


@dataclass(frozen=True)
class Sum:
    """Two parts that read the same input, as routed and shared experts do."""

    first: Part
    second: Part

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        first, second = self.first.load(read), self.second.load(read)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            total = second(step, x, first(step, x, None))
            return total if residual is None else read.kernels.add(residual, total)

        return forward
