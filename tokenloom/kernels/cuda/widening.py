# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""From a quantized weight's planes and fields to its values, in registers. `kernels/codes.py` has the layout.

Fields are loaded as whole words, since Triton prefetches nothing narrower.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.codes import Codes, Field, Format

KINDS = (None, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e8m0fnu)
WHOLE, FLOAT32, BFLOAT16, FLOAT16, E4M3, E8M0 = map(tl.constexpr, range(len(KINDS)))
RUN = 128  # the most inputs that are widened at a time


@dataclass(frozen=True)
class _Plane:
    start: int  # in bytes, like `size`
    size: int
    low: int
    bits: int


@dataclass(frozen=True)
class _Stream:
    """A `Field`, as a tile reads it."""

    start: int  # in words, like `size`
    size: int
    bits: int
    group: int
    count: int  # of the numbers that a tile reads for each output
    kind: int
    zero: int
    unit: float


@dataclass(frozen=True)
class _Layout:
    """A `Format`, in constants that Triton can read while it compiles. Triton 3.6 can pass on only the whole."""

    row_bytes: int
    row_words: int
    planes: tuple[_Plane, ...]
    streams: tuple[_Stream, ...]  # the factors of the scales, then those of the offsets, then a grid's indexes
    scales: int
    offsets: int
    zero_points: bool
    bits: int
    zero: int
    table: tuple[int, ...]
    shift: int
    factor: float


def arguments(weight: Codes, inputs: int) -> tuple[object, ...]:
    """Those of `widen` that describe a weight, for tiles of so many inputs."""
    return weight.planes if weight.format.planes else None, weight.fields, weight.grid, _layout(weight.format, inputs)


@cache
def _layout(form: Format, inputs: int) -> _Layout:
    def stream(field: Field, start: int) -> _Stream:
        count = 1 if field.group >= form.inputs else inputs // math.gcd(field.group, inputs)
        number = KINDS.index(field.dtype), field.zero, float(field.unit)
        return _Stream(start, field.words(form.inputs), field.bits, field.group, count, *number)

    shift, factor = _float_form(form.levels)
    table, zero = (_table(form.levels), 128) if form.levels and not shift else ((), form.zero)
    starts, streams = form.plane_starts, tuple(map(stream, form.fields, form.field_starts))
    return _Layout(
        row_bytes=starts[-1],
        row_words=form.field_starts[-1],
        planes=tuple(_Plane(starts[i], starts[i + 1] - starts[i], *plane) for i, plane in enumerate(form.planes)),
        streams=streams,
        scales=len(form.scales),
        offsets=len(form.offsets),
        zero_points=form.zero_points,
        bits=form.bits,
        zero=zero,
        table=table,
        shift=shift,
        factor=factor,
    )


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
def _whole(numbers, ZERO: tl.constexpr):
    """These are the bits of 2 ** 23 + number. A conversion from an integer would be several times as slow."""
    return (numbers | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + ZERO)


@triton.jit
def _small_float(numbers, BITS: tl.constexpr, SHIFT: tl.constexpr):
    bits = (numbers & (1 << BITS - 1) - 1) << SHIFT | numbers >> BITS - 1 << 15
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _levels(codes, LAYOUT: tl.constexpr):
    if LAYOUT.shift > 0:
        values = _small_float(codes, LAYOUT.bits, LAYOUT.shift)
    else:
        if len(LAYOUT.table) > 0:
            odd = (codes & 4) != 0
            word = tl.where(odd, LAYOUT.table[1], LAYOUT.table[0])
            if LAYOUT.bits > 3:
                word = tl.where(codes < 8, word, tl.where(odd, LAYOUT.table[3], LAYOUT.table[2]))
            codes = word >> (codes & 3) * 8 & 255
        values = _whole(codes, LAYOUT.zero)
    return values


@triton.jit
def _apart(x, WIDTH: tl.constexpr, BITS: tl.constexpr):
    """Each number of WIDTH bits becomes several of BITS, its lowest first. Higher bits are dropped."""
    for step in tl.static_range(1, 6):
        if WIDTH >> step >= BITS:
            x = tl.interleave(x & (1 << (WIDTH >> step)) - 1, x >> (WIDTH >> step) & (1 << (WIDTH >> step)) - 1)
    return x


@triton.jit
def _plane(row, start, inside, LAYOUT: tl.constexpr, INDEX: tl.constexpr, INPUTS: tl.constexpr, K: tl.constexpr):
    PLANE: tl.constexpr = LAYOUT.planes[INDEX]
    at = start // (8 // PLANE.bits) + tl.arange(0, K // 8 * PLANE.bits)[None, :]
    packed = tl.load(row + PLANE.start + at, inside if INPUTS % K == 0 else inside & (at < PLANE.size), 0)
    return _apart(packed.to(tl.int32), 8, PLANE.bits) << PLANE.low


