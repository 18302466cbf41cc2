"""The parts that encoders are built from, beside the decoder's own. Each loads as stages, which take rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom.kernels.cache import KeysAndValues
from tokenloom.kernels.ops import Activation, DeviceArray, Floats
from tokenloom.kernels.step import Step
from tokenloom.kernels.weights import Linear
from tokenloom.models.layers import Layer, Mlp, SelfAttention
from tokenloom.models.layers.part import ForwardPass
from tokenloom.models.reader import AnyNorm, Projection, Reader
from tokenloom.models.rotary import Rotary

AnyReader = Reader[Any, Any, Any, Any]
Stage = Callable[..., DeviceArray]  # as `Kernels.compile_stage` gives one
Ints = NDArray[np.int64]


class Patches(NamedTuple):
    """Some patches of a picture whose tiles are `height` by `width` patches."""

    values: Floats  # [patches, side, side, 3]
    rows: Ints
    columns: Ints
    height: int
    width: int


class Positions(Protocol):
    def load(self, read: AnyReader) -> Callable[[Patches], Floats]:
        """What is added to each patch for its place."""


@dataclass(frozen=True)
class GridPositions:
    """A square table, stretched corner to corner over a tile."""

    name: str
    side: int

    def load(self, read: AnyReader) -> Callable[[Patches], Floats]:
        side = self.side
        table = read.values(f"{self.name}.weight", side**2, read.hidden).reshape(side, side, -1)

        def neighbours(places: Ints, count: int) -> list[tuple[Ints, Floats]]:
            exact = places.astype(np.float32) * (side - 1) / np.float32(max(1, count - 1))
            before, beyond = exact.astype(np.int64), (exact % 1)[:, None]
            return [(before, 1 - beyond), (np.minimum(before + 1, side - 1), beyond)]

        def look_up(patches: Patches) -> Floats:
            if patches.height == patches.width == side:
                return table[patches.rows, patches.columns]
            rows, columns = neighbours(patches.rows, patches.height), neighbours(patches.columns, patches.width)
            first, *others = (table[y, x] * (down * across) for y, down in rows for x, across in columns)
            return sum(others, first)

        return look_up


@dataclass(frozen=True)
class AxisPositions:
    """A table for the column, and one for the row."""

    name: str
    size: int
    axis_first: bool = True  # stored [2, size, hidden], and not [size, 2, hidden]

    def load(self, read: AnyReader) -> Callable[[Patches], Floats]:
        if self.axis_first:
            tables = read.values(self.name, 2, self.size, read.hidden)
        else:
            tables = read.values(self.name, self.size, 2, read.hidden).swapaxes(0, 1)
        across, down = tables[:, : read.context].copy()
        return lambda patches: across[patches.columns] + down[patches.rows]


@dataclass(frozen=True, kw_only=True)
class Stem:
    """norm(projected_norm(projection(input_norm(patch))) + position)"""

    input_norm: AnyNorm | None = None
    projection: Projection
    patch: int
    convolution: bool = True  # the weight is [hidden, 3, patch, patch], and not a matrix over [patch, patch, 3]
    frames: int = 0  # a convolution over video has these after the channels, and a picture is each of them
    projected_norm: AnyNorm | None = None
    positions: Positions | None = None
    norm: AnyNorm | None = None

    def load(self, read: AnyReader) -> Callable[[Step, Patches], DeviceArray]:
        ops, size = read.kernels, 3 * self.patch**2
        matrix = ops.pack([self._as_matrix(read)]) if self.convolution else read.matrix([self.projection], size)
        input_norm, projected_norm = read.optional_norm(self.input_norm, size), read.optional_norm(self.projected_norm)
        positions, norm = self.positions and self.positions.load(read), read.optional_norm(self.norm)

        def forward(batch: Any, values: Any, places: Any = None) -> Any:
            if projected_norm:
                x = ops.add(places, ops.project(values, matrix, norm=input_norm), norm=projected_norm)
            else:
                x = ops.project(values, matrix, norm=input_norm, residual=places)
            return ops.normalize(x, norm) if norm else x

        stage = ops.compile_stage(forward, [size, read.hidden] if positions else [size])

        def run(step: Step, patches: Patches) -> DeviceArray:
            inputs = [patches.values.reshape(-1, size), *([positions(patches)] if positions else [])]
            return stage(step, *map(ops.to_device, inputs))

        return run

    def _as_matrix(self, read: AnyReader) -> Linear:
        name, frames = self.projection.name, [self.frames] if self.frames else []
        weight = read.tensor(f"{name}.weight", read.hidden, 3, *frames, self.patch, self.patch)
        weight = weight.float().sum(2) if frames else weight
        bias = read.tensor(f"{name}.bias", read.hidden) if self.projection.bias else None
        return Linear(weight.permute(0, 2, 3, 1).flatten(1), bias)


class AnyBlock(Protocol):
    @property
    def windowed(self) -> bool:
        """A patch sees only those of its own window."""

    @property
    def keeps(self) -> KeysAndValues: ...

    def load(self, read: AnyReader, cache: Any) -> tuple[Stage, Stage]:
        """One stage stores its rows' keys and values. Once all are stored, the other gives its rows' results."""


@dataclass(frozen=True)
class Block:
    """A decoder's layer in two stages, so that each can take a picture's rows a few at a time."""

    attention: SelfAttention
    mlp: Mlp
    windowed: bool = False

    @property
    def keeps(self) -> KeysAndValues:
        return KeysAndValues(self.attention.key.width // self.attention.head_size, self.attention.head_size)

    def load(self, read: AnyReader, cache: Any) -> tuple[Stage, Stage]:
        ops, mixer = read.kernels, self.attention
        norm, kv = read.optional_norm(mixer.norm), read.matrix([mixer.key, mixer.value], read.hidden)
        storing = replace(mixer.describe(read), heads=0)
        read.kv_caches[0] = 0
        layer = Layer(replace(mixer, shares_cache_of=0), self.mlp).load(read, last=False)

        def store(batch: Any, x: Any) -> Any:
            return ops.store(batch, ops.project(x, kv, norm=norm), storing, cache)

        def finish(batch: Any, x: Any) -> Any:
            return layer(ForwardPass(batch, [cache]), x)

        return ops.compile_stage(store, [read.hidden]), ops.compile_stage(finish, [read.hidden])


@dataclass(frozen=True, kw_only=True)
class Projector:
    """From the patches of each token to its embedding. They are set side by side, unless they are `averaged`."""

    patch_norm: AnyNorm | None = None
    averaged: bool = False
    by_channel: bool = False  # side by side means each channel of all patches, and then the next
    gain: float = 1.0
    standardized: tuple[str, str] | None = None  # the names of what is then subtracted, and of a factor after that
    norm: AnyNorm | None = None
    projections: Sequence[tuple[Projection, Activation | None]]

    @property
    def outputs(self) -> int:
        return self.projections[-1][0].outputs

    def load(self, read: AnyReader, patches: int) -> Callable[[Step, Step, DeviceArray], DeviceArray]:
        """The function takes a step with a row for each patch, and one with a row for each token."""
        ops, hidden = read.kernels, read.hidden
        width = hidden if self.averaged else patches * hidden
        patch_norm, norm = read.optional_norm(self.patch_norm), read.optional_norm(self.norm, width)
        standard = [read.floats(name, width) for name in self.standardized or ()]
        inputs = [width, *(projection.outputs for projection, _ in self.projections)]
        matrices = [
            (read.matrix([each], size), act) for (each, act), size in zip(self.projections, inputs, strict=False)
        ]

        def forward(batch: Any, x: Any) -> Any:
            for index, (matrix, activation) in enumerate(matrices):
                x = ops.project(x, matrix, norm=None if index else norm, activation=activation)
            return x

        normalize = patch_norm and ops.compile_stage(lambda batch, x: ops.normalize(x, patch_norm), [hidden])
        project = ops.compile_stage(forward, [width])

        def run(of_patches: Step, of_tokens: Step, x: DeviceArray) -> DeviceArray:
            x = (normalize(of_patches, x) if normalize else x).reshape(-1, patches, hidden)
            x = x.mean(1) if self.averaged else x.swapaxes(1, 2) if self.by_channel else x
            x = x.reshape(-1, width) * self.gain  # a copy too, since a stage's result does not outlast the next
            return project(of_tokens, (x - standard[0]) * standard[1] if standard else x)

        return run


def planar(first: Floats, second: Floats, axes: tuple[int, int] = (1, 2)) -> Rotary:
    """Two runs of frequencies, which turn with a patch's row and with its column."""
    return Rotary(np.concatenate([first, second]), axes=np.repeat(np.array(axes, np.int32), [len(first), len(second)]))
