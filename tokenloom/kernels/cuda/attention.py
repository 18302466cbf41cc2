# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Rotation with the cache write, and ragged attention over the paged KV cache.

Positions are cut into splits of a fixed size, and lane l takes splits l, l + LANES, ... A row's result is its lanes'
results, merged in order. Decoding gives each lane a program of its own, and merges them in a second kernel. Prefill
takes tall tiles, and each program does the lanes one after another. The arithmetic is the same, and so are the bits.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cache_codes import scales_of, spread_stages
from tokenloom.kernels.cuda.batch import DECODE_SPAN, MOST_LANES, PREFILL_SPAN, SPLIT, Batch
from tokenloom.kernels.cuda.cache_codes import spread, store_codes
from tokenloom.kernels.cuda.rows import normalize, tanh
from tokenloom.kernels.ops import Attention, Norm
from tokenloom.kernels.step import BLOCK

PROGRAMS = 2048  # several for each multiprocessor of a large card. If there is more work, programs take it in turn.
FEWEST_LANES = 16
DECODE_PROGRAMS = 128  # that one long sequence should give work to
LANE_VALUES = 2**18  # of a row's results in all its lanes, past which a layer gets no more than the fewest
LOG2_E = tl.constexpr(math.log2(math.e))
# The compiler may not fuse a product with a sum, since it could do so in one tile's code and not in another's.
# Rotation then also rounds as the reference does: Pythia's huge scores magnify a key's last bit.
UNFUSED = {"enable_fp_fusion": False}


class Tile(NamedTuple):
    queries: int  # pairs of a row and a head. The heads of a group share each read of their keys and values.
    values: int  # columns of the result. A program that takes only some of them computes the scores again.
    warps: int
    stages: int


def tiles(head_size: int, dtype: torch.dtype, hopper: bool, int8: bool = False) -> tuple[int, Tile, Tile]:
    """The positions read at a time, and the tiles for decoding and for prefill.

    They spill no registers, and fit in 99 KiB of shared memory, the least since Ampere, or in Hopper's. Widening an
    `int8` cache takes some of the registers.
    Hopper has another instruction for 64 queries or more, which may round in its own way. So both tiles take it, or
    neither does: decoding waits for memory, and can afford the idle rows.
    """
    padded = padded_size(head_size)
    if dtype == torch.float32:
        warps = 4 if padded <= 64 else 8
        return 16, Tile(16, padded, warps, 1), Tile(32 if padded <= 128 else 16, padded, warps, 1)
    if hopper and padded <= 256:
        # A prefill holds two results, its lane's and the merged one, and has registers for 128 columns of each.
        stride, warps = (64, 4) if padded <= 128 else (32, 8)
        return stride, Tile(64, padded, warps, 3), Tile(128, min(padded, 128), 8, 3)
    if padded <= 128:
        # Hopper's matrix unit reads keys from shared memory. Others hold them in registers, which leaves fewer.
        stride, queries = 32 if int8 else 64, 128 if padded <= 64 else 32 if int8 else 64
        return stride, Tile(16, padded, 4, 3), Tile(queries, padded, 8, 3)
    if padded <= 256:
        return 32, Tile(16, padded, 4, 3), Tile(32, padded, 8, 3)
    return 16, Tile(16, padded, 8, 2), Tile(16 if int8 else 32, padded, 8, 2)