@triton.jit
def _numbers(row, start, inside, LAYOUT: tl.constexpr, INDEX: tl.constexpr, INPUTS: tl.constexpr, K: tl.constexpr):
    """A field's bits for the K inputs from `start` on: COUNT numbers for each output."""
    FIELD: tl.constexpr = LAYOUT.streams[INDEX]
    BITS: tl.constexpr = FIELD.bits
    GROUP: tl.constexpr = FIELD.group
    COUNT: tl.constexpr = FIELD.count
    if 32 % BITS == 0 and (COUNT == 1 or COUNT * GROUP == K):
        bit = 0 if GROUP >= INPUTS else start // GROUP * BITS
        at = bit // 32 + tl.arange(0, (COUNT * BITS + 31) // 32)[None, :]
        words = tl.load(row + FIELD.start + at, inside if INPUTS % K == 0 else inside & (at < FIELD.size), 0)
        SHARED: tl.constexpr = COUNT // words.shape[1]
        shifts = bit % 32 + tl.arange(0, COUNT)[None, :] % SHARED * BITS
        numbers = _spread(words, COUNT) if BITS == 32 else _spread(words, COUNT) >> shifts & (1 << BITS) - 1
    else:  # a number may straddle two words
        bit = (start + tl.arange(0, COUNT)[None, :] * (K // COUNT)) // GROUP * BITS
        at = bit // 32
        numbers = tl.load(row + FIELD.start + at, inside if INPUTS % K == 0 else inside & (at < FIELD.size), 0)
        if BITS < 32:
            high = tl.load(row + FIELD.start + at + 1, inside & (at + 1 < FIELD.size), 0)
            pairs = numbers.to(tl.uint32, bitcast=True).to(tl.int64) | high.to(tl.int64) << 32
            numbers = (pairs >> bit % 32).to(tl.int32) & (1 << BITS) - 1
    return numbers


@triton.jit
def _factor(row, start, inside, LAYOUT: tl.constexpr, INDEX: tl.constexpr, INPUTS: tl.constexpr, K: tl.constexpr):
    FIELD: tl.constexpr = LAYOUT.streams[INDEX]
    numbers = _numbers(row, start, inside, LAYOUT, INDEX, INPUTS, K)
    if FIELD.kind == WHOLE:
        values = _whole(numbers, FIELD.zero)
    elif FIELD.kind == FLOAT16:
        values = numbers.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FIELD.kind == E4M3:
        values = _small_float(numbers, 8, 7) * 256
    else:  # the top of a float32
        values = (numbers << (23 if FIELD.kind == E8M0 else 32 - FIELD.bits)).to(tl.float32, bitcast=True)
    return values * FIELD.unit


@triton.jit
def _spread(each, K: tl.constexpr):
    """From a value for each group to one for each input."""
    if each.shape[1] > 1:
        ROWS: tl.constexpr = each.shape[0]
        each = tl.broadcast_to(each[:, :, None], (ROWS, each.shape[1], K // each.shape[1])).reshape(ROWS, K)
    return each


@triton.jit
def widen(planes, fields, runs, LAYOUT: tl.constexpr, line, start, inside, INPUTS: tl.constexpr, K: tl.constexpr):
    """Some rows' values in float32, for the K inputs from `start` on. `line` and `inside` are columns."""
    SCALES: tl.constexpr = LAYOUT.scales
    OFFSETS: tl.constexpr = LAYOUT.offsets
    row, codes = fields + line * LAYOUT.row_words, 0
    for i in tl.static_range(len(LAYOUT.planes)):
        codes = codes | _plane(planes + line * LAYOUT.row_bytes, start, inside, LAYOUT, i, INPUTS, K)
    if runs is not None:
        indexes = _numbers(row, start, inside, LAYOUT, SCALES + OFFSETS, INPUTS, K)
        codes = codes | _apart(tl.load(runs + indexes), 4 * LAYOUT.streams[SCALES + OFFSETS].group, 4)
    levels = _levels(codes, LAYOUT)

    scales = _factor(row, start, inside, LAYOUT, 0, INPUTS, K)
    for i in tl.static_range(1, SCALES):
        scales = scales * _factor(row, start, inside, LAYOUT, i, INPUTS, K)
    if OFFSETS > 0:
        offsets = scales if LAYOUT.zero_points else 1.0
        for i in tl.static_range(OFFSETS):
            offsets = offsets * _factor(row, start, inside, LAYOUT, SCALES + i, INPUTS, K)
        levels, offsets = tl.broadcast(levels, _spread(offsets, K))
        # Fused here, or the compiler could fuse it in one tile's code and not in another's.
        values = tl.fma(levels, tl.broadcast_to(_spread(scales * LAYOUT.factor, K), levels.shape), offsets)
    else:
        values = levels * _spread(scales * LAYOUT.factor, K)
    return values


def look_up(table: Codes, index: Tensor) -> Tensor:
    """Some of its rows, in float32."""
    inputs = table.format.inputs
    out = index.new_empty((len(index), inputs), dtype=torch.float32)
    _look_up[(triton.cdiv(len(index), 4), triton.cdiv(inputs, RUN))](
        *arguments(table, RUN), index, out, len(index), inputs, 4, RUN
    )
    return out if table.order is None else torch.empty_like(out).index_copy_(1, table.order, out)


@triton.jit(do_not_specialize=["rows"])
def _look_up(
    planes, fields, runs, LAYOUT: tl.constexpr, index, out, rows, INPUTS: tl.constexpr, HEIGHT: tl.constexpr,
    K: tl.constexpr,
):  # fmt: skip
    row, start = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.program_id(1) * K
    line, k = tl.load(index + row, row < rows, 0).to(tl.int64), start + tl.arange(0, K)[None, :]
    values = widen(planes, fields, runs, LAYOUT, line, start, row < rows, INPUTS, K)
    tl.store(out + row * INPUTS + k, values, (row < rows) & (k < INPUTS))
