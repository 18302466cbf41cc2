"""Loose codes and scales, gathered into blocks, which is the one form that C repacks."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenloom.errors import StartupError
from tokenloom.kernels.block_format import BlockFormat, BlockScales, consecutive
from tokenloom.kernels.weights import SUPERBLOCK, BlockWeight, Factors, QuantizedWeight

_LEAST_GROUP = 16
_Stored = tuple[torch.dtype, int, int]  # the type and count of a superblock's floats, then its count of int8s


def as_blocks(weight: QuantizedWeight) -> BlockWeight:
    """A block for each superblock: a byte for each code, then the scales, then any offsets."""
    _check(weight)
    outputs, inputs = weight.shape
    # The inputs that share a stored scale. One that goes on past a superblock is stored again in the next.
    group = SUPERBLOCK if weight.group >= inputs else math.gcd(weight.group, SUPERBLOCK)
    if group % _LEAST_GROUP:
        raise StartupError(f"The CPU kernels need groups of a multiple of {_LEAST_GROUP} inputs, not {weight.group}.")
    pieces, stored = [_superblocks(weight.codes, SUPERBLOCK)], list[_Stored]()

    def store(values: Tensor, factors: Factors | None, units: tuple[float, ...]) -> float:
        fine = []
        if factors and weight.group == group:
            values, count, fine = factors.coarse, 1, [_superblocks(factors.fine.to(torch.int8), SUPERBLOCK // group)]
        else:
            count = SUPERBLOCK // group
            values = values if weight.group == group else values[:, torch.arange(0, inputs, group) // weight.group]
        coarse, unit = _narrowest(values, units)
        pieces.extend([_superblocks(coarse, count), *fine])
        stored.append((coarse.dtype, count, len(fine) * SUPERBLOCK // group))
        return unit

    scale_unit = store(weight.scales, weight.scale_factors, (weight.scale_unit, 1))
    if weight.offsets is not None:
        store(weight.offsets, weight.offset_factors, (1,))
    levels = None if weight.levels is None else tuple(weight.levels.nan_to_num(0, 0, 0).tolist())
    form = _format(weight.bits, weight.zero, levels, tuple(stored))
    return BlockWeight(torch.cat(pieces, 2).view(outputs, -1).numpy(), form, inputs, weight.order, scale_unit)


@cache
def _format(bits: int, zero: int, levels: tuple[float, ...] | None, stored: tuple[_Stored, ...]) -> BlockFormat:
    size, scales = SUPERBLOCK, []
    for dtype, count, fine in stored:
        end = size + count * dtype.itemsize
        coarse = consecutive(size, count, 8 * dtype.itemsize)
        scales.append(BlockScales(coarse, dtype, fine=consecutive(end, fine, 8) if fine else None))
        size = end + fine
    offsets = scales[1] if len(scales) > 1 else None
    return BlockFormat(size, consecutive(0, SUPERBLOCK, 8)[:, :bits], scales[0], offsets, zero, levels)


def _check(weight: QuantizedWeight) -> None:
    outputs, inputs = weight.shape
    groups, superblocks = (outputs, -(-inputs // weight.group)), (outputs, -(-inputs // SUPERBLOCK))
    expected = [(weight.scales, groups), (weight.offsets, groups)]
    for factors in filter(None, (weight.scale_factors, weight.offset_factors)):
        expected += [(factors.coarse, superblocks), (factors.fine, groups)]
    if weight.codes.dtype != torch.uint8 or any(each is not None and each.shape != shape for each, shape in expected):
        raise StartupError(f"A quantized weight of shape {(outputs, inputs)} has codes or scales that do not fit it.")


def _superblocks(values: Tensor, count: int) -> Tensor:
    """The bytes of each `count` values of each row, padded with zeros: [rows, superblocks, bytes]."""
    rows, size = values.contiguous().flatten().view(torch.uint8).view(len(values), -1), count * values.itemsize
    missing = -rows.shape[1] % size
    return (pad(rows, (0, missing)) if missing else rows).view(len(rows), -1, size)


def _narrowest(values: Tensor, units: tuple[float, ...]) -> tuple[Tensor, float]:
    """As multiples of one of the units, in the fewest bits that hold them. A unit other than 1 rounds in float32."""
    values = values.float()
    for dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float16, torch.bfloat16):
        for unit in dict.fromkeys(units):
            for some in (values[:1], values):  # the first row rules most of them out
                narrow = (some / unit).to(dtype)
                if not torch.allclose(narrow.float() * unit, some, rtol=0 if unit == 1 else 2**-22, atol=0):
                    break
            else:
                return narrow, unit
    return values, 1
