# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Rotation with the cache write, and ragged attention over the paged cache.

Positions are cut into splits of a fixed size, which are dealt in turn to a few lanes that run side by side and are
then merged. A graph thus serves a cache of any length, and the order of a row's sums follows from the lanes alone.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.batch import Batch, Tiles
from tokenloom.kernels.ops import Attention
from tokenloom.kernels.step import BLOCK

SPLIT = 128  # positions
MOST_LANES = 16
FIXED_LANES = 8
PROGRAMS = 512  # a few for each multiprocessor of a large card; lanes are added until a launch has about this many


def tile_heights(dtype: torch.dtype, fixed: bool) -> tuple[int, int]:
    """For short chunks and for long ones. With one height, one compiled kernel computes a row wherever it falls."""
    return (16, 16) if fixed else (1, 32 if dtype == torch.float32 else 64)


def attend(batch: Batch, qkv: Tensor, attention: Attention, cache: Tensor, fixed: bool) -> Tensor:
    rows, size, rotary = len(qkv), attention.head_size, attention.rotary
    keys, values = cache.unbind()
    queries = qkv.new_empty(rows, attention.heads * size)
    out = torch.empty_like(queries)
    norms = [(norm.weight, norm.eps) if norm else (None, 0.0) for norm in (attention.query_norm, attention.key_norm)]
    _prepare[(triton.cdiv(rows, 16), attention.heads + attention.kv_heads)](
        qkv, queries, keys, values, batch.positions, batch.slots, rotary, *norms[0], *norms[1], rows,
        attention.heads, attention.kv_heads, size, _padded(size), 0 if rotary is None else rotary.shape[2], 16,
        enable_fp_fusion=False,  # round as the reference does: Pythia's huge scores magnify a key's last bit
    )  # fmt: skip
    for tiles in batch.tiles:
        _attend_tiles(batch, tiles, queries, keys, values, out, attention, fixed)
    return out