def lanes_of(attention: Attention) -> int:
    """More for fewer key heads. Lanes decide the order of a sum, so they follow from the layer's shape alone."""
    wanted = min(DECODE_PROGRAMS // attention.kv_heads, LANE_VALUES // (attention.heads * attention.head_size))
    return min(MOST_LANES, max(FEWEST_LANES, wanted))


def attend(
    batch: Batch, qkv: Tensor, attention: Attention, cache: Tensor, dtype: torch.dtype, hopper: bool,
    one_tile: bool = False,
) -> Tensor:  # fmt: skip
    """With `one_tile`, prefill uses decoding's tile, for a card on which the two would round differently."""
    return mix(batch, rotate_and_store(batch, qkv, attention, cache, dtype), None, attention, cache, hopper, one_tile)


def mix(
    batch: Batch, queries: Tensor, tails: Tensor | None, attention: Attention, cache: Tensor, hopper: bool,
    one_tile: bool,
) -> Tensor:  # fmt: skip
    """Attend over a written cache. In a cache of latents a key is its value and then a tail, which meets `tails`."""
    heads, size, capacity = attention.heads, attention.head_size, batch.capacity
    group, padded, tail = (
        heads // attention.kv_heads,
        padded_size(size),
        0 if tails is None else tails.shape[1] // heads,
    )
    scales = cache_scales(cache, attention.kv_heads * size + tail)
    all_lanes = lanes_of(attention)
    lanes = min(all_lanes, capacity.lanes)
    # A latent's columns cannot be taken apart, as Hopper's tiles would.
    stride, short, tall = tiles(size, queries.dtype, hopper and not tail, cache.dtype == torch.int8)
    ends = batch.causal_ends if attention.causal else batch.ends
    out = torch.empty_like(queries)

    def launch(spans: Tensor, most: int, span: int, tile: Tile, parts: Tensor | None, sums: Tensor | None) -> None:
        span_tiles = triton.cdiv(span * group, tile.queries)
        _attend[(min(PROGRAMS, most * span_tiles * attention.kv_heads * padded // tile.values),)](
            queries, tails, cache[0], cache[-1], *scales, attention.sinks, out, parts, sums, spans, batch.positions,
            ends, batch.window_tables if attention.window else batch.tables, batch.blocks,
            float(attention.scale), attention.window or 2**30, lanes, float(attention.soft_cap),
            attention.chunked, heads, group, size, padded, tail, padded_size(tail), tile.queries, tile.values,
            span_tiles, stride, SPLIT, all_lanes, BLOCK, cache.stride(1), num_warps=tile.warps, num_stages=tile.stages,
            maxnreg=255 if queries.dtype == torch.float32 else None, **UNFUSED,  # or it spills to stay at 168
        )  # fmt: skip

    if capacity.prefills:
        most = triton.cdiv(capacity.rows, PREFILL_SPAN) + min(capacity.sequences, 8)
        launch(
            batch.prefill_spans,
            most,
            PREFILL_SPAN,
            short._replace(values=tall.values) if one_tile else tall,
            None,
            None,
        )
    parts = out.new_empty((capacity.sequences, heads, lanes, size), dtype=torch.float32)
    sums = out.new_empty((capacity.sequences, heads, lanes, 2), dtype=torch.float32)
    launch(batch.decode_spans, capacity.sequences * lanes, DECODE_SPAN, short, parts, sums)
    pairs, height = capacity.sequences * heads, max(1, 512 // padded)
    _merge[(triton.cdiv(pairs, height),)](
        parts, sums, attention.sinks, out, batch.decode_rows, ends, pairs, lanes,
        heads, size, padded, height, SPLIT, **UNFUSED,
    )  # fmt: skip
    return out


def padded_size(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


def cache_scales(cache: Tensor, codes: int) -> tuple[Tensor | None, Tensor | None]:
    """Those of the keys and of the values, if they are in eight bits. A latent's is the value's, and comes first."""
    if cache.dtype != torch.int8:
        return None, None
    scales = scales_of(cache, codes)
    return (scales[0], scales[1]) if len(cache) == 2 else (scales[0, :, 1:], scales[0])


def rotate_and_store(batch: Batch, qkv: Tensor, attention: Attention, cache: Tensor, dtype: torch.dtype) -> Tensor:
    """Write the keys and values to the cache, and return the queries."""
    rows, size, rotary = len(qkv), attention.head_size, attention.rotary

    def source(x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor | None, float, int]:
        if norm and len(norm.weight) > size:  # a program sees one head, so a norm over all of them comes first
            x, norm = normalize(x, norm, torch.float32)[1], None
        return x, norm.weight if norm else None, norm.eps if norm else 0.0, x.stride(0)

    width = attention.heads * size
    k, v = (qkv, qkv) if attention.shares_cache else qkv[:, width:].chunk(2, 1)
    # An empty tensor would reach the kernel as a null pointer.
    q, queries = (qkv[:, :width], cache.new_empty(rows, width, dtype=dtype)) if width else (qkv, qkv)
    height = max(1, 1024 // padded_size(size))
    _prepare[(triton.cdiv(rows, height), attention.heads + (0 if attention.shares_cache else attention.kv_heads))](
        *source(q, attention.query_norm),
        *source(k, None if attention.shares_cache else attention.key_norm),
        *source(v, None if attention.shares_cache else attention.value_norm),
        queries, *cache.unbind(), *cache_scales(cache, attention.kv_heads * size),
        rotary, attention.rotary_axes, attention.query_scales, batch.positions,
        batch.rotary_rows, batch.window_slots if attention.window else batch.slots, rows,
        attention.heads, attention.kv_heads, size, padded_size(size), 0 if rotary is None else rotary.shape[2], height,
        attention.chunked * attention.window, cache.stride(1), spread_stages(size), **UNFUSED,
    )  # fmt: skip
    return queries


@triton.jit
def read_head(source, inside, d, angles, weight, eps, SIZE: tl.constexpr, HALF: tl.constexpr):
    """One head of some rows, normalized and rotated."""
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
    q_in, q_norm, q_eps, Q_STRIDE: tl.constexpr, k_in, k_norm, k_eps, K_STRIDE: tl.constexpr,
    v_in, v_norm, v_eps, V_STRIDE: tl.constexpr, queries, keys, values, key_scales, value_scales, rotary, rotary_axes,
    query_scales, positions, rotary_rows, slots, rows, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, HALF: tl.constexpr, HEIGHT: tl.constexpr, PERIOD: tl.constexpr, WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    head, d = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (d < SIZE)
    angles = row  # never read, without a rotation
    if HALF > 0:
        position = row
        if rotary_axes is not None:
            position = row + tl.load(rotary_axes + d % HALF) * rows
        turn = tl.load(rotary_rows + position, row < rows, 0).to(tl.int64)
        angles = rotary + (turn % PERIOD if PERIOD > 0 else turn) * (2 * HALF)
    if head < HEADS:
        q = read_head(q_in + row * Q_STRIDE + head * SIZE, inside, d, angles, q_norm, q_eps, SIZE, HALF)
        if query_scales is not None:
            q *= tl.load(query_scales + tl.load(positions + row, row < rows, 0))
        if key_scales is not None:
            q = spread(q, STAGES)
        tl.store(queries + (row * HEADS + head) * SIZE + d, q, inside)
    else:
        column = (head - HEADS) * SIZE
        k = read_head(k_in + row * K_STRIDE + column, inside, d, angles, k_norm, k_eps, SIZE, HALF)
        v = read_head(v_in + row * V_STRIDE + column, inside, d, angles, v_norm, v_eps, SIZE, 0)
        # A weight of 0 cannot hide a NaN value from earlier rows, whose blocks other requests may share.
        # A masked score does hide a NaN key, so the key carries the fault to just those rows that see it.
        sound = tl.min((tl.abs(v) < float("inf")).to(tl.int32), 1)[:, None] == 1
        slot = tl.load(slots + row, row < rows, -1).to(tl.int64)
        at, k, v = slot * WIDTH + column + d, tl.where(sound, k, float("nan")), tl.where(sound, v, 0.0)
        if key_scales is None:
            tl.store(keys + at, k, inside & (slot >= 0))
            tl.store(values + at, v, inside & (slot >= 0))
        else:
            own = slot * (WIDTH // 4) + head - HEADS
            store_codes(keys + at, key_scales + own, spread(k, STAGES), slot >= 0, d < SIZE)
            store_codes(values + at, value_scales + own, v, slot >= 0, d < SIZE)


@triton.jit
def _lane_share(strides, lane, RUN: tl.constexpr, LANES: tl.constexpr):
    """How many of the first `strides` belong to a lane, where a split has RUN of them."""
    return strides // (LANES * RUN) * RUN + tl.minimum(tl.maximum(strides % (LANES * RUN) - lane * RUN, 0), RUN)


@triton.jit
def _load_as(source, inside, like):
    """Codes of eight bits are exact in any type of query."""
    x = tl.load(source, inside, 0)
    if source.dtype.element_ty == tl.int8:
        x = x.to(tl.float32).to(like.dtype)
    return x


@triton.jit
def _lane(
    q, q_tail, keys, values, key_scales, value_scales, kv_head, table, lane, oldest, limit, begin, end, columns, scale,
    SOFT_CAP: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, TAIL: tl.constexpr, STRIDE: tl.constexpr,
    RUN: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Online softmax over a lane's positions from `oldest` up to `limit`. A query sees from `begin` up to `end`.

    Returns each query's highest score, the sum of its weights relative to that score, and the weighted values in
    `columns`.
    """
    d = tl.arange(0, q.shape[1])[None, :]
    best = tl.full((q.shape[0],), -1e30, tl.float32)  # finite, so that a stride out of sight changes nothing
    # The matrix unit sums the weights, as a product with ones. The order of tl.sum would follow the tile's layout.
    mass = tl.zeros((q.shape[0], 16), tl.float32)
    mixed = tl.zeros((q.shape[0], columns.shape[1]), tl.float32)
    first = _lane_share(oldest // STRIDE, lane, RUN, LANES)
    for i in range(first, _lane_share((limit + STRIDE - 1) // STRIDE, lane, RUN, LANES)):
        j = ((i // RUN * LANES + lane) * RUN + i % RUN) * STRIDE + tl.arange(0, STRIDE)
        kept = (j >= oldest) & (j < limit)  # blocks behind the window are freed, and the last one is partly unwritten
        slot = tl.load(table + j // BLOCK, kept, 0).to(tl.int64) * BLOCK + j % BLOCK
        place, inside = (slot * WIDTH)[:, None] + d, kept[:, None] & (d < SIZE)
        k = _load_as(keys + place, inside, q)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if key_scales is not None:
            key_scale = tl.load(key_scales + slot * (WIDTH // 4) + kv_head, kept, 0.0)
            value_scale = tl.load(value_scales + slot * (WIDTH // 4) + kv_head, kept, 0.0)
            scores *= (value_scale if TAIL > 0 else key_scale)[None, :]
        if TAIL > 0:
            e = tl.arange(0, q_tail.shape[1])[None, :]
            k_tail = _load_as(keys + (slot * WIDTH)[:, None] + SIZE + e, kept[:, None] & (e < TAIL), q)
            if key_scales is None:
                scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
            else:
                scores += tl.dot(q_tail, tl.trans(k_tail), input_precision="ieee") * key_scale[None, :]
        if SOFT_CAP > 0:
            scores = tanh(scores * (scale / SOFT_CAP)) * (SOFT_CAP * LOG2_E)
        else:
            scores *= scale * LOG2_E
        scores = tl.where((j[None, :] >= begin[:, None]) & (j[None, :] < end[:, None]), scores, -float("inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]).to(q.dtype), tl.exp2(best - higher)[:, None]
        ones = tl.full((STRIDE, 16), 1.0, tl.float32).to(q.dtype)
        mass = tl.dot(weights, ones, mass * fade, input_precision="ieee")
        place, inside = (slot * WIDTH)[:, None] + columns, kept[:, None] & (columns < SIZE)
        v = k if TAIL > 0 else _load_as(values + place, inside, q)
        if key_scales is not None:  # in the weights, a small scale would underflow float16
            v = (v.to(tl.float32) * value_scale[:, None]).to(q.dtype)
        mixed = tl.dot(weights, v, mixed * fade, input_precision="ieee")
        best = higher
    return best, tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, mass, 0.0), 1), mixed


@triton.jit
def _fold(best, mass, mixed, lane_best, lane_mass, lane_mixed):
    """Add a lane to the running result. An empty lane changes nothing."""
    higher = tl.maximum(best, lane_best)
    fade, lane_fade = tl.exp2(best - higher), tl.exp2(lane_best - higher)
    return higher, mass * fade + lane_mass * lane_fade, mixed * fade[:, None] + lane_mixed * lane_fade[:, None]


@triton.jit
def _finish(best, mass, mixed, sinks, head):
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head) * LOG2_E - best)
    return mixed * (1 / tl.where(mass == 0, 1.0, mass))[:, None]


@triton.jit
def _first_seen(position, window, CHUNKED: tl.constexpr):
    return position - (position % window if CHUNKED else window - 1)


@triton.jit(do_not_specialize=["window", "lanes"])
def _attend(
    queries, tails, keys, values, key_scales, value_scales, sinks, out, parts, sums, spans, positions, ends, tables,
    blocks, scale, window, lanes,
    SOFT_CAP: tl.constexpr, CHUNKED: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, TAIL: tl.constexpr, PADDED_TAIL: tl.constexpr, QUERIES: tl.constexpr, VALUES: tl.constexpr,
    TILES: tl.constexpr, STRIDE: tl.constexpr, SPLIT: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """A task is one key head, for a tile of a span's queries: over one lane with `sums`, and otherwise over all."""
    KV_HEADS: tl.constexpr = HEADS // GROUP
    d = tl.arange(0, PADDED)[None, :]
    PARTS: tl.constexpr = PADDED // VALUES
    for job in range(tl.program_id(0), tl.load(spans) * (TILES * KV_HEADS * PARTS), tl.num_programs(0)):
        task, columns = job // PARTS, job % PARTS * VALUES + tl.arange(0, VALUES)[None, :]
        kv_head, skipped = task % KV_HEADS, task // KV_HEADS % TILES * QUERIES
        span = spans + 1 + task // (TILES * KV_HEADS) * (2 if sums is None else 4)
        first, count = tl.load(span), tl.load(span + 1)
        if sums is not None:  # the list has lanes for the layer with the most
            count = tl.where(tl.load(span + 3) < LANES, count, 0)
        if skipped < count * GROUP:
            query = skipped + tl.arange(0, QUERIES)
            offset, head = query // GROUP, kv_head * GROUP + query % GROUP
            real = query < count * GROUP
            inside = real[:, None] & (columns < SIZE)
            top, at = first.to(tl.int64) * (HEADS * SIZE), ((offset * HEADS + head) * SIZE)[:, None]
            q = tl.load(queries + top + at + d, real[:, None] & (d < SIZE), 0.0)
            q_tail = q  # never read, without a tail
            if TAIL > 0:
                e, pair = tl.arange(0, PADDED_TAIL)[None, :], (offset * HEADS + head)[:, None]
                own_tails = tails + first.to(tl.int64) * (HEADS * TAIL)
                q_tail = tl.load(own_tails + pair * TAIL + e, real[:, None] & (e < TAIL), 0.0)
            position = tl.load(positions + first)
            begin, end = _first_seen(position + offset, window, CHUNKED), tl.load(ends + first + offset, real, 0)
            oldest = tl.maximum(_first_seen(position + skipped // GROUP, window, CHUNKED), 0)
            limit = tl.load(ends + first + tl.minimum(count - 1, (skipped + QUERIES - 1) // GROUP))
            table = blocks + tl.load(tables + first)
            head_keys, head_values = keys + kv_head * SIZE, values + kv_head * SIZE
            if sums is not None:
                lane = tl.load(span + 3)
                best, mass, mixed = _lane(
                    q, q_tail, head_keys, head_values, key_scales, value_scales, kv_head, table, lane, oldest, limit,
                    begin, end, columns, scale, SOFT_CAP, WIDTH, SIZE, TAIL, STRIDE, SPLIT // STRIDE, LANES, BLOCK,
                )  # fmt: skip
                part = ((tl.load(span + 2) + offset).to(tl.int64) * HEADS + head) * lanes + lane
                tl.store(sums + 2 * part, best, real)
                tl.store(sums + 2 * part + 1, mass, real)
                tl.store(parts + part[:, None] * SIZE + columns, mixed, inside)
            else:
                best, mass = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
                mixed, used = tl.zeros((QUERIES, VALUES), tl.float32), tl.minimum((limit + SPLIT - 1) // SPLIT, LANES)
                for lane in range(used):
                    lane_best, lane_mass, lane_mixed = _lane(
                        q, q_tail, head_keys, head_values, key_scales, value_scales, kv_head, table, lane, oldest,
                        limit, begin, end, columns, scale,
                        SOFT_CAP, WIDTH, SIZE, TAIL, STRIDE, SPLIT // STRIDE, LANES, BLOCK,
                    )  # fmt: skip
                    best, mass, mixed = _fold(best, mass, mixed, lane_best, lane_mass, lane_mixed)
                tl.store(out + top + at + columns, _finish(best, mass, mixed, sinks, head), inside)


@triton.jit(do_not_specialize=["pairs", "lanes"])
def _merge(
    parts, sums, sinks, out, rows, ends, pairs, lanes,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, HEIGHT: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)  # of a row and a head
    head, d = pair % HEADS, tl.arange(0, PADDED)[None, :]
    row = tl.load(rows + pair // HEADS, pair < pairs, -1).to(tl.int64)
    used = tl.minimum((tl.load(ends + row, row >= 0, 0) + SPLIT - 1) // SPLIT, lanes)
    best, mass = tl.full((HEIGHT,), -1e30, tl.float32), tl.zeros((HEIGHT,), tl.float32)
    mixed = tl.zeros((HEIGHT, PADDED), tl.float32)
    for lane in range(tl.max(used)):
        part, written = pair * lanes + lane, lane < used
        lane_best, lane_mass = tl.load(sums + 2 * part, written, -1e30), tl.load(sums + 2 * part + 1, written, 0.0)
        lane_mixed = tl.load(parts + part[:, None] * SIZE + d, written[:, None] & (d < SIZE), 0.0)
        best, mass, mixed = _fold(best, mass, mixed, lane_best, lane_mass, lane_mixed)
    at = ((row * HEADS + head) * SIZE)[:, None] + d
    tl.store(out + at, _finish(best, mass, mixed, sinks, head), (row >= 0)[:, None] & (d < SIZE))
