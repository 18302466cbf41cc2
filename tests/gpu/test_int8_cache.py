"""The KV cache in eight bits, against the reference, and against itself however a sequence is cut."""

import math
from dataclasses import replace

import pytest
import torch

from tests.gpu import test_latent
from tests.gpu.cards import DEVICE, assert_close, noise
from tests.gpu.serving import PROMPT, ask, assert_right, small
from tests.gpu.test_attention import attend, layer
from tests.gpu.test_operations import BF16, F16, F32, ours, theirs
from tests.tiny import generate
from tokenloom.kernels import reference
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.cache_codes import encode
from tokenloom.kernels.reference import RaggedBatch, ReferenceKernels
from tokenloom.kernels.step import Chunk, Step

ROWS = 40


def unwritten(spec, blocks):
    """Every scale is NaN."""
    return ReferenceKernels(DEVICE, F32).allocate([replace(spec, int8=True)], CacheSize(blocks, blocks))[0].fill_(-1)


def step(start=0, stop=ROWS):
    return Step([Chunk(0, [0] * ROWS, start, stop, [3, 0, 2])])


@pytest.mark.parametrize(("size", "dtype", "window"), [(256, BF16, 0), (80, F16, 19), (10, F32, 0), (7, F32, 0)])
def test_attention_matches_with_the_same_bits_however_a_sequence_is_cut(size, dtype, window):
    attention = layer(size, heads=2, kv_heads=2, window=window, rotated=size // 2 * 2)
    qkv, cache, batch = noise(ROWS, 6 * size, dtype=dtype), unwritten(attention.keeps, 4), RaggedBatch(step(), DEVICE)
    rows, their_cache = reference.Rows(qkv.float(), batch.adapters), cache.clone()
    expected = ReferenceKernels(DEVICE, dtype).attend(batch, rows, attention, their_cache).values
    whole = attend(attention, step(), qkv, cache)
    assert_close(whole, expected, max(dtype, F16, key=lambda each: torch.finfo(each).eps))  # a code may round otherwise
    written, wanted = (reference.stored(each, batch.slots(0), attention) for each in (cache, their_cache))
    assert (written - wanted).norm() < 1e-3 * wanted.norm()
    assert attend(attention, step(33, 36), qkv[33:36], cache).equal(whole[33:36])


@pytest.mark.parametrize("column", [20, 40], ids=["key", "value"])
def test_a_fault_reaches_the_rows_that_see_it_and_no_earlier_one(column):
    attention, qkv = layer(16, heads=1, kv_heads=1), noise(6, 48)
    qkv[1] = 0
    clean = attend(attention, step(0, 6), qkv, cache := unwritten(attention.keeps, 4))
    qkv[3, column] = math.inf
    got = attend(attention, step(0, 6), qkv, cache)
    assert got[:3].equal(clean[:3]) and got[3:].isnan().all()


@pytest.mark.parametrize(("size", "rotated", "dtype"), [(128, 64, BF16), (20, 6, F16)])
def test_latent_attention_matches_with_the_same_bits_however_a_sequence_is_cut(size, rotated, dtype):
    rows, parts, floats = test_latent.scene(size, rotated, dtype)
    cache = encode(floats[:, :, 0].float().split([size, rotated], -1), unwritten(parts[-1].keeps, 1).shape[-1])
    batch = RaggedBatch(test_latent.step(0, test_latent.ROWS), DEVICE)
    expected = ReferenceKernels(DEVICE, dtype).attend_latent(
        batch, *(theirs(ours(x)) for x in rows), *parts, cache.clone()
    )
    whole = test_latent.attend(rows, parts, cache)
    assert (whole - expected.values).norm() < 4 * torch.finfo(dtype).eps * expected.values.norm()
    assert test_latent.attend(rows, parts, cache, 18, 22).equal(whole[18:22])


def test_a_model_passes_its_start_up_check_and_answers_as_transformers_does(load):
    network = small()
    runtime = load(network, kv_dtype="int8", deterministic=True)
    assert_right(network, PROMPT, *generate(runtime, [ask()]), tolerance=0.1)
    assert (runtime.info()["kernels"], runtime.info()["kv_dtype"]) == ("triton", "int8")
