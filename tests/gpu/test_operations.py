"""Each kernel against the torch reference."""

import math
import random

import pytest
import torch

from tests.gpu.cards import DEVICE, DTYPES, make_card
from tokenloom.kernels.cuda import attention as attention_kernels
from tokenloom.kernels.cuda.batch import padded
from tokenloom.kernels.cuda.tuned import Residual, Tuned
from tokenloom.kernels.ops import Attention, Norm
from tokenloom.kernels.reference import ACTIVATIONS, RaggedBatch, ReferenceKernels
from tokenloom.kernels.step import BLOCK, Chunk, Step

TOLERANCES = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(got, expected, dtype):
    torch.testing.assert_close(got.float(), expected.float(), atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize(("dtype", "fixed"), [(torch.float32, False), *((dtype, True) for dtype in DTYPES)])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("llama_like", [False, True])
def test_a_projection_matches_the_reference(dtype, fixed, activation, llama_like):
    reference, gated = ReferenceKernels(DEVICE, dtype), llama_like and activation is not None
    bias = None if llama_like else noise(74)
    matrix = reference.pack(noise(74 * (1 + gated), 136) / 12, bias, gated=gated)
    norm = Norm(noise(136), None if llama_like else noise(136), 0.1, centered=not llama_like)
    total, addend, residual = noise(67, 136) + 1, noise(67, 136, dtype=dtype), noise(67, 74)
    expected = reference.project(total + addend, matrix, norm=norm, activation=activation, residual=residual)

    x = Residual(total.clone(), addend)
    got = Tuned(make_card(), dtype, fixed).project(
        x, matrix, norm=norm, activation=activation, residual=Residual(residual)
    )

    assert_close(got.settle(), expected, dtype)
    assert x.settle().equal(total + addend)


def layer(size=64, heads=4, kv_heads=2, window=0, rotated=None, normed=False):
    rotated = size if rotated is None else rotated
    angles = noise(2400, rotated // 2)
    norms = [Norm(noise(size) / 4 + 1, None, 0.1, False) if normed else None for _ in range(2)]
    rotary = torch.stack([angles.cos(), angles.sin()], 1) if rotated else None
    return Attention(heads, kv_heads, size, size**-0.5, window, rotary, *norms)


def scene(attention, dtype, spans):
    """A step of (start, stop, prefix) chunks over scattered blocks, and a cache that is NaN wherever it is unused."""
    free = list(range(sum(-(-stop // BLOCK) for _, stop, _ in spans) + 2))
    cache = noise(2, len(free) * BLOCK, attention.kv_heads, attention.head_size, dtype=dtype)
    random.Random(0).shuffle(free)
    chunks = [
        Chunk(0, [0] * stop, start, stop, [free.pop() for _ in range(-(-stop // BLOCK))], prefix)
        for start, stop, prefix in spans
    ]
    unused = torch.ones(cache.shape[1], dtype=torch.bool, device=DEVICE)
    for chunk, slots in zip(chunks, RaggedBatch(Step(chunks), DEVICE).read, strict=True):
        unused[slots[: chunk.start]] = False
    cache[:, unused] = math.nan
    width = (attention.heads + 2 * attention.kv_heads) * attention.head_size
    return Step(chunks), noise(sum(stop - start for start, stop, _ in spans), width, dtype=dtype), cache


def compare_attention(attention, dtype, step, qkv, cache, fixed=False, size=None):
    theirs = cache.clone()
    expected = ReferenceKernels(DEVICE, dtype).attend(RaggedBatch(step, DEVICE), qkv.float(), attention, theirs)
    tuned = Tuned(make_card(), dtype, fixed)
    batch = tuned.batch(step)
    if size:
        buffer = torch.zeros(4096, dtype=torch.int32, device=DEVICE)
        batch = padded(step, tuned.card, tuned.heights[0], size, 300, buffer)
        qkv = torch.cat([qkv, qkv.new_full((size - len(qkv), qkv.shape[1]), math.nan)])
    assert_close(tuned.attend(batch, qkv, attention, cache)[: len(expected)], expected, dtype)
    assert cache.isnan().equal(theirs.isnan())
    assert_close(cache.nan_to_num(), theirs.nan_to_num(), dtype)


MIXED = [(140, 141, 0), (0, 70, 0), (0, 1, 0), (120, 139, 0), (31, 33, 0)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [64, 80, 96, 128, 256])
def test_attention_matches_for_each_head_size(size, dtype):
    attention = layer(size, heads=2, kv_heads=1)
    compare_attention(attention, dtype, *scene(attention, dtype, MIXED))


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"heads": 2, "kv_heads": 2, "rotated": 0},
        {"heads": 7, "kv_heads": 1, "normed": True},
        {"heads": 18, "kv_heads": 1, "size": 12},
        {"heads": 4, "kv_heads": 2, "size": 80, "rotated": 20},
        {"heads": 2, "kv_heads": 1, "window": 1},
        {"heads": 2, "kv_heads": 1, "window": 37},
    ],
    ids=str,
)
def test_attention_matches_for_each_kind_of_layer(options, fixed):
    attention = layer(**options)
    compare_attention(attention, torch.float16, *scene(attention, torch.float16, MIXED[:4:3]), fixed)


@pytest.mark.parametrize("size", [None, 48])
def test_a_bidirectional_prompt_is_seen_whole_and_what_follows_it_is_causal(size):
    attention = layer(heads=1, kv_heads=1)
    spans = [(0, 37, 30), (0, 3, 3), (20, 22, 20), (0, 5, 9)]
    compare_attention(attention, torch.float32, *scene(attention, torch.float32, spans), size=size)


@pytest.mark.parametrize(("fixed", "window"), [(False, 0), (True, 0), (False, 300), (True, 1100)])
def test_a_cache_with_more_splits_than_lanes_is_read_once_over(fixed, window):
    length = attention_kernels.SPLIT * (attention_kernels.MOST_LANES + 1) + 9
    attention = layer(heads=2, kv_heads=1, window=window)
    spans = [(length - 1, length, 0), (length - 15, length, 0)]
    compare_attention(attention, torch.float32, *scene(attention, torch.float32, spans), fixed)


def test_a_launch_that_fills_the_card_reads_a_long_cache_in_one_lane(monkeypatch):
    monkeypatch.setattr(attention_kernels, "PROGRAMS", 1)
    attention = layer(heads=2, kv_heads=1)
    compare_attention(attention, torch.float32, *scene(attention, torch.float32, [(300, 301, 0), (250, 290, 0)]))


@pytest.mark.parametrize("fixed", [False, True])
def test_padding_rows_write_nothing_and_change_nothing(fixed):
    attention = layer(heads=2, kv_heads=1)
    compare_attention(attention, torch.float32, *scene(attention, torch.float32, MIXED[::2]), fixed, size=8)


def test_a_chunk_reads_blocks_that_another_writes_in_the_same_step():
    attention = layer()
    _, qkv, cache = scene(attention, torch.float32, [(0, 41, 0)])
    step = Step([Chunk(0, [0] * 33, 32, 33, [3, 1, 0]), Chunk(1, [0] * 40, 0, 40, [3, 1, 2])])
    compare_attention(attention, torch.float32, step, qkv, cache)


@pytest.mark.parametrize("part", ["key", "value"])
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_fault_reaches_the_rows_that_see_it_and_no_earlier_one(part, fault):
    attention, tuned = layer(heads=1, kv_heads=1), Tuned(make_card(), torch.float32, False)
    step, qkv, cache = scene(attention, torch.float32, [(0, 24, 0)])
    clean = tuned.attend(tuned.batch(step), qkv, attention, cache)
    qkv[20, {"key": slice(64, 128), "value": 130}[part]] = fault
    got = tuned.attend(tuned.batch(step), qkv, attention, cache)
    assert got[:20].equal(clean[:20])
    assert got[20:].isnan().all()


@pytest.mark.parametrize(("first", "window"), [(110, 0), (1010, 0), (1010, 200)])
def test_fixed_attention_is_bit_equal_however_a_sequence_is_cut(first, window):
    """The rows cross into the second lane, or into the lanes' second round."""
    attention, tuned = layer(heads=2, kv_heads=1, window=window), Tuned(make_card(), torch.float32, True)
    step, qkv, cache = scene(attention, torch.float32, [(first, first + 35, 0)])
    whole = tuned.attend(tuned.batch(step), qkv, attention, cache.clone())
    parts = []
    for start, stop in ((0, 1), (1, 16), (16, 18), (18, 35)):
        part = Step([Chunk(0, [0] * 2000, first + start, first + stop, step.chunks[0].blocks)])
        parts.append(tuned.attend(tuned.batch(part), qkv[start:stop], attention, cache))
    assert torch.cat(parts).equal(whole)
