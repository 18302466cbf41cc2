# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Matrix products in Triton: of plain or quantized weights, for all rows or for groups with a weight each.

A weight's shape decides the pieces that its sums are cut into. Every tile sums a piece from first to last with the
same instruction, and the pieces are added in order: by a second kernel where few rows spread them over the card, and
otherwise by the program that made them. So a row's result does not depend on the tile, on the number of rows, or on
which other rows are in its group.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.codes import Codes
from tokenloom.kernels.cuda import widening
from tokenloom.kernels.cuda.widening import RUN, widen
from tokenloom.kernels.packed import Stored

SCAN = 1024  # choices that a program of `group_rows` reads at a time
PROGRAMS = 512  # that keep a large card busy
MOST_PIECES, LEAST_PIECE = 8, 1024  # of a sum, and the inputs in each
PIECE_OUTPUTS = 64  # that a program takes, where there are few rows
FEW_ROWS = 128


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    spread: bool = False  # each piece of a sum has a program of its own


# For few rows, more, and many. Hopper has another instruction for under 64 outputs, which sums codes in another order.
PLAIN_TILES = (Tile(16, 64, 128, 4, 5), Tile(64, 64, 128, 4, 3), Tile(128, 128, 64, 8, 3))
QUANTIZED_TILES = (Tile(16, 64, RUN, 4, 6), Tile(64, 64, RUN, 4, 3), Tile(128, 128, 64, 8, 3))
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


def choose_tile(weight: Stored, dtype: torch.dtype, rows: float, hopper: bool = False, one_tile: bool = False) -> Tile:
    """For so many rows in each group. With `one_tile` the middle one serves all, for a card whose tiles differ."""
    quantized = isinstance(weight, Codes)
    if dtype == torch.float32:
        tile = FLOAT32_TILE._replace(inputs=RUN) if quantized else FLOAT32_TILE
    else:
        size = 1 if one_tile else (rows > 16) + (rows > FEW_ROWS)
        tile = (QUANTIZED_TILES if quantized else PLAIN_TILES)[size]
        if isinstance(weight, Codes) and size == 2 and bool(weight.format.grid) + (pieces_of(weight)[0] > 1) > hopper:
            tile = tile._replace(inputs=32, stages=4)  # a second sum, or a grid, takes the registers of more inputs
        if isinstance(weight, Codes) and size == 1 and weight.format.grid:
            tile = tile._replace(inputs=8 * weight.format.grid.runs.shape[1])  # for the grid's addresses
        if not quantized:
            tile = tile._replace(inputs=min(tile.inputs, max(16, triton.next_power_of_2(weight.shape[-1]))))
    return tile._replace(spread=rows <= FEW_ROWS and not one_tile)


