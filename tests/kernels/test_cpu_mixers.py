"""Attention's options, the recurrent mixers and the row operations in C, against the torch reference."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.kernels.on_tensors import OnTensors
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.kernels.ops import Attention, Convolution, DeltaRule, LatentAttention, Norm, StateSpace
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.kernels.step import Chunk, Step
from tokenloom.kernels.weights import Linear

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
TOKENS = random.Random(0).choices(range(50), k=600)

pytestmark = pytest.mark.parametrize("isa", instruction_sets() or ["the extension is missing"])


def norm(size):
    return Norm(torch.rand(size) + 0.5, None, 1e-5, False)


def compiled(ops, table, specs, operation):
    """Token i's input is row i of the table."""
    packed, caches = ops.pack([Linear(table)], table=True), ops.allocate(specs, CacheSize(40, 40, 8))
    run = ops.compile(lambda batch: operation(ops, batch, ops.embed(batch, packed), *caches))
    return lambda *chunks: run(Step(chunks)).clone()


def assert_like_the_reference(isa, table, specs, operation, chunk):
    ours, theirs = (
        compiled(ops, table, specs, operation)(chunk) for ops in (OnTensors(isa, torch.float32, 2), REFERENCE)
    )
    torch.testing.assert_close(ours, theirs, atol=3e-5 * theirs.abs().max(), rtol=0)


def attention_options():
    angles = torch.arange(700)[:, None] * torch.rand(8)
    return {
        "soft cap": {"soft_cap": 1.5},
        "sinks": {"sinks": 4 * torch.randn(4), "window": 530},
        "norms over all heads": {"query_norm": norm(80), "key_norm": norm(40), "value_norm": norm(20)},
        "query scales": {"query_scales": torch.rand(600) + 0.5},
        "a rotary offset": {"rotary": torch.stack([angles.cos(), (angles * angles).sin()], 1)},
        "chunks": {"window": 210, "chunked": True, "rotary": torch.stack([angles.cos(), angles.sin()], 1)[:210]},
    }


@pytest.mark.parametrize("option", attention_options())
def test_an_option_of_attention_matches_the_reference(isa, option):
    torch.manual_seed(0)
    attention = replace(Attention(4, 2, 20, 0.3, 0, None), **attention_options()[option])

    def twice(ops, batch, qkv, cache):
        """The second layer has only queries, and reads the first one's cache."""
        return ops.attend(batch, ops.attend(batch, qkv, attention, cache), replace(attention, shares_cache=True), cache)

    chunk = Chunk(0, TOKENS, 0, 600, range(38), window_blocks=range(39, 1, -1), rotary_offset=70)
    assert_like_the_reference(isa, torch.randn(50, 160), [attention.keeps], twice, chunk)


