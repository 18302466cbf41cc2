# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Latent attention's rotation and cache write. The rest is attention.py's, with one key head for all queries."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cache_codes import spread_stages
from tokenloom.kernels.cuda.attention import UNFUSED, cache_scales, mix, padded_size, read_head
from tokenloom.kernels.cuda.batch import Batch
from tokenloom.kernels.cuda.cache_codes import spread, store_codes
from tokenloom.kernels.ops import Attention, LatentAttention


def attend(
    batch: Batch, queries: Tensor, turning: Tensor, latents: Tensor, attention: LatentAttention, cache: Tensor,
    hopper: bool, one_tile: bool,
) -> Tensor:  # fmt: skip
    """Each head's mixed latents. `queries` are in the latent's space already, and `turning` has their rotary parts."""
    rows, heads, size, rotated = len(latents), attention.heads, attention.size, attention.rotated
    tails, height = queries.new_empty(rows, heads * rotated), max(1, 2048 // padded_size(size))
    tail_scales, latent_scales = cache_scales(cache, size + rotated)
    _prepare_latents[(triton.cdiv(rows, height), heads + 1)](
        turning, latents, attention.norm.weight, attention.norm.eps, tails, cache, tail_scales, latent_scales,
        attention.rotary, batch.rotary_rows, batch.slots, rows, turning.stride(0), latents.stride(0), heads, size,
        padded_size(size), rotated, padded_size(rotated), height, cache.stride(1), spread_stages(size),
        spread_stages(rotated), **UNFUSED,
    )  # fmt: skip

    def spread_heads(x: Tensor) -> Tensor:
        """In place. Latents in eight bits are stored spread, and spreading is its own inverse."""
        if latent_scales is not None:
            grid = (triton.cdiv(rows * heads, height),)
            _spread_heads[grid](x, rows * heads, size, padded_size(size), height, spread_stages(size), **UNFUSED)
        return x

    shared = Attention(heads, 1, size, attention.scale, 0, None)
    return spread_heads(mix(batch, spread_heads(queries), tails, shared, cache, hopper, one_tile))


@triton.jit(do_not_specialize=["pairs"])
def _spread_heads(x, pairs, SIZE: tl.constexpr, PADDED: tl.constexpr, HEIGHT: tl.constexpr, STAGES: tl.constexpr):
    pair, d = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, PADDED)[None, :]
    at, inside = x + pair * SIZE + d, (pair < pairs) & (d < SIZE)
    tl.store(at, spread(tl.load(at, inside, 0.0).to(tl.float32), STAGES), inside)


@triton.jit(do_not_specialize=["rows"])
def _prepare_latents(
    turning, latents, weight, eps, tails, cache, tail_scales, latent_scales, rotary, rotary_rows, slots, rows,
    TURNING_STRIDE: tl.constexpr, STRIDE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    TAIL: tl.constexpr, PADDED_TAIL: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
    TAIL_STAGES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    head, d, e = tl.program_id(1), tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED_TAIL)[None, :]
    in_latent, in_tail = (row < rows) & (d < SIZE), (row < rows) & (e < TAIL)
    angles = rotary + tl.load(rotary_rows + row, row < rows, 0).to(tl.int64) * TAIL
    if head < HEADS:
        q = read_head(turning + row * TURNING_STRIDE + head * TAIL, in_tail, e, angles, None, 0.0, TAIL, TAIL // 2)
        if tail_scales is not None:
            q = spread(q, TAIL_STAGES)
        tl.store(tails + (row * HEADS + head) * TAIL + e, q, in_tail)
    else:
        latent = read_head(latents + row * STRIDE, in_latent, d, angles, weight, eps, SIZE, 0)
        k = read_head(latents + row * STRIDE + SIZE, in_tail, e, angles, None, 0.0, TAIL, TAIL // 2)
        if tail_scales is not None:
            latent = spread(latent, STAGES)
        # As in attention.py, only the part of a key that is no value may carry a fault.
        sound = tl.min((tl.abs(latent) < float("inf")).to(tl.int32), 1)[:, None] == 1
        slot = tl.load(slots + row, row < rows, -1).to(tl.int64)
        at, latent, k = cache + slot * WIDTH, tl.where(sound, latent, 0.0), tl.where(sound, k, float("nan"))
        if tail_scales is None:
            tl.store(at + d, latent, in_latent & (slot >= 0))
            tl.store(at + SIZE + e, k, in_tail & (slot >= 0))
        else:
            store_codes(at + d, latent_scales + slot * (WIDTH // 4), latent, slot >= 0, d < SIZE)
            store_codes(at + SIZE + e, tail_scales + slot * (WIDTH // 4), spread(k, TAIL_STAGES), slot >= 0, e < TAIL)
