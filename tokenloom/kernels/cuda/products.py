# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Matrix products in Triton: of plain or quantized weights, for all rows or for groups with a weight each.

Every tile sums over the inputs from first to last, with the same instruction. So a row's result does not depend on the
tile, on the number of rows, or on which other rows are in its group. Only `split` gives that up.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels import packed
from tokenloom.kernels.packed import Codes, Stored

SCAN = 1024  # choices that a program of `group_rows` reads at a time
PROGRAMS = 512  # that keep a large card busy
MOST_SPLITS, LEAST_SPLIT = 8, 512  # of a sum, and the inputs in each


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# For few rows, more, and many. Hopper has another instruction for under 64 outputs, which sums codes in another order.
PLAIN_TILES = (Tile(16, 64, 128, 4, 5), Tile(64, 64, 128, 4, 3), Tile(128, 128, 64, 8, 3))
QUANTIZED_TILES = (Tile(16, 64, packed.RUN, 4, 6), Tile(64, 64, packed.RUN, 4, 3), Tile(128, 128, packed.RUN, 8, 2))
FLOAT32_TILE = Tile(16, 32, 32, 4, 2)


class Groups(NamedTuple):
    """The rows of each expert or adapter. A member is a place in `choices`, flattened."""

    choices: Tensor  # [rows, choices]
    members: Tensor  # [groups, rows]
    counts: Tensor  # [groups]


def group_rows(choices: Tensor, groups: int, first: int = 0) -> Groups:
    """List the rows that chose each number from `first` on. A row's choices are distinct."""
    rows = len(choices)
    members, counts = choices.new_empty(groups, rows), choices.new_empty(groups)
    _group[(groups,)](choices, members, counts, rows, choices.numel(), first, SCAN)
    return Groups(choices, members, counts)


@triton.jit(do_not_specialize=["rows", "size"])
def _group(choices, members, counts, rows, size, FIRST: tl.constexpr, SCAN: tl.constexpr):
    group, count = tl.program_id(0), 0
    for start in range(0, size, SCAN):
        place = start + tl.arange(0, SCAN)
        chosen = (tl.load(choices + place, place < size, -1) == group + FIRST).to(tl.int32)
        tl.store(members + group * rows + count + tl.cumsum(chosen, 0) - 1, place, chosen == 1)
        count += tl.sum(chosen)
    tl.store(counts + group, count)


def choose_tile(weight: Stored, dtype: torch.dtype, rows: float) -> Tile:
    """For so many rows in each group."""
    quantized = isinstance(weight, Codes)
    if dtype == torch.float32:
        return FLOAT32_TILE._replace(inputs=packed.RUN) if quantized else FLOAT32_TILE
    # Looking up levels takes registers that the tallest tile does not have on Ampere.
    looks_up = isinstance(weight, Codes) and weight.format.levels and not _float_form(weight.format.levels)[0]
    tile = (QUANTIZED_TILES if quantized else PLAIN_TILES)[(rows > 16) + (rows > 128 and not looks_up)]
    return (
        tile if quantized else tile._replace(inputs=min(tile.inputs, max(16, triton.next_power_of_2(weight.shape[-1]))))
    )