def pieces_of(weight: Stored) -> tuple[int, int]:
    """How many pieces its sums have, and the inputs in each: enough that one row gives the whole card work."""
    *groups, outputs, inputs = weight.shape
    programs = math.prod(groups) * triton.cdiv(outputs, PIECE_OUTPUTS)
    wanted = max(1, min(MOST_PIECES, inputs // LEAST_PIECE, PROGRAMS // programs))
    length = triton.cdiv(inputs, wanted * RUN) * RUN  # whole steps of every tile
    return triton.cdiv(inputs, length), length


def multiply(
    x: Tensor, weight: Stored, bias: Tensor | None, out: Tensor, tile: Tile, groups: Groups | None = None,
    *, add: bool = False, repeatable: bool = True,
) -> None:  # fmt: skip
    """Write, or add, x @ weight.T + bias to `out`.

    With groups, `out` has a row for each member. `x` has either those rows, or a row for each row of choices. The other
    rows of `out` are left as they are only with `add`. Unless `repeatable`, many rows leave their sums whole.
    """
    *_, outputs, inputs = weight.shape
    rows, count = len(out), len(groups.counts) if groups else 0
    stored: tuple[object, ...] = (weight, None, None, None)
    if isinstance(weight, Codes):
        stored = widening.arguments(weight, tile.inputs)
        x = _reordered(x, weight.order, groups)
    row_tiles = min(rows, triton.cdiv(rows, tile.rows) + count)  # each group's last tile may be nearly empty
    pieces, length = pieces_of(weight) if repeatable or tile.spread else (1, 0)
    spread = tile.spread and pieces > 1 and not add
    target = out.new_empty((pieces * rows, outputs), dtype=torch.float32) if spread else out
    _multiply[(row_tiles, triton.cdiv(outputs, tile.outputs), pieces if spread else 1)](
        x, *stored, bias, target, groups and groups.members, groups and groups.counts, rows,
        len(groups.choices) if groups else 0, count, triton.next_power_of_2(count), rows // len(x), add,
        x.stride(0), 0 if bias is None else bias.stride(0), target.stride(0), outputs, inputs, pieces, length, spread,
        *tile[:3], num_warps=tile.warps, num_stages=tile.stages,
        maxnreg=255 if isinstance(weight, Codes) and tile.rows > 16 else None,  # or the assembler spills to stay at 168
    )  # fmt: skip
    if spread:
        _add_pieces[(rows, triton.cdiv(outputs, 512))](target, out, out.stride(0), outputs, pieces, 512)


def _reordered(x: Tensor, order: Tensor | None, groups: Groups | None) -> Tensor:
    """The inputs in the order of GPTQ's groups, which each expert has of its own."""
    if order is None:
        return x
    if groups is None:
        return x.index_select(1, order)
    orders = order.index_select(0, groups.choices.flatten().clamp(min=0))
    return x.gather(1, orders.view(len(x), -1)).view(orders.shape)


@triton.jit(do_not_specialize=["rows", "most_members"])
def _multiply(
    x, weight, fields, runs, LAYOUT: tl.constexpr, bias, out, members, counts, rows, most_members,
    GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, SHARE: tl.constexpr, ADD: tl.constexpr, X_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    PIECES: tl.constexpr, LENGTH: tl.constexpr, SPREAD: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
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

    PADDED: tl.constexpr = (INPUTS + K - 1) // K * K
    own = tl.program_id(2) if SPREAD else 0
    total = tl.zeros((N, M), tl.float32)
    for each_piece in range(1 if SPREAD else PIECES):
        piece = own + each_piece
        part = tl.zeros((N, M), tl.float32)
        for start in range(piece * LENGTH, PADDED if PIECES == 1 else tl.minimum((piece + 1) * LENGTH, PADDED), K):
            first = tl.multiple_of(start, K)
            k = first + tl.arange(0, K)
            if fields is None:
                left = tl.load(weight + line * INPUTS + k[None, :], inside & (k[None, :] < INPUTS), 0.0)
            else:
                left = widen(weight, fields, runs, LAYOUT, line, first, inside, INPUTS, K)
            right = tl.load(source + k[:, None], real & (k[:, None] < INPUTS), 0.0)
            part = tl.dot(left.to(right.dtype), right, part, input_precision="ieee")
        if bias is not None:  # with the first piece, where both ways can add it
            part += tl.load(bias + group * BIAS_STRIDE + column, inside & (piece == 0), 0.0).to(tl.float32)
        total = part if SPREAD or PIECES == 1 else total + part

    target = out + (own * rows + row).to(tl.int64) * OUT_STRIDE + column
    if ADD:
        total += tl.load(target, real & inside, 0.0).to(tl.float32)
    tl.store(target, total, real & inside)


@triton.jit
def _add_pieces(pieces, out, OUT_STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, PIECES: tl.constexpr, SIZE: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    total = tl.zeros((SIZE,), tl.float32)
    for piece in tl.static_range(PIECES):
        total += tl.load(pieces + (piece * tl.num_programs(0) + row) * OUTPUTS + column, column < OUTPUTS, 0.0)
    tl.store(out + row * OUT_STRIDE + column, total, column < OUTPUTS)