def latent_attention(size, rotated):
    """Three heads, whose plain parts have 10 dimensions and whose values 70."""
    angles, width = torch.arange(600)[:, None] * torch.rand(rotated // 2), 3 * (10 + rotated)
    attention = LatentAttention(3, 0.2, torch.stack([angles.cos(), angles.sin()], 1), norm(size))
    weights = torch.randn(3, size, 10) / size**0.5, torch.randn(3, 70, size)

    def operation(ops, batch, x, cache):
        matrices = [ops.pack_experts([[Linear(each)] for each in weight], 3) for weight in weights]
        queries, latents = ops.columns(x, 0, width), ops.columns(x, width, size + rotated)
        return ops.attend_latent(batch, queries, latents, *matrices, attention, cache)

    return torch.randn(50, width + size + rotated), [attention.keeps], operation


def scattered(start, stop, tokens=TOKENS):
    return Chunk(0, tokens, start, stop, [7 * block % 38 for block in range(38)])


@pytest.mark.parametrize(("size", "rotated"), [(128, 64), (70, 6)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_latent_attention_matches_the_reference_with_the_same_bits_in_any_chunks(isa, size, rotated, dtype, error):
    torch.manual_seed(0)
    layer = latent_attention(size, rotated)
    whole = compiled(OnTensors(isa, dtype, 1), *layer)(scattered(0, 600))
    expected = compiled(REFERENCE, *layer)(scattered(0, 600))
    assert ((whole - expected).norm(dim=1) < error * expected.norm(dim=1)).all()
    run = compiled(OnTensors(isa, dtype, 3), *layer)  # whose threads share out the spans of a short chunk
    assert torch.cat([run(scattered(*ends)) for ends in pairwise([0, 1, 505, 519, 520, 600])]).equal(whole)


def test_a_faulty_latent_reaches_the_rows_that_see_it_and_no_other(isa):
    torch.manual_seed(0)
    table, specs, operation = latent_attention(70, 6)
    table[49, 60] = math.inf
    run, sound = compiled(OnTensors(isa, torch.float32, 1), table, specs, operation), list(range(8))
    clean = run(scattered(0, 8, sound))
    got = run(scattered(0, 8, [*range(5), 49, 6, 7]), Chunk(1, sound, 0, 8, [39]))
    assert got[:5].equal(clean[:5]) and got[8:].equal(clean)
    assert got[5:8].isnan().all()


def convolution(taps, channels):
    layer = Convolution(torch.randn(taps, channels), torch.randn(channels), "silu")
    return torch.randn(50, channels), [layer.keeps], lambda ops, batch, x, cache: ops.convolve(batch, x, layer, cache)


def delta_rule(key_size, value_size):
    rule = DeltaRule(2, 4, key_size, value_size, torch.rand(4) / 4, torch.randn(4), norm(value_size))
    width = 4 * key_size + 4 * value_size

    def operation(ops, batch, x, cache):
        return ops.delta_rule(batch, ops.columns(x, 0, width), ops.columns(x, width, 8), rule, cache)

    return torch.randn(50, width + 8), [rule.keeps], operation


def scan(state_size, head_size):
    space = StateSpace(4, head_size, 2, state_size, torch.rand(4), *torch.randn(2, 4), (0.1, 2.0), norm(4 * head_size))
    width, gates = 4 * head_size + 4 * state_size, 4 * head_size + 4

    def operation(ops, batch, x, cache):
        return ops.scan(batch, ops.columns(x, 0, width), ops.columns(x, width, gates), space, cache)

    return torch.randn(50, width + gates), [space.keeps], operation


RECURRENT = [(convolution, 4, 600), (convolution, 2, 7), (delta_rule, 128, 128), (delta_rule, 7, 70)]
RECURRENT += [(scan, 128, 64), (scan, 7, 70)]


@pytest.mark.parametrize(("mixer", "first", "second"), RECURRENT)
def test_a_recurrent_mixer_matches_the_reference(isa, mixer, first, second):
    torch.manual_seed(0)
    assert_like_the_reference(isa, *mixer(first, second), Chunk(0, TOKENS, 0, 40, range(3)))


@pytest.mark.parametrize(("mixer", "first", "second"), RECURRENT)
def test_a_state_saved_at_any_position_goes_on_with_the_same_bits(isa, mixer, first, second):
    torch.manual_seed(0)
    run = compiled(OnTensors(isa, torch.float32, 3), *mixer(first, second))
    stops = [1, 2, 17, 38]
    whole = run(Chunk(0, TOKENS, 0, 40, [], saves=[(stop, slot) for slot, stop in enumerate(stops)]))
    # Each goes on by one position into its own slot, and then to the end.
    onwards = run(*(Chunk(0, TOKENS, at, at + 1, [], state=i, saves=[(at + 1, i)]) for i, at in enumerate(stops)))
    assert onwards.equal(whole[stops])
    rest = run(*(Chunk(0, TOKENS, at + 1, 40, [], state=i) for i, at in enumerate(stops)))
    assert rest.equal(torch.cat([whole[at + 1 :] for at in stops]))


@pytest.mark.parametrize("sizes", [(128, 128), (7, 70), (24, 40)])  # the small heads have room for only a few updates
def test_a_state_replayed_from_abridged_slots_goes_on_with_the_same_bits(isa, sizes):
    torch.manual_seed(0)
    run, rng = compiled(OnTensors(isa, torch.float32, 3), *delta_rule(*sizes)), random.Random(0)
    whole = run(Chunk(0, TOKENS, 0, 200, []))
    start, state, base, updates, most = 0, -1, -1, 0, 0
    while start < 170:
        known, drafted = start + rng.choice([1] * 9 + [19]), rng.randint(0, 5)
        free = [slot for slot in range(8) if slot not in (state, base)]
        saves = list(zip(range(known, known + drafted + 1), free, strict=False))
        abridged_from = known + (known > start + 1 or not start)
        slots = {"state": state, "saves": saves, "abridged_from": abridged_from, "base": base, "updates": updates}
        chunk = Chunk(0, TOKENS, start, known + drafted, [], **slots)
        assert run(chunk).equal(whole[start : chunk.stop])
        start, state = rng.choice(saves)
        base, updates = chunk.base_after(start)
        most = max(most, updates)
    assert most > 12


def test_the_row_operations_match_the_reference(isa):
    torch.manual_seed(0)
    rms, layer = norm(70), Norm(torch.rand(70), torch.randn(70), 1e-5, True)

    def operation(ops, batch, x):
        left, right = ops.columns(x, 3, 70), ops.normalize(ops.columns(x, 73, 70), layer)
        gated = ops.multiply(ops.multiply(left, right), ops.columns(x, 1, 1))
        return ops.add(ops.add(left, gated, norm=rms, scale=0.7), right)

    assert_like_the_reference(isa, torch.randn(50, 143), [], operation, Chunk(0, TOKENS, 0, 40, []))
