"""Weights on their way from a checkpoint to the kernels, before any kernels' own layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.kernels.block_format import BlockFormat
from tokenloom.kernels.precision import Precision

RowIndex = slice | NDArray[np.int64] | Tensor

SUPERBLOCK = 256  # inputs that share the coarse factor of their scales
_SLAB = 1 << 22  # bytes of blocks that are unpacked at a time


def precision_of(dtype: torch.dtype) -> Precision:
    return Precision(str(dtype).removeprefix("torch."), dtype.itemsize)


@dataclass(frozen=True)
class Factors:
    """Scales or offsets in two levels, as K-quants store them: a float for each superblock, an int8 for each group."""

    coarse: Tensor  # [outputs, ceil(inputs / SUPERBLOCK)]
    fine: Tensor  # int8 [outputs, ceil(inputs / group)]

    def __getitem__(self, rows: RowIndex) -> "Factors":
        return Factors(self.coarse[rows], self.fine[rows])

    def product(self, group: int) -> Tensor:
        return self.coarse.float().repeat_interleave(SUPERBLOCK // group, 1)[:, : self.fine.shape[1]] * self.fine


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix [outputs, inputs] with the values that its file holds.

    weight[o, i] = scales[o, i // group] * level(codes[o, i]) + offsets[o, i // group], where a code's level is
    `levels[code]`, or `code - zero` if there is no such table.
    """

    codes: Tensor  # uint8 [outputs, inputs], each below 2 ** bits
    bits: int
    group: int  # inputs that share a scale
    scales: Tensor  # float32 or float16 [outputs, ceil(inputs / group)]
    offsets: Tensor | None = None  # shaped like the scales
    zero: int = 0
    levels: Tensor | None = None  # float32 [2 ** bits], for IQ4_NL, MXFP4 and FP8
    order: Tensor | None = None  # column i of the codes multiplies input order[i], for GPTQ's reordered groups
    # The same scales and offsets as products, for kernels that can store them in fewer bytes that way.
    scale_factors: Factors | None = None
    offset_factors: Factors | None = None
    scale_unit: float = 1.0  # if the file has the scales as multiples of one number, that number

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, rows: RowIndex) -> Self:
        return replace(
            self,
            codes=self.codes[rows],
            scales=self.scales[rows],
            offsets=None if self.offsets is None else self.offsets[rows],
            scale_factors=self.scale_factors and self.scale_factors[rows],
            offset_factors=self.offset_factors and self.offset_factors[rows],
        )

    def dequantize(self) -> Tensor:
        """The matrix in float32, with its inputs in their true order."""

        def spread(per_group: Tensor) -> Tensor:
            return per_group.repeat_interleave(self.group, 1)[:, : self.shape[1]]

        levels = self.codes.float() - self.zero if self.levels is None else self.levels[self.codes.long()]
        weight = levels * spread(self.scales)
        if self.offsets is not None:
            weight += spread(self.offsets)
        return weight if self.order is None else weight[:, self.order.argsort()]


@dataclass(frozen=True)
class BlockWeight:
    """A matrix [outputs, inputs] still in its file's blocks, which nothing has read yet."""

    data: NDArray[np.uint8]  # [outputs, bytes]
    format: BlockFormat
    inputs: int
    order: Tensor | None = None  # as in a QuantizedWeight
    scale_unit: float = 1.0  # multiplies every scale
    name: str = "a quantized weight"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.inputs

    def __getitem__(self, rows: RowIndex) -> Self:
        return replace(self, data=self.data[rows if isinstance(rows, slice) else np.asarray(rows)])

    def not_finite(self) -> StartupError:
        return StartupError(f"Cannot read {self.name}: it holds values that are not finite, so the file is damaged")

    def unpack(self, device: torch.device | None = None) -> QuantizedWeight:
        form, slabs = self.format, torch.from_numpy(self.data).split(1 + _SLAB // self.data.shape[1])
        read = [form.read(slab.to(device).reshape(-1, form.size)) for slab in slabs]
        codes, *found = (
            None if each[0] is None else torch.cat(each).view(len(self.data), -1) for each in zip(*read, strict=True)
        )

        def values(coarse: Tensor | None, fine: Tensor | None, unit: float) -> tuple[Tensor | None, Factors | None]:
            if coarse is None:
                return None, None
            if not coarse.isfinite().all():
                raise self.not_finite()
            if fine is None:
                return coarse * unit, None
            return Factors(coarse, fine).product(form.group) * unit, Factors(coarse * unit, fine)

        scales, scale_factors = values(found[0], found[1], self.scale_unit)
        offsets, offset_factors = values(found[2], found[3], 1)
        assert codes is not None and scales is not None
        levels = None if form.levels is None else torch.tensor(form.levels, dtype=torch.float32, device=device)
        described = form.codes.shape[1], form.group, scales, offsets, form.zero, levels
        return QuantizedWeight(codes, *described, self.order, scale_factors, offset_factors)

    def dequantize(self) -> Tensor:
        return self.unpack().dequantize()


Weight = Tensor | QuantizedWeight | BlockWeight


@dataclass(frozen=True)
class LowRank:
    """What a LoRA adapter adds to a weight: b @ a. The adapter's scaling is already in `b`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


@dataclass(frozen=True)
class Linear:
    """One projection, or a table with a row for each token."""

    weight: Weight  # [outputs, inputs]
    bias: Tensor | None = None
    adapters: Mapping[int, LowRank] = field(default_factory=dict)  # by the number that a Chunk gives, from 1

    @property
    def quantized(self) -> bool:
        return not isinstance(self.weight, Tensor)

    def has_values_of(self, other: "Linear") -> bool:
        ours, theirs = self.weight, other.weight
        return isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.equal(theirs)

    def transposed(self, precision: Precision) -> "Linear":
        """From the outputs back to the inputs, with no bias. Scales cannot be transposed, so codes are widened."""
        weight = self.weight
        if not isinstance(weight, Tensor):
            weight = weight.dequantize().to(getattr(torch, precision.name))
        return Linear(weight.T, None, {number: LowRank(each.b.T, each.a.T) for number, each in self.adapters.items()})

    def __getitem__(self, rows: RowIndex) -> "Linear":
        """Some of the outputs, in the order given."""
        adapters = {number: LowRank(each.a, each.b[rows]) for number, each in self.adapters.items()}
        return Linear(self.weight[rows], None if self.bias is None else self.bias[rows], adapters)
