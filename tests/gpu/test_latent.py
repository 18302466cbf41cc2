"""Latent attention against the torch reference, and against itself under other tiles."""

import math

import pytest
import torch

from tests.gpu.cards import DEVICE, assert_close, noise
from tests.gpu.test_operations import BF16, F16, F32, linear, norm, ours, theirs, tuned
from tokenloom.kernels import packed
from tokenloom.kernels.cuda.batch import SPLIT, Capacity
from tokenloom.kernels.ops import LatentAttention
from tokenloom.kernels.reference import RaggedBatch, ReferenceKernels
from tokenloom.kernels.step import BLOCK, Chunk, Step

FIRST, ROWS = SPLIT - 20, 36  # they cross into the second split


def scene(size, rotated, dtype, kind="plain"):
    """Rows of two heads, a layer, and a cache that is NaN wherever it is unused."""
    angles, blocks = noise(FIRST + ROWS, rotated // 2), -(-(FIRST + ROWS) // BLOCK)
    attention = LatentAttention(2, (size + rotated) ** -0.5, torch.stack([angles.cos(), angles.sin()], 1), norm(size))
    shapes = (size, 32), (12, size)
    matrices = [packed.pack_experts([[linear(kind, *shape)] for _ in range(2)], DEVICE, dtype) for shape in shapes]
    cache = noise(1, blocks * BLOCK, 1, size + rotated, dtype=dtype)
    cache[:, FIRST:] = math.nan
    rows = noise(ROWS, 2 * (32 + rotated), dtype=dtype), noise(ROWS, size + rotated, dtype=dtype)
    return rows, (*matrices, attention), cache


def step(start, stop):
    return Step([Chunk(0, [0] * (FIRST + stop), FIRST + start, FIRST + stop, range(-(-(FIRST + stop) // BLOCK)))])


def attend(rows, layer, cache, start=0, stop=ROWS):
    """With two rows of padding."""
    ops, count = tuned(rows[0].dtype), stop - start
    padded = [ours(torch.cat([x[start:stop], torch.full_like(x[:2], math.nan)])) for x in rows]
    batch = ops.upload(step(start, stop), Capacity(count + 2, 8, 1, FIRST + ROWS))
    return ops.attend_latent(batch, *padded, *layer, cache).values[:count]


@pytest.mark.parametrize(("size", "rotated", "dtype", "kind"), [(512, 64, BF16, "Q8_0"), (20, 6, F16, "plain")])
def test_latent_attention_matches_with_the_same_bits_however_a_sequence_is_cut(size, rotated, dtype, kind):
    rows, layer, cache = scene(size, rotated, dtype, kind)
    their_cache, batch = cache.clone(), RaggedBatch(step(0, ROWS), DEVICE)
    expected = ReferenceKernels(DEVICE, dtype).attend_latent(
        batch, *(theirs(ours(x)) for x in rows), *layer, their_cache
    )
    whole = attend(rows, layer, cache)
    assert_close(whole, expected.values, dtype)
    assert cache.isnan().equal(their_cache.isnan())
    assert_close(cache.nan_to_num(), their_cache.nan_to_num(), dtype)
    assert attend(rows, layer, cache, 18, 22).equal(whole[18:22])


def test_a_faulty_latent_reaches_the_rows_that_see_it_and_no_earlier_one():
    rows, layer, cache = scene(20, 6, F32)
    clean = attend(rows, layer, cache, stop=4)
    rows[1][2, 3] = math.inf
    got = attend(rows, layer, cache, stop=4)
    assert got[:2].equal(clean[:2])
    assert got[2:].isnan().all()
