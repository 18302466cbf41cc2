"""The KV cache in eight bits, on the C kernels and the reference, against unquantized attention in float32."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.kernels.on_tensors import OnTensors
from tests.kernels.test_cpu import ATTENTIONS, REFERENCE, attention_case
from tests.kernels.test_cpu_mixers import compiled, latent_attention, scattered
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.kernels.step import Chunk

pytestmark = pytest.mark.parametrize("isa", instruction_sets() or ["the extension is missing"])


def attention(**case):
    table, layer = attention_case(**case)
    return table, [layer.keeps], lambda ops, batch, qkv, cache: ops.attend(batch, qkv, layer, cache)


LAYERS = {
    **{f"heads of {case['size']}": lambda case=case: attention(**case) for case in ATTENTIONS},
    "latents of 128": lambda: latent_attention(128, 64),
    "latents of 70": lambda: latent_attention(70, 6),
}


def in_int8(ops, table, specs, operation):
    return compiled(ops, table, [replace(spec, int8=True) for spec in specs], operation)


def error(got, expected):
    return (got - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", LAYERS)
def test_it_is_near_float32_nearer_the_reference_and_bit_equal_in_any_chunks(isa, name):
    torch.manual_seed(0)
    layer = LAYERS[name]()
    whole = in_int8(OnTensors(isa, torch.float32, 1), *layer)(scattered(0, 600))
    assert 1e-3 < error(whole, compiled(REFERENCE, *layer)(scattered(0, 600))) < 2e-2
    assert error(whole, in_int8(REFERENCE, *layer)(scattered(0, 600))) < 3e-4  # a few codes round the other way
    run = in_int8(OnTensors(isa, torch.float32, 3), *layer)
    run(scattered(0, 600, random.Random(0).choices(range(50), k=600)))  # what the blocks' last holder left
    assert torch.cat([run(scattered(*ends)) for ends in pairwise([0, 1, 7, 505, 519, 520, 600])]).equal(whole)


def test_one_large_dimension_of_the_keys_does_not_coarsen_the_others(isa):
    table, specs, operation = attention(heads=1, kv_heads=1, size=128)
    table[:, 5], table[:, 128 + 5] = 0, 60  # as trained models have. By itself it would set a step of 0.5.
    got = in_int8(OnTensors(isa, torch.float32, 1), table, specs, operation)(scattered(0, 100))
    assert error(got, compiled(REFERENCE, table, specs, operation)(scattered(0, 100))) < 0.03


@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize(("name", "column"), [("heads of 64", -1), ("heads of 64", 400), ("latents of 70", 60)])
def test_a_fault_reaches_the_rows_that_see_it_and_no_other(isa, name, column, fault):
    torch.manual_seed(0)
    table, specs, operation = LAYERS[name]()
    table[49, column], table[3] = fault, 0  # and a row of zeros has no scale to divide by
    run, sound = in_int8(OnTensors(isa, torch.float32, 1), table, specs, operation), list(range(8))
    clean = run(Chunk(0, sound, 0, 8, [0]))
    got = run(Chunk(0, [*range(5), 49, 6, 7], 0, 8, [0]))
    assert clean.isfinite().all() and got[:5].equal(clean[:5]) and got[5:].isnan().any(1).all()
    assert run(Chunk(1, sound, 0, 5, [0])).equal(clean[:5])  # the block's next holder
