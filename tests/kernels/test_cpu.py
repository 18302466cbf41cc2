"""The C kernels against the torch reference. This file needs only torch, so `make test-arm` runs it too."""

import math
import random

import pytest
import torch

from tests.kernels.on_tensors import OnTensors
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.kernels.ops import Attention, Norm
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.kernels.step import BLOCK, Chunk, Span, Step
from tokenloom.kernels.weights import Linear

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2, "int8": 3e-2}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)

pytestmark = pytest.mark.parametrize("isa", instruction_sets() or ["the extension is missing"])


def kernels(isa, dtype, threads=2):
    return OnTensors(isa, torch.float32 if dtype == "int8" else dtype, threads, "int8" if dtype == "int8" else None)


def random_norm(size, centered):
    return Norm(torch.rand(size) + 0.5, torch.randn(size) if centered else None, 1e-5, centered)


def assert_near(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= TOLERANCE[dtype] * expected.abs().max()


def projection(ops, table, weight, bias=None, *, gated=False, residual=False, **options):
    """A function from token ids to the projections of their rows in `table`."""
    whole, half = Linear(weight, bias), len(weight) // 2
    halves = [whole[:half], whole[half:]]
    packed_table, matrix = ops.pack([Linear(table)], table=True), ops.pack(halves if gated else [whole], gated=gated)

    def forward(batch):
        x = ops.embed(batch, packed_table, None)
        return ops.project(x, matrix, residual=x if residual else None, **options)

    run = ops.compile(forward)
    return lambda tokens: run(Step([Chunk(0, list(tokens), 0, len(tokens), range(16))])).clone()


@pytest.mark.parametrize("dtype", [*DTYPES, "int8"])
@pytest.mark.parametrize(
    ("inputs", "outputs", "norm", "activation", "gated", "residual"),
    [
        (1, 1, None, None, False, False),
        (70, 70, "layer", None, False, True),
        (64, 129, "rms", "silu", True, False),
        (33, 200, "layer", "gelu", False, False),
        (1100, 17, "rms", "gelu_tanh", False, False),
        (130, 20, None, "relu", True, False),
    ],
)
def test_a_projection_matches_the_reference(isa, dtype, inputs, outputs, norm, activation, gated, residual):
    torch.manual_seed(0)
    rows = outputs * (1 + gated)
    tensors = (torch.randn(101, inputs), 2 * torch.randn(rows, inputs) / inputs**0.5, torch.randn(rows))
    options = {"norm": norm and random_norm(inputs, norm == "layer"), "activation": activation}
    options |= {"gated": gated, "residual": residual}
    ours = projection(kernels(isa, dtype), *tensors, **options)
    assert_near(ours(range(101)), projection(REFERENCE, *tensors, **options)(range(101)), dtype)


@pytest.mark.parametrize("dtype", [*DTYPES, "int8"])
def test_a_projected_row_is_bit_equal_among_any_rows_and_threads(isa, dtype):
    torch.manual_seed(0)
    tensors, norm = (torch.randn(60, 1100), torch.randn(150, 1100)), random_norm(1100, True)
    whole = projection(kernels(isa, dtype, 1), *tensors, norm=norm)(range(60))
    run = projection(kernels(isa, dtype, 3), *tensors, norm=norm)
    for count in (1, 2, 3, 4, 5, 6, 7, 13, 49):
        assert run(range(5, 5 + count)).equal(whole[5 : 5 + count])


@pytest.mark.parametrize("dtype", [*DTYPES, "int8"])
def test_nan_in_a_row_reaches_that_rows_result_and_no_other(isa, dtype):
    table = torch.randn(3, 100)
    table[1, 7] = math.nan
    result = projection(kernels(isa, dtype), table, torch.randn(40, 100), activation="relu")(range(3))
    assert result[1].isnan().all()
    assert result[[0, 2]].isfinite().all()


class Attender:
    """Token i's queries, keys and values are row i of a table."""

    def __init__(self, ops, table, attention):
        packed, (cache,) = ops.pack([Linear(table)], table=True), ops.allocate([attention.keeps], CacheSize(200, 200))
        self.run = ops.compile(lambda batch: ops.attend(batch, ops.embed(batch, packed, None), attention, cache))

    def __call__(self, *chunks):
        return self.run(Step(chunks)).clone()


def attention_case(heads, kv_heads, size, rotated=0, window=0, norms=False):
    torch.manual_seed(0)
    angles = torch.arange(1200)[:, None] * torch.rand(rotated // 2)
    rotary = torch.stack([angles.cos(), angles.sin()], 1) if rotated else None
    head_norms = [random_norm(size, False) if norms else None for _ in "qk"]
    attention = Attention(heads, kv_heads, size, size**-0.5, window, rotary, *head_norms)
    return torch.randn(97, (heads + 2 * kv_heads) * size).bfloat16().float(), attention


ATTENTIONS = [
    {"heads": 6, "kv_heads": 2, "size": 64, "rotated": 64},
    {"heads": 2, "kv_heads": 2, "size": 80, "rotated": 20, "window": 37},
    {"heads": 7, "kv_heads": 1, "size": 10, "rotated": 10, "window": 520, "norms": True},
    {"heads": 1, "kv_heads": 1, "size": 131},
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_matches_the_reference(isa, dtype, case):
    table, attention = attention_case(**case)
    rng = random.Random(0)
    tokens, blocks = rng.choices(range(97), k=600), rng.sample(range(200), 60)
    chunks = [
        Chunk(0, tokens, 0, 600, blocks[:40]),
        Chunk(1, tokens[9:], 0, 70, blocks[40:], [Span(0, 50, two_way=True)]),
    ]
    ours = Attender(kernels(isa, dtype), table, attention)
    assert_near(ours(*chunks), Attender(REFERENCE, table, attention)(*chunks), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_is_bit_equal_for_any_chunks_blocks_and_threads(isa, dtype, case):
    table, attention = attention_case(**case)
    rng = random.Random(1)
    tokens = rng.choices(range(97), k=1100)
    whole = Attender(kernels(isa, dtype, 1), table, attention)(Chunk(0, tokens, 0, 1100, range(69)))
    attend, blocks, start = Attender(kernels(isa, dtype, 3), table, attention), rng.sample(range(1, 200), 69), 0
    while start < 1100:
        stop = min(1100, start + rng.choice([1, 1, 1, 2, 5, 17, 130]))
        neighbour = Chunk(1, tokens, 0, rng.randint(1, BLOCK), [0])
        assert attend(neighbour, Chunk(0, tokens, start, stop, blocks))[neighbour.stop :].equal(whole[start:stop])
        start = stop


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_bad_value_spoils_only_the_queries_that_see_it(isa, dtype, fault):
    table, attention = attention_case(2, 1, 16)
    table[0, -1] = fault
    attend = Attender(kernels(isa, dtype), table, attention)
    clean = attend(Chunk(0, [1, 2, 3], 0, 3, [0]))
    spoiled = attend(Chunk(0, [1, 2, 3, 0, 4], 0, 5, [0]))
    assert spoiled[:3].equal(clean)
    assert spoiled[3:].isnan().all()
    assert attend(Chunk(1, [1, 2, 3], 0, 3, [0])).equal(clean)  # the block's next holder