def _padded(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


def _attend_tiles(
    batch: Batch, tiles: Tiles, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor, attention: Attention,
    fixed: bool,
) -> None:  # fmt: skip
    heads, size, padded = attention.heads, attention.head_size, _padded(attention.head_size)
    group, head_bytes = heads // attention.kv_heads, padded * keys.itemsize
    # Heads that share keys share a program. The sizes keep its shared memory under 99 KiB, the least since Ampere.
    most = 32 if keys.dtype == torch.float32 else 128 if padded <= 128 else 64
    together = max(16 // tiles.height, min(triton.next_power_of_2(group), most // tiles.height, 4))
    stride = max(16, min(64, 16384 // head_bytes))
    grid = (len(tiles.bounds) - 1, attention.kv_heads * triton.cdiv(group, together))
    lanes = FIXED_LANES if fixed else min(MOST_LANES, triton.cdiv(PROGRAMS, grid[0] * grid[1]))
    lanes = min(lanes, triton.cdiv(batch.longest, SPLIT))  # a lane without a split would add exactly 0
    pairs = len(tiles.rows) * heads if lanes > 1 else 1
    parts = out.new_empty((pairs, lanes, size), dtype=torch.float32)
    sums = out.new_empty((pairs, lanes, 2), dtype=torch.float32)
    _attend[(*grid, lanes)](
        queries, keys, values, out, parts, sums, tiles.rows, tiles.bounds,
        batch.positions, batch.ends, batch.tables, batch.blocks,
        attention.scale * math.log2(math.e), attention.window or 2**30,
        heads, group, size, padded, tiles.height, together, stride, SPLIT // stride, BLOCK,
        num_warps=8 if tiles.height * together * head_bytes >= 32768 else 4, num_stages=2,
    )  # fmt: skip
    if lanes > 1:
        height = max(1, 512 // padded)
        _merge[(triton.cdiv(pairs, height),)](
            parts, sums, out, tiles.rows, pairs, lanes, heads, size, padded, height, MOST_LANES
        )


@triton.jit
def _rotated(source, inside, d, angles, weight, eps, SIZE: tl.constexpr, HALF: tl.constexpr):
    x = tl.load(source + d, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
        x *= scale * tl.load(weight + d, d < SIZE, 0.0)
    if HALF > 0:
        turns = inside & (d < 2 * HALF)
        other = (d + HALF) % (2 * HALF)
        partner = tl.load(source + other, turns, 0.0).to(tl.float32)
        if weight is not None:
            partner *= scale * tl.load(weight + other)
        cos, sin = tl.load(angles + d % HALF, turns, 1.0), tl.load(angles + HALF + d % HALF, turns, 0.0)
        x = x * cos + tl.where(d < HALF, -partner, partner) * sin
    return x


@triton.jit(do_not_specialize=["rows"])
def _prepare(
    qkv, queries, keys, values, positions, slots, rotary, query_norm, query_eps, key_norm, key_eps, rows,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, HALF: tl.constexpr,
    HEIGHT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    head, d = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (d < SIZE)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE
    angles = source  # never read, without a rotation
    if HALF > 0:
        angles = rotary + tl.load(positions + row, row < rows, 0).to(tl.int64) * (2 * HALF)
    if head < HEADS:
        q = _rotated(source, inside, d, angles, query_norm, query_eps, SIZE, HALF)
        tl.store(queries + (row * HEADS + head) * SIZE + d, q, inside)
    else:
        k = _rotated(source, inside, d, angles, key_norm, key_eps, SIZE, HALF)
        v = tl.load(source + KV_HEADS * SIZE + d, inside, 0.0).to(tl.float32)
        # A weight of 0 cannot hide a NaN value from earlier rows, whose blocks other requests may share.
        # A masked score does hide a NaN key, so the key carries the fault to just those rows that see it.
        sound = tl.min((tl.abs(v) < float("inf")).to(tl.int32), 1)[:, None] == 1
        slot = tl.load(slots + row, row < rows, -1).to(tl.int64)
        at = (slot * KV_HEADS + head - HEADS) * SIZE + d
        tl.store(keys + at, tl.where(sound, k, float("nan")), inside & (slot >= 0))
        tl.store(values + at, tl.where(sound, v, 0.0), inside & (slot >= 0))


@triton.jit
def _dealt(strides, lane, lanes, RUN: tl.constexpr):
    """How many of the first `strides` fall to a lane, when they are dealt RUN at a time."""
    return strides // (lanes * RUN) * RUN + tl.minimum(tl.maximum(strides % (lanes * RUN) - lane * RUN, 0), RUN)


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries, keys, values, out, parts, sums, rows, bounds, positions, ends, tables, blocks, scale, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, HEIGHT: tl.constexpr,
    TOGETHER: tl.constexpr, STRIDE: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One tile's rows, for TOGETHER heads of one group, over one lane's splits, STRIDE positions at a time."""
    tile, lane, lanes = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    teams = (GROUP + TOGETHER - 1) // TOGETHER
    kv_head = tl.program_id(1) // teams
    m, d = tl.arange(0, HEIGHT * TOGETHER), tl.arange(0, PADDED)[None, :]
    member = tl.program_id(1) % teams * TOGETHER + m % TOGETHER
    first, count = tl.load(bounds + tile), tl.load(bounds + tile + 1) - tl.load(bounds + tile)
    real = (m // TOGETHER < count) & (member < GROUP)
    top = tl.load(rows + first)
    row, head = top + m // TOGETHER, kv_head * GROUP + member
    at = ((row.to(tl.int64) * HEADS + head) * SIZE)[:, None] + d
    q = tl.load(queries + at, real[:, None] & (d < SIZE), 0.0)
    oldest = tl.load(positions + top) - window + 1
    begin, end = oldest + m // TOGETHER, tl.load(ends + row, real, 0)
    limit = tl.load(ends + top + count - 1)
    table = blocks + tl.load(tables + top)

    best = tl.full((HEIGHT * TOGETHER,), -1e30, tl.float32)  # finite, so that a stride out of sight changes nothing
    mass = tl.zeros((HEIGHT * TOGETHER,), tl.float32)
    mixed = tl.zeros((HEIGHT * TOGETHER, PADDED), tl.float32)
    skipped = _dealt(tl.maximum(oldest, 0) // STRIDE, lane, lanes, RUN)
    for i in range(skipped, _dealt((limit + STRIDE - 1) // STRIDE, lane, lanes, RUN)):
        j = ((i // RUN * lanes + lane) * RUN + i % RUN) * STRIDE + tl.arange(0, STRIDE)
        slot = tl.load(table + j // BLOCK, j < limit, 0).to(tl.int64) * BLOCK + j % BLOCK
        place = ((slot * (HEADS // GROUP) + kv_head) * SIZE)[:, None] + d
        written = (j < limit)[:, None] & (d < SIZE)  # the rest of a block holds whatever was there before
        scores = tl.dot(q, tl.trans(tl.load(keys + place, written, 0.0)), input_precision="ieee") * scale
        scores = tl.where((j[None, :] >= begin[:, None]) & (j[None, :] < end[:, None]), scores, -float("inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
        v = tl.load(values + place, written, 0.0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        mass, best = mass * fade + tl.sum(weights, 1), higher

    if lanes == 1:
        tl.store(out + at, mixed / tl.where(mass == 0, 1.0, mass)[:, None], real[:, None] & (d < SIZE))
    else:
        part = ((first + m // TOGETHER).to(tl.int64) * HEADS + head) * lanes + lane
        tl.store(sums + 2 * part, best, real)
        tl.store(sums + 2 * part + 1, mass, real)
        tl.store(parts + part[:, None] * SIZE + d, mixed, (real & (mass != 0))[:, None] & (d < SIZE))


@triton.jit(do_not_specialize=["pairs", "lanes"])
def _merge(
    parts, sums, out, rows, pairs, lanes,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, HEIGHT: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]  # of a row and a head
    lane, d = tl.arange(0, LANES)[None, :], tl.arange(0, PADDED)[None, :]
    part, real = pair * lanes + lane, (pair < pairs) & (lane < lanes)
    best, mass = tl.load(sums + 2 * part, real, -1e30), tl.load(sums + 2 * part + 1, real, 0.0)
    fade = tl.exp2(best - tl.max(best, 1)[:, None])
    written = (mass != 0)[:, :, None] & (d < SIZE)[:, None, :]
    mixed = tl.sum(tl.load(parts + part[:, :, None] * SIZE + d[:, None, :], written, 0.0) * fade[:, :, None], 1)
    total = tl.sum(mass * fade, 1)[:, None]
    row = tl.load(rows + pair // HEADS, pair < pairs, 0).to(tl.int64)
    at = (row * HEADS + pair % HEADS) * SIZE + d
    tl.store(out + at, mixed / tl.where(total == 0, 1.0, total), (pair < pairs) & (d < SIZE))
