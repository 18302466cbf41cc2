"""Attention against the torch reference, and against itself under other tiles."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.cards import DEVICE, DTYPES, assert_close, make_card, noise
from tokenloom.kernels import reference, reference_math
from tokenloom.kernels.cuda import attention as kernels
from tokenloom.kernels.cuda.batch import SPLIT, Capacity, upload
from tokenloom.kernels.ops import Attention, Norm
from tokenloom.kernels.reference import RaggedBatch, ReferenceKernels
from tokenloom.kernels.step import AXES, BLOCK, Chunk, Span, Step

NOWHERE = 2**24  # a block far outside any cache
FITS_HOPPER = make_card().is_hopper()  # the stand-in takes either kind of tile


def rms(size):
    return Norm(noise(size) / 4 + 1, None, 0.1, False)


def layer(size=64, heads=4, kv_heads=2, window=0, rotated=None, positions=800, **options):
    rotated = size if rotated is None else rotated
    angles = noise(positions, rotated // 2)
    rotary = torch.stack([angles.cos(), angles.sin()], 1) if rotated else None
    return Attention(heads, kv_heads, size, size**-0.5, window, rotary, **options)


def scene(attention, dtype, spans, **fields):
    """A step of (start, stop, prefix) chunks over scattered blocks, and a cache that is NaN wherever it is unused.

    A layer with a window has a table of its own, whose blocks behind the window are gone.
    """
    free = list(range(sum(-(-stop // BLOCK) for _, stop, _ in spans) + 2))
    cache = noise(2, len(free) * BLOCK, attention.kv_heads, attention.head_size, dtype=dtype)
    random.Random(0).shuffle(free)
    chunks, unused = [], torch.ones(cache.shape[1], dtype=torch.bool, device=DEVICE)
    for start, stop, prefix in spans:
        table = [free.pop() for _ in range(-(-stop // BLOCK))]
        oldest = max(0, start + 1 - attention.window) if attention.window else 0
        written = range(oldest, stop if attention.shares_cache else start)
        unused[[table[position // BLOCK] * BLOCK + position % BLOCK for position in written]] = False
        chunk = Chunk(0, [0] * stop, start, stop, table, [Span(0, prefix, two_way=True)] if prefix else (), **fields)
        if attention.window:
            chunk.blocks = [NOWHERE] * len(table)
            chunk.window_blocks = chunk.blocks[: oldest // BLOCK] + table[oldest // BLOCK :]
        chunks.append(chunk)
    cache[:, unused] = math.nan
    width = (attention.heads + (0 if attention.shares_cache else 2 * attention.kv_heads)) * attention.head_size
    return Step(chunks), noise(sum(stop - start for start, stop, _ in spans), width, dtype=dtype), cache


def attend(attention, step, qkv, cache, capacity=None, one_tile=False):
    capacity = capacity or Capacity.of(step)
    padding = qkv.new_full((capacity.rows - len(qkv), qkv.shape[1]), math.nan)
    batch = upload(step, make_card(), capacity)
    return kernels.attend(
        batch, torch.cat([qkv, padding]), attention, cache, qkv.dtype, make_card().is_hopper(), one_tile
    )[: len(qkv)]


def compare(attention, step, qkv, cache, capacity=None):
    theirs, batch = cache.clone(), RaggedBatch(step, DEVICE)
    rows = reference.Rows(qkv.float(), batch.adapters)
    expected = ReferenceKernels(DEVICE, qkv.dtype).attend(batch, rows, attention, theirs).values
    assert_close(attend(attention, step, qkv, cache, capacity), expected, qkv.dtype)
    assert cache.isnan().equal(theirs.isnan())
    assert_close(cache.nan_to_num(), theirs.nan_to_num(), qkv.dtype)


class LargestTensor(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.count = max(self.count, result.numel())
        return result


MIXED = [(140, 141, 0), (0, 40, 0), (0, 1, 0), (120, 126, 0)]


@pytest.mark.parametrize(
    ("size", "dtype"),
    [*((80, dtype) for dtype in DTYPES), *((size, torch.bfloat16) for size in (128, 256, 512)), (512, torch.float32)],
)
def test_attention_matches_for_each_head_size(size, dtype):
    attention = layer(size, heads=2, kv_heads=1)
    compare(attention, *scene(attention, dtype, MIXED[:2]))


KINDS = {
    "no rotation": lambda: layer(heads=2, kv_heads=2, rotated=0),
    "a group of 7": lambda: layer(heads=7, kv_heads=1),
    "a group of 18": lambda: layer(12, heads=18, kv_heads=1),
    "partial rotation": lambda: layer(80, rotated=20),
    "norms of heads": lambda: layer(query_norm=rms(64), key_norm=rms(64), value_norm=rms(64)),
    "norms of rows": lambda: layer(query_norm=rms(256), key_norm=rms(128)),
    "a window of 1": lambda: layer(heads=2, kv_heads=1, window=1),
    "a window": lambda: layer(heads=2, kv_heads=1, window=37),
    "chunks": lambda: layer(heads=2, kv_heads=1, window=44, chunked=True, positions=44),
    "a soft cap": lambda: layer(heads=2, kv_heads=1, soft_cap=1.5),
    "sinks": lambda: layer(window=5, sinks=noise(4) * 3),
    "query scales": lambda: layer(heads=2, kv_heads=1, query_scales=noise(800)),
    "a shared cache": lambda: layer(heads=2, kv_heads=1, query_norm=rms(64), shares_cache=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_attention_matches_for_each_kind_of_layer(kind):
    attention = KINDS[kind]()
    compare(attention, *scene(attention, torch.float16, [(130, 136, 0), (60, 95, 0)], rotary_offset=300))


@pytest.mark.parametrize("capacity", [None, Capacity(48, 48, 8, 300), Capacity(48, 4, 4, 300)])
def test_a_bidirectional_prompt_is_seen_whole_and_what_follows_it_is_causal(capacity):
    attention = layer(heads=1, kv_heads=1)
    compare(attention, *scene(attention, torch.float16, [(0, 37, 30), (0, 3, 3), (20, 22, 20), (0, 5, 9)]), capacity)


@pytest.mark.parametrize("capacity", [None, Capacity(48, 48, 8, 300)])
def test_each_frequency_turns_with_its_own_axis_of_a_position(capacity):
    attention = layer(80, heads=2, kv_heads=1, rotated=20, rotary_axes=torch.arange(10, device=DEVICE).int() % AXES)
    step, qkv, cache = scene(attention, torch.float16, [(0, 37, 0), (20, 21, 0)])
    picture = Span(4, 16, True, coordinates=np.indices((1, 3, 4), np.int32).reshape(AXES, -1), digest=b"1")
    compare(attention, Step([replace(chunk, spans=[picture]) for chunk in step.chunks]), qkv, cache, capacity)


@pytest.mark.parametrize("window", [0, 1100])
def test_a_cache_with_more_splits_than_lanes_is_read_once_over_with_the_same_bits_by_both_tiles(window, monkeypatch):
    monkeypatch.setattr(kernels, "DECODE_PROGRAMS", 1)  # so the step lists lanes that this layer does not have
    length = SPLIT * (kernels.FEWEST_LANES + 1) + 9
    attention = layer(16, heads=2, kv_heads=1, window=window, positions=length, sinks=noise(2))
    step, qkv, cache = scene(attention, torch.float16, [(length - 2, length, 0)])
    compare(attention, step, qkv, cache)
    as_prefill = Capacity(2, 1, 1, length)
    assert attend(attention, step, qkv, cache, as_prefill).equal(attend(attention, step, qkv, cache))


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(32, 8, 128), (16, 2, 256), (16, 4, 256)])
def test_one_long_sequence_gives_work_to_most_of_a_large_card(heads, kv_heads, size):
    batch = upload(Step([Chunk(0, [0] * 2**15, 2**15 - 1, 2**15, range(2**11))]), make_card(), Capacity(1, 1, 1, 2**18))
    lanes = batch.decode_spans[1:].view(-1, 4)[: batch.decode_spans[0], 3]
    assert kv_heads * (lanes < kernels.lanes_of(layer(size, heads, kv_heads))).sum() == 128


@pytest.mark.parametrize("hopper", [False, True])
def test_heads_of_256_have_the_same_bits_whether_or_not_their_columns_are_taken_apart(hopper):
    attention = layer(200, heads=2, kv_heads=1, sinks=noise(2))
    step, qkv, cache = scene(attention, torch.bfloat16, [(40, 43, 0)])
    batches = [upload(step, make_card(), Capacity(3, sequences, 1, 64)) for sequences in (1, 3)]
    as_prefill, as_decodes = (
        kernels.attend(batch, qkv, attention, cache, qkv.dtype, hopper and FITS_HOPPER) for batch in batches
    )
    assert as_prefill.equal(as_decodes)


def test_programs_take_spans_in_turn_when_there_are_more_than_programs(monkeypatch):
    monkeypatch.setattr(kernels, "PROGRAMS", 1)
    attention = layer(heads=1, kv_heads=1)
    compare(attention, *scene(attention, torch.float16, [*MIXED, (0, 131, 0)]))


@pytest.mark.parametrize("kind", ["a group of 7", "sinks"])
def test_the_reference_never_holds_a_long_chunk_s_scores_at_once(kind, monkeypatch):
    attention = KINDS[kind]()
    step, qkv, cache = scene(attention, torch.float32, [(0, 400, 0)])
    batch, ops = RaggedBatch(step, DEVICE), ReferenceKernels(DEVICE, torch.float32)
    whole = ops.attend(batch, reference.Rows(qkv, batch.adapters), attention, cache).values
    monkeypatch.setattr(reference_math, "MOST_SCORES", 50_000)
    with sdpa_kernel(SDPBackend.MATH), LargestTensor() as largest:  # which torch takes where nothing else fits
        assert_close(ops.attend(batch, reference.Rows(qkv, batch.adapters), attention, cache).values, whole, qkv.dtype)
    assert largest.count <= qkv.numel() < attention.heads * 400**2


def test_padding_rows_write_nothing_and_change_nothing():
    attention = layer(heads=2, kv_heads=1)
    compare(attention, *scene(attention, torch.float16, MIXED), Capacity(64, 16, 16, 4096))


def test_a_chunk_reads_blocks_that_another_writes_in_the_same_step():
    attention = layer()
    _, qkv, cache = scene(attention, torch.float16, [(0, 41, 0)])
    compare(attention, Step([Chunk(0, [0] * 33, 32, 33, [3, 1, 0]), Chunk(1, [0] * 40, 0, 40, [3, 1, 2])]), qkv, cache)


@pytest.mark.parametrize("part", ["key", "value"])
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_fault_reaches_the_rows_that_see_it_and_no_earlier_one(part, fault):
    attention = layer(heads=1, kv_heads=1)
    step, qkv, cache = scene(attention, torch.float32, [(0, 36, 0)])
    clean = attend(attention, step, qkv, cache)
    qkv[20, {"key": slice(64, 128), "value": 130}[part]] = fault
    got = attend(attention, step, qkv, cache)
    assert got[:20].equal(clean[:20])
    assert got[20:].isnan().all()


@pytest.mark.parametrize(("window", "dtype"), [(0, torch.bfloat16), (20, torch.float32)])
def test_attention_is_bit_equal_however_a_sequence_is_cut(window, dtype):
    """The rows cross into the second split. Whole, they take tall tiles, and in pieces short ones."""
    attention, first = layer(16, heads=3, kv_heads=1, window=window, soft_cap=30.0 * bool(window)), SPLIT - 28
    step, qkv, cache = scene(attention, dtype, [(first, first + 50, 0)])
    whole = attend(attention, step, qkv, cache)
    assert attend(attention, step, qkv, cache, one_tile=True).equal(whole)
    for start, stop in ((0, 1), (26, 31), (49, 50)):
        part = Step([replace(step.chunks[0], start=first + start, stop=first + stop)])
        assert attend(attention, part, qkv[start:stop], cache).equal(whole[start:stop])