def multiply(
    x: Tensor, weight: Stored, bias: Tensor | None, out: Tensor, tile: Tile, groups: Groups | None = None,
    *, add: bool = False, split: bool = False,
) -> None:  # fmt: skip
    """Write, or add, x @ weight.T + bias to `out`.

    With groups, `out` has a row for each member, and its other rows are left as they are. `x` has either those rows,
    or a row for each row of choices. With `split`, a product that would leave the card idle is summed in pieces.
    """
    *_, outputs, inputs = weight.shape
    rows, count = len(out), len(groups.counts) if groups else 0
    codes: tuple[object, ...] = (weight, None, None, None, False, 0, 0, 0, 1.0)
    if isinstance(weight, Codes):
        form = weight.format
        shift, factor = _float_form(form.levels)
        table, zero = (_table(form.levels), 128) if form.levels and not shift else (None, form.zero)
        codes = (weight.codes, weight.scales, weight.offsets, table, form.nibbles, form.group, zero, shift, factor)
        x = _reordered(x, weight.order, groups)
    row_tiles = min(rows, triton.cdiv(rows, tile.rows) + count)  # each group's last tile may be nearly empty
    column_tiles, target, splits = triton.cdiv(outputs, tile.outputs), out, 1
    if split and not add and tile.rows == 16:
        splits = max(1, min(MOST_SPLITS, inputs // LEAST_SPLIT, PROGRAMS // (column_tiles * max(1, count))))
    if splits > 1:
        target = out.new_empty((splits * rows, outputs), dtype=torch.float32)
    _multiply[(row_tiles, column_tiles, splits)](
        x, *codes, bias, target, groups and groups.members, groups and groups.counts, rows,
        len(groups.choices) if groups else 0, count, triton.next_power_of_2(count), rows // len(x), add,
        x.stride(0), 0 if bias is None else bias.stride(0), target.stride(0), outputs, inputs, splits, *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        _add_splits[(rows, triton.cdiv(outputs, 512))](target, out, out.stride(0), outputs, splits, 512)


def _reordered(x: Tensor, order: Tensor | None, groups: Groups | None) -> Tensor:
    """The inputs in the order of GPTQ's groups, which each expert has of its own."""
    if order is None:
        return x
    if groups is None:
        return x.index_select(1, order)
    orders = order.index_select(0, groups.choices.flatten().clamp(min=0))
    return x.gather(1, orders.view(len(x), -1)).view(orders.shape)


@cache
def _float_form(levels: tuple[float, ...] | None) -> tuple[int, float]:
    """If the levels are those of FP8 or FP4, the shift that makes a code a float16, and the factor that is left.

    That saves a table look-up for each weight. The shift is 0 for other levels.
    """
    if levels is not None:
        wanted, half = np.array(levels), len(levels) // 2
        codes = np.arange(len(levels), dtype=np.uint16)
        for shift in {16: (9,), 256: (7, 8)}.get(len(levels), ()):
            values = (codes % half << shift | codes // half << 15).view(np.float16).tolist()
            factor = levels[1] / values[1]
            unused = (wanted == 0) & (codes % half > half - 5)  # FP8's codes for NaN and infinity
            if np.all(unused | (np.array([value * factor for value in values]) == wanted)):
                return shift, factor
    return 0, 1.0


@cache
def _table(levels: tuple[float, ...]) -> tuple[int, ...]:
    """Sixteen levels plus 128, as the bytes of four words. Triton would stage loads from a table in shared memory."""
    if len(levels) != 16 or not set(levels) <= set(range(-128, 128)):
        raise NotImplementedError("A table of levels must hold sixteen 8-bit integers.")
    return tuple((np.array(levels) + 128).astype(np.uint8).view("<i4").tolist())


@triton.jit
def _by_group(values, start, inside, GROUP: tl.constexpr, K: tl.constexpr):
    """The scales or offsets of K inputs, from pointers to each output's first."""
    if GROUP >= K:
        spread = tl.load(values + start // GROUP, inside, 0.0).to(tl.float32)
    else:
        groups = tl.multiple_of(start // GROUP, K // GROUP) + tl.arange(0, K // GROUP)[None, :]
        each = tl.load(values + groups, inside, 0.0).to(tl.float32)
        spread = tl.broadcast_to(each[:, :, None], (each.shape[0], K // GROUP, GROUP)).reshape(each.shape[0], K)
    return spread


@triton.jit
def _levels(codes, TABLE: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr, SHIFT: tl.constexpr):
    if SHIFT > 0:
        bits = (codes & (1 << BITS - 1) - 1) << SHIFT | codes >> BITS - 1 << 15
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        if TABLE is not None:
            odd = (codes & 4) != 0
            word = tl.where(codes < 8, tl.where(odd, TABLE[1], TABLE[0]), tl.where(odd, TABLE[3], TABLE[2]))
            codes = word >> (codes & 3) * 8 & 255
        # These are the bits of 2 ** 23 + code. A conversion from an integer would be several times as slow.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + ZERO)
    return values


@triton.jit(do_not_specialize=["rows", "most_members"])
def _multiply(
    x, weight, scales, offsets, TABLE: tl.constexpr, NIBBLES: tl.constexpr, GROUP: tl.constexpr, ZERO: tl.constexpr,
    SHIFT: tl.constexpr, FACTOR: tl.constexpr, bias, out, members, counts, rows, most_members,
    GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, SHARE: tl.constexpr, ADD: tl.constexpr, X_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    SPLITS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """The weight is the left operand, so that few rows still fill the matrix unit, and codes widen in registers."""
    tile, column = tl.program_id(0), tl.program_id(1) * N + tl.arange(0, N)[:, None]
    if members is None:
        group = 0
        row = tile * M + tl.arange(0, M)[None, :]
        real = row < rows
    else:
        each = tl.arange(0, PADDED_GROUPS)
        tiles = (tl.load(counts + each, each < GROUPS, 0) + M - 1) // M
        earlier = tl.cumsum(tiles, 0) <= tile
        group = tl.sum(earlier.to(tl.int32))
        if group >= GROUPS:
            return
        place = (tile - tl.sum(tl.where(earlier, tiles, 0))) * M + tl.arange(0, M)[None, :]
        real = place < tl.load(counts + group)
        row = tl.load(members + group * most_members + place, real, 0)
    inside = column < OUTPUTS
    source, line = x + (row // SHARE).to(tl.int64) * X_STRIDE, (group * OUTPUTS + column).to(tl.int64)

    total = tl.zeros((N, M), tl.float32)
    PADDED: tl.constexpr = (INPUTS + K - 1) // K * K
    piece = 0 if SPLITS == 1 else tl.program_id(2)
    for start in range(piece * K, PADDED, SPLITS * K):
        k = start + tl.arange(0, K)
        if scales is None:
            left = tl.load(weight + line * INPUTS + k[None, :], inside & (k[None, :] < INPUTS), 0.0)
        else:
            if NIBBLES:
                at = line * (PADDED // 2) + start // 2 + tl.arange(0, K // 2)[None, :]
                pairs = tl.load(weight + at, inside, 0).to(tl.int32)
                left = _levels(tl.interleave(pairs & 15, pairs >> 4), TABLE, 4, ZERO, SHIFT)
            else:
                codes = tl.load(weight + line * PADDED + k[None, :], inside, 0).to(tl.int32)
                left = _levels(codes, TABLE, 8, ZERO, SHIFT)
            first_group = line * ((PADDED + GROUP - 1) // GROUP)
            left *= _by_group(scales + first_group, start, inside, GROUP, K) * FACTOR
            if offsets is not None:
                left += _by_group(offsets + first_group, start, inside, GROUP, K)
        right = tl.load(source + k[:, None], real & (k[:, None] < INPUTS), 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + group * BIAS_STRIDE + column, inside & (piece == 0), 0.0).to(tl.float32)
    target = out + (piece * rows + row).to(tl.int64) * OUT_STRIDE + column
    if ADD:
        total += tl.load(target, real & inside, 0.0).to(tl.float32)
    tl.store(target, total, real & inside)


@triton.jit
def _add_splits(pieces, out, OUT_STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, SIZE: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    total = tl.zeros((SIZE,), tl.float32)
    for piece in tl.static_range(SPLITS):
        total += tl.load(pieces + (piece * tl.num_programs(0) + row) * OUTPUTS + column, column < OUTPUTS, 0.0)
    tl.store(out + row * OUT_STRIDE + column, total, column < OUTPUTS)
