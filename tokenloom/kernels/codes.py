"""A quantized weight as torch tensors, in about as many bits as its file has.

A row's codes lie in planes of 8, 4, 2 or 1 bits. All else about it is a field: a stream of bits in 32-bit words, with
one number for each group of inputs. A scale or an offset is the product of a few fields.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.errors import StartupError
from tokenloom.kernels.block_format import BlockFormat, BlockScales, Grid
from tokenloom.kernels.weights import SUPERBLOCK, BlockWeight, Factors, QuantizedWeight

SLAB = 2**24  # numbers that are packed or widened at a time, which bounds the wider copies
ALIGNMENT = 16  # of a plane's bytes, so that a card reads them in whole vectors

_INTEGERS = {8: torch.uint8, 16: torch.int16, 32: torch.int32}


class Field(NamedTuple):
    """A number stands for (number - zero) * unit."""

    bits: int
    group: int
    dtype: torch.dtype | None = None  # None for whole numbers with no sign
    zero: int = 0
    unit: float = 1.0

    def words(self, inputs: int) -> int:
        return -(-(-(-inputs // self.group) * self.bits) // 32)


_Filled = list[tuple[Field, Tensor]]  # each with its numbers, [outputs, groups]


@dataclass(frozen=True)
class Format:
    """How codes become numbers, as in `QuantizedWeight`."""

    inputs: int
    bits: int
    zero: int
    levels: tuple[float, ...] | None
    scales: tuple[Field, ...]
    offsets: tuple[Field, ...] = ()
    zero_points: bool = False  # the scale is one more factor of the offset
    grid: Grid | None = None  # gives the lowest bits of the codes, by a field of indexes

    @property
    def fields(self) -> tuple[Field, ...]:
        indexes = [Field((len(self.grid.runs) - 1).bit_length(), self.grid.runs.shape[1])] if self.grid else []
        return (*self.scales, *self.offsets, *indexes)

    @property
    def field_starts(self) -> list[int]:
        """In words, and then a row's length."""
        return list(accumulate((field.words(self.inputs) for field in self.fields), initial=0))

    @property
    def planes(self) -> list[tuple[int, int]]:
        """The lowest bit and the width of each. A byte's first code is in its lowest bits."""
        low = self.grid.bits if self.grid else 0
        widths = [width for width in (8, 4, 2, 1) if (self.bits - low) & width]
        return list(zip(accumulate(widths, initial=low), widths, strict=False))

    @property
    def plane_starts(self) -> list[int]:
        """In bytes, and then a row's length."""
        sizes = (-(-self.inputs * width // (8 * ALIGNMENT)) * ALIGNMENT for _, width in self.planes)
        return list(accumulate(sizes, initial=0))

    @property
    def row_bytes(self) -> int:
        return self.plane_starts[-1] + 4 * self.field_starts[-1]


@dataclass(frozen=True)
class Codes:
    """A quantized weight [outputs, inputs], or one for each expert [experts, outputs, inputs]."""

    format: Format
    planes: Tensor  # uint8 [..., outputs, bytes]
    fields: Tensor  # int32 [..., outputs, words]
    grid: Tensor | None  # int32: each run of the format's grid, with four bits for a code
    order: Tensor | None  # int64 [..., inputs]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.fields.shape[:-1], self.format.inputs)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.planes, self.fields, self.grid, self.order) if each is not None)

    def __getitem__(self, index: int | slice | Tensor) -> "Codes":
        """One expert of a stack, or some rows of a table."""
        order = self.order if self.order is None or self.order.dim() == 1 else self.order[index]
        return replace(self, planes=self.planes[index], fields=self.fields[index], order=order)

    def to(self, dtype: torch.dtype) -> Tensor:
        """Dequantize, with the inputs in their true order."""
        rows, slab = len(self.fields), max(1, SLAB // self.format.inputs)
        if rows > slab:
            out = self.fields.new_empty(self.shape, dtype=dtype)
            for start in range(0, rows, slab):
                out[start : start + slab] = self[start : start + slab].to(dtype)
            return out
        form, codes = self.format, self._codes()
        levels = None if form.levels is None else torch.tensor(form.levels, device=codes.device)
        weight = codes.float() - form.zero if levels is None else levels[codes.int()]
        group, scales, offsets = self.groups()
        weight = functional.pad(weight, (0, -form.inputs % group)).unflatten(-1, (-1, group)) * scales[..., None]
        if offsets is not None:
            weight += offsets[..., None]
        weight = weight.flatten(-2)[..., : form.inputs].to(dtype)
        return weight if self.order is None else torch.empty_like(weight).index_copy_(-1, self.order, weight)

    def groups(self) -> tuple[int, Tensor, Tensor | None]:
        """The inputs in a group, and each group's scale and offset in float32."""
        form = self.format
        group, factors = min(field.group for field in form.scales), list[Tensor]()
        for index, field in enumerate((*form.scales, *form.offsets)):
            numbers = self._numbers(index)
            numbers = numbers.to(_INTEGERS[field.bits]).view(field.dtype) if field.dtype else numbers - field.zero
            owners = torch.arange(0, form.inputs, group, device=numbers.device) // field.group
            factors.append((numbers.float() * field.unit)[..., owners])
        first, *others = factors[: len(form.scales)]
        scales, offsets = math.prod(others, start=first), factors[len(form.scales) :]
        offsets += [scales] * form.zero_points
        return group, scales, math.prod(offsets[1:], start=offsets[0]) if offsets else None

    def _codes(self) -> Tensor:
        form = self.format
        codes = self.planes.new_zeros(self.shape)
        for (low, width), start in zip(form.planes, form.plane_starts, strict=False):
            plane = self.planes[..., start : start - (-form.inputs * width // 8)]
            codes |= _apart(plane, width, 8 // width)[..., : form.inputs] << low
        if form.grid and self.grid is not None:
            codes |= _apart(self.grid[self._numbers(-1)], 4, form.grid.runs.shape[1]).to(torch.uint8)
        return codes

    def _numbers(self, index: int) -> Tensor:
        field, start = self.format.fields[index], self.format.field_starts[:-1][index]
        words = self.fields[..., start : start + field.words(self.format.inputs)].long() & 0xFFFFFFFF
        pairs = words | functional.pad(words[..., 1:], (0, 1)) << 32
        places = torch.arange(-(-self.format.inputs // field.group), device=words.device) * field.bits
        numbers: Tensor = pairs[..., places // 32] >> places % 32 & 2**field.bits - 1
        return numbers


def store(weight: QuantizedWeight | BlockWeight, device: torch.device) -> Codes:
    grid, zero_points = None, False
    if isinstance(weight, BlockWeight):
        blocks, unit, weight = weight.format, weight.scale_unit, replace(weight, scale_unit=1).unpack(device)
        scales, grid = _of_blocks(blocks, blocks.scales, weight.scales, weight.scale_factors), blocks.grid
        scales += _of_rows(unit, weight.scales)
        offsets = []
        if blocks.offsets and weight.offsets is not None:
            offsets = _of_blocks(blocks, blocks.offsets, weight.offsets, weight.offset_factors)
    else:
        scales, offsets = _of_values(weight, weight.scales.to(device), weight.scale_factors, weight.scale_unit), []
        if weight.offsets is not None:
            offsets = [] if weight.offset_factors else _zero_points(weight, weight.offsets.to(device))
            zero_points = bool(offsets)
            offsets = offsets or _of_values(weight, weight.offsets.to(device), weight.offset_factors)
    # FP8 has codes for NaN, which no weight uses. As zeros, they leave formats comparable.
    levels = None if weight.levels is None else tuple(weight.levels.float().nan_to_num(0, 0, 0).tolist())
    of_scales, of_offsets = (tuple(field for field, _ in each) for each in (scales, offsets))
    form = Format(weight.shape[1], weight.bits, weight.zero, levels, of_scales, of_offsets, zero_points, grid)
    codes, filled, table = weight.codes.to(device), scales + offsets, None
    if grid:
        table = _together(torch.from_numpy(grid.runs).to(device, torch.int32), 4, grid.runs.shape[1])[:, 0].sort()[0]
        filled.append((form.fields[-1], _in_slabs(lambda rows: _indexes(rows, grid, table), codes)))
    planes = _in_slabs(lambda rows: _planes(rows, form), codes)
    order = None if weight.order is None else weight.order.to(device, torch.long)
    return Codes(form, planes, _streams(filled), table, order)


def row_bytes(blocks: BlockFormat, inputs: int) -> int:
    """What `store` makes of a row in this format, with no look at its values."""
    offsets = _block_fields(blocks, blocks.offsets) if blocks.offsets else ()
    scales = _block_fields(blocks, blocks.scales)
    return Format(inputs, blocks.codes.shape[1], 0, None, scales, offsets, grid=blocks.grid).row_bytes


def in_one_format(weights: Sequence[Codes]) -> Sequence[Codes]:
    """The narrowest form of a scale follows from its values, so an expert that is all zeros may differ from the others.

    Such weights get plain float32 fields. Those whose codes differ are returned as they are.
    """
    forms = {weight.format for weight in weights}
    kinds = {(form.inputs, form.bits, form.levels, form.grid, min(f.group for f in form.scales)) for form in forms}
    if len(forms) == 1 or len(kinds) > 1:
        return weights
    shifted = any(form.offsets for form in forms) or len({form.zero for form in forms}) > 1

    def plain(weight: Codes) -> Codes:
        group, scales, offsets = weight.groups()
        field = Field(32, group, torch.float32)
        form, filled = replace(weight.format, scales=(field,)), [(field, scales)]
        if shifted:
            filled.append((field, (0 if offsets is None else offsets) - form.zero * scales))
            form = replace(form, zero=0, offsets=(field,), zero_points=False)
        return replace(weight, format=form, fields=_streams(filled))

    return [plain(weight) for weight in weights]


def _block_fields(blocks: BlockFormat, own: BlockScales) -> tuple[Field, ...]:
    coarse = Field(8 * own.dtype.itemsize, blocks.inputs // len(own.coarse), own.dtype, unit=own.unit)
    if own.fine is None:
        return (coarse,)
    bits = own.fine.shape[1]  # whole bytes are quicker to read, where they cost little
    return coarse, Field(8 if bits > 5 else bits, blocks.group, zero=128 if bits > 5 else own.fine_zero)


def _of_blocks(blocks: BlockFormat, own: BlockScales, values: Tensor, factors: Factors | None) -> _Filled:
    coarse, *fine = _block_fields(blocks, own)
    filled = [(coarse, ((factors.coarse if factors else values) / own.unit).to(own.dtype))]
    return filled + [(field, factors.fine.int() + field.zero) for field in fine if factors]


def _of_rows(unit: float, like: Tensor) -> _Filled:
    """A whole matrix's factor stands in each row, so that matrices can be joined."""
    return [] if unit == 1 else [(Field(32, 2**30, torch.float32), like.new_full((len(like), 1), unit).float())]


def _of_values(weight: QuantizedWeight, values: Tensor, factors: Factors | None, unit: float = 1.0) -> _Filled:
    values, (outputs, inputs) = values.float(), weight.shape
    if values.shape != (outputs, -(-inputs // weight.group)):
        raise StartupError(f"A quantized weight of shape {(outputs, inputs)} has scales that do not fit it.")
    if factors:
        fine = factors.fine.to(values.device).int() + 128
        return [_narrowest(factors.coarse.to(values), SUPERBLOCK), (Field(8, weight.group, zero=128), fine)]
    for dtype in (torch.float8_e8m0fnu, torch.float8_e4m3fn) if unit != 1 else ():
        narrow = (values / unit).to(dtype)
        if torch.allclose(narrow.float() * unit, values, rtol=2**-21, atol=0):  # a file may keep the unit's inverse
            return [(Field(8, weight.group, dtype), narrow), *_of_rows(unit, values)]
    return [_narrowest(values, weight.group)]


def _narrowest(values: Tensor, group: int) -> tuple[Field, Tensor]:
    narrow = (torch.bfloat16, torch.float16) if values.shape[1] > 1 else ()
    dtype = next((dtype for dtype in narrow if values.to(dtype).float().equal(values)), torch.float32)
    return Field(8 * dtype.itemsize, group, dtype), values.to(dtype)


def _zero_points(weight: QuantizedWeight, offsets: Tensor) -> _Filled:
    """If every offset is a small multiple of its scale, as in AWQ and GPTQ. GPTQ's reach one past the largest code."""
    scales, bits = weight.scales.to(offsets.device).float(), max(4, 1 << weight.bits.bit_length())
    points = (-offsets / scales).nan_to_num(0, 0, 0).round().clamp(0, 2**bits - 1)
    return [(Field(bits, weight.group, unit=-1), points.int())] if (-scales * points).equal(offsets.float()) else []


def _in_slabs(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    return torch.cat([function(slab) for slab in rows.split(max(1, SLAB // rows.shape[1]))])


def _together(numbers: Tensor, bits: int, count: int) -> Tensor:
    shifts = torch.arange(0, bits * count, bits, dtype=numbers.dtype, device=numbers.device)
    moved: Tensor = numbers.unflatten(-1, (-1, count)) << shifts
    return moved.sum(-1, dtype=numbers.dtype)


def _apart(numbers: Tensor, bits: int, count: int) -> Tensor:
    shifts = torch.arange(0, bits * count, bits, dtype=numbers.dtype, device=numbers.device)
    parts: Tensor = numbers[..., None] >> shifts & 2**bits - 1
    return parts.flatten(-2)


def _planes(codes: Tensor, form: Format) -> Tensor:
    planes = [codes[:, :0]]
    for low, width in form.planes:
        bits = functional.pad(codes >> low & 2**width - 1, (0, -form.inputs % (8 * ALIGNMENT // width)))
        planes.append(_together(bits, width, 8 // width))
    return torch.cat(planes, 1)


def _indexes(codes: Tensor, grid: Grid, table: Tensor) -> Tensor:
    runs = _together(codes.int() & 2**grid.bits - 1, 4, grid.runs.shape[1])
    return torch.searchsorted(table, runs, out_int32=True)


def _streams(filled: _Filled) -> Tensor:
    def stream(bits: int, numbers: Tensor) -> Tensor:
        numbers = numbers.view(_INTEGERS[bits]) if numbers.is_floating_point() else numbers
        places, count = torch.arange(numbers.shape[1], device=numbers.device) * bits, -(-numbers.shape[1] * bits // 32)
        moved = (numbers.long() & 2**bits - 1) << places % 32
        pairs = moved.new_zeros(len(numbers), count).index_add_(1, places // 32, moved)
        words: Tensor = pairs | functional.pad(pairs[:, :-1] >> 32, (1, 0))
        return words.int()

    return torch.cat([_in_slabs(partial(stream, field.bits), numbers) for field, numbers in filled], 1)
