"""Each operation but attention against the torch reference, and against itself in other company."""

import math
from dataclasses import replace
from typing import get_args

import pytest
import torch

from tests.gpu.cards import DEVICE, DTYPES, assert_close, make_card, noise
from tests.gpu.weights import FORMATS, random_weight
from tokenloom.errors import StartupError
from tokenloom.kernels import codes, packed, reference, reference_math
from tokenloom.kernels.cuda import experts, products, widening
from tokenloom.kernels.cuda.batch import Capacity
from tokenloom.kernels.cuda.tuned import Adapters, Rows, Tuned
from tokenloom.kernels.ops import Activation, Convolution, DeltaRule, Norm, Routing, StateSpace
from tokenloom.kernels.reference import RaggedBatch, ReferenceKernels
from tokenloom.kernels.step import Chunk, Step
from tokenloom.kernels.weights import Linear, LowRank

F32, F16, BF16 = DTYPES


def tuned(dtype, repeatable=True):
    return Tuned(make_card(), dtype, repeatable)


def ours(values, adapters=None):
    return Rows(values, Adapters(torch.tensor(adapters or [0] * len(values), dtype=torch.int32, device=DEVICE)))


def theirs(x):
    values = x.values.float() + (0 if x.addend is None else x.addend_scale * x.addend.float())
    return reference.Rows(values, x.adapters.numbers)


def compare(operation, dtype, *arguments, step=None, repeatable=True, **options):
    """Run an operation on both paths. It may not change what its arguments stand for."""

    def plain(value):
        return theirs(value) if isinstance(value, Rows) else value

    ops, given = tuned(dtype, repeatable), [each for each in (*arguments, *options.values()) if isinstance(each, Rows)]
    before = [theirs(each).values.clone() for each in given]
    batches = ([ops.upload(step)], [RaggedBatch(step, DEVICE)]) if step else ([], [])
    expected = getattr(ReferenceKernels(DEVICE, dtype), operation)(
        *batches[1], *map(plain, arguments), **{name: plain(value) for name, value in options.items()}
    )
    got = getattr(ops, operation)(*batches[0], *arguments, **options).settled()
    assert_close(got, expected.values, dtype)
    for each, values in zip(given, before, strict=True):
        assert_close(theirs(each).values, values, F32)
    return got


def linear(kind, outputs, inputs, biased=False, ranks=None):
    adapters = {
        number: LowRank(torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / rank**0.5)
        for number, rank in (ranks or {}).items()
    }
    return Linear(random_weight(kind, outputs, inputs), torch.randn(outputs) if biased else None, adapters)


def norm(size, centered=False):
    return Norm(noise(size) / 4 + 1, noise(size) / 4 if centered else None, 0.1, centered)


@pytest.mark.parametrize(("dtype", "repeatable"), [(F32, False), *((dtype, True) for dtype in DTYPES)])
@pytest.mark.parametrize("gated", [False, True])
def test_a_projection_of_the_residual_stream_matches(dtype, repeatable, gated):
    matrix = packed.pack([linear("plain", 37, 136, biased=not gated)] * (1 + gated), DEVICE, dtype, gated=gated)
    x = replace(ours(noise(19, 136) + 1), addend=noise(19, 136, dtype=dtype), addend_scale=0.3)
    options = {"norm": norm(136, centered=not gated), "activation": "silu", "scale": 0.7}
    compare("project", dtype, x, matrix, residual=ours(noise(19, 37)), repeatable=repeatable, **options)
    compare("project", dtype, x, matrix, repeatable=repeatable, **options)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_each_activation_matches(activation):
    matrix = packed.pack([linear("plain", 30, 16) for _ in range(2)], DEVICE, F32, gated=True)
    x = noise(6, 16) * torch.logspace(-3, 0.9, 6, device=DEVICE)[:, None]
    compare("project", F32, ours(x), matrix, activation=activation)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantized_matrix_keeps_its_values_in_few_bits_and_is_multiplied_by_them(kind, monkeypatch):
    monkeypatch.setattr(codes, "SLAB", 2000)
    part, x = linear(kind, 20, 224, biased=True), noise(3, 224)
    matrix, weight = packed.pack([part], DEVICE, F32), part.weight.dequantize().to(DEVICE)
    (stored,) = matrix.weights
    assert stored.to(F32).equal(weight)
    assert stored.planes.nbytes <= 20 * 256 * part.weight.bits // 8
    assert_close(tuned(F32).project(ours(x), matrix).values, x @ weight.T + matrix.bias, F32)


def test_only_levels_that_are_no_float_format_are_looked_up():
    formats = {kind: packed.pack([linear(kind, 1, 32)], DEVICE, F32).weights[0].format for kind in FORMATS}
    tables = [kind for kind, form in formats.items() if form.levels and not widening._float_form(form.levels)[0]]
    assert tables == ["IQ4_NL"]


def test_parts_of_one_format_are_joined_and_others_lie_side_by_side():
    kinds = ["Q4_K", "Q4_K", "Q6_K", "plain", "GPTQ, reordered", "GPTQ, reordered"]
    parts, x = [linear(kind, 9, 64, biased=kind == "Q6_K") for kind in kinds], noise(3, 64, dtype=F16)
    matrix = packed.pack(parts, DEVICE, F16)
    weight = torch.cat(
        [part.weight if kind == "plain" else part.weight.dequantize() for part, kind in zip(parts, kinds, strict=True)]
    )
    assert len(matrix.weights) == 5
    assert_close(tuned(F16).project(ours(x), matrix).values, x.float() @ weight.to(DEVICE).T + matrix.bias, F16)


@pytest.mark.parametrize("kind", ["plain", "Q4_K", "FP8 in blocks"])
def test_a_row_has_the_same_bits_in_every_tile(kind):
    matrix, x = packed.pack([linear(kind, 40, 320, biased=True)], DEVICE, F16), noise(130, 320, dtype=F16)
    assert len({products.choose_tile(matrix.weights[0], F16, rows) for rows in (1, 17, 130)}) == 3
    whole = compare("project", F16, ours(x), matrix)
    for rows in (1, 17):
        assert tuned(F16).project(ours(x[-rows:].clone()), matrix).values.equal(whole[-rows:])


@pytest.mark.parametrize("kind", ["plain", "int4"])
def test_a_sum_that_is_split_for_few_rows_matches_with_its_bias_and_adapters(kind, monkeypatch):
    monkeypatch.setattr(products, "LEAST_PIECE", 512)
    parts = [linear(kind, 9, 1600, biased=True, ranks={2: 4}), linear("Q8_0", 5, 1600)]
    compare("project", F16, ours(noise(3, 1600), [2, 0, 2]), packed.pack(parts, DEVICE, F16), repeatable=False)


@pytest.mark.parametrize("kind", ["plain", "Q4_0"])
def test_each_row_gets_its_own_adapter_with_the_same_bits_as_alone(kind):
    parts = [linear(kind, 20, 64, ranks={1: 3, 3: 12}), linear(kind, 20, 64, ranks={3: 9})]
    matrix, x, numbers = packed.pack(parts, DEVICE, F32, gated=True), noise(6, 64), [3, 0, 1, 2, 3, 4]
    got = tuned(F32).project(ours(x, numbers), matrix, activation="relu").values
    for row, number in enumerate(numbers):
        gate, up = (
            (part.weight if kind == "plain" else part.weight.dequantize()).to(DEVICE) @ x[row]
            + (term.b.to(DEVICE) @ term.a.to(DEVICE) @ x[row] if (term := part.adapters.get(number)) else 0)
            for part in parts
        )
        assert_close(got[row], gate.relu() * up, F32)
    assert tuned(F32).project(ours(x[4:5], [3]), matrix, activation="relu").values.equal(got[4:5])


@pytest.mark.parametrize("kind", ["plain", "Q6_K"])
def test_an_embedding_matches_with_its_positions_and_adapters(kind):
    tokens = packed.pack([linear(kind, 50, 48, ranks={2: 5})], DEVICE, F16)
    positions = packed.pack([linear("plain", 9, 48)], DEVICE, F16)
    step = Step([Chunk(0, [7, 3, 49, 0], 1, 4, [0], adapter=number) for number in (2, 0, 1, 3)])
    compare("embed", F16, tokens, positions, step=step, scale=3.0)


ROUTINGS = {
    "softmax": lambda: Routing(6, 2),
    "unnormalized": lambda: Routing(6, 3, normalize=False, scales=noise(6)),
    "groups": lambda: Routing(12, 3, "sigmoid", bias=noise(12), groups=4, top_groups=2),
}


@pytest.mark.parametrize("kind", ROUTINGS)
def test_routing_matches_and_the_lowest_number_wins_a_tie(kind):
    routing = ROUTINGS[kind]()
    logits = (noise(70, routing.experts) * 2).round()
    choices, weights = experts.route(logits, routing, ours(logits).adapters.numbers)
    expected = reference_math.route(logits, routing)
    assert choices.long().equal(expected[0])
    assert_close(weights, expected[1], F32)


def expert_layer(kind, dtype, count=4):
    up = packed.pack_experts(
        ([linear(kind, 16, 32, True) for _ in range(2)] for _ in range(count)), DEVICE, dtype, gated=True
    )
    return (
        Routing(count, 2),
        up,
        packed.pack_experts(([linear(kind, 32, 16, True)] for _ in range(count)), DEVICE, dtype),
    )


@pytest.mark.parametrize("kind", ["plain", "MXFP4", "GPTQ, reordered"])
def test_experts_match_and_a_row_has_the_same_bits_whoever_else_chose_them(kind, monkeypatch):
    monkeypatch.setattr(products, "SCAN", 32)
    layer, x, logits = expert_layer(kind, F16), noise(70, 32), noise(70, 4)
    logits[:, 0] += 9  # so that it has more rows than a tile
    logits[:, 2] -= 9
    options = {"activation": "clamped_swiglu", "norm": norm(32), "scale": 0.5}
    whole = compare("experts", F16, ours(x), ours(logits), *layer, residual=ours(x), **options)
    alone = tuned(F16).experts(ours(x[-1:]), ours(logits[-1:]), *layer, residual=ours(x[-1:]), **options)
    assert alone.settled().equal(whole[-1:])


def test_a_row_with_nan_logits_or_padding_harms_no_other():
    layer, x, logits = expert_layer("plain", F32), noise(4, 32), noise(4, 4)
    clean = compare("experts", F32, ours(x), ours(logits), *layer, activation="silu", scale=2.0)
    logits[0], logits[2] = math.nan, math.nan
    got = tuned(F32).experts(ours(x, [0, 0, -1, 0]), ours(logits), *layer, activation="silu", scale=2.0).values
    assert got[0].isnan().all()
    assert got[1::2].equal(clean[1::2])


def test_experts_that_cannot_be_stacked_are_refused_by_name():
    with pytest.raises(StartupError, match="different formats"):
        packed.pack_experts([[linear("Q4_0", 4, 32)], [linear("Q8_0", 4, 32)]], DEVICE, F32)


@pytest.mark.parametrize("weighs_inputs", [False, True])
def test_each_row_gets_its_own_adapter_in_each_of_its_experts(weighs_inputs):
    ranks = [{1: 3}, {}, {1: 2, 2: 20}]
    up = packed.pack_experts(([linear("plain", 16, 32, ranks=each)] for each in ranks), DEVICE, F32)
    down = packed.pack_experts(([linear("Q4_0", 32, 16, ranks=each)] for each in ranks[::-1]), DEVICE, F32)
    x, routing = ours(noise(6, 32), [2, 0, 1, 3, 1, 2]), Routing(3, 2, weighs_inputs=weighs_inputs)
    compare("experts", F32, x, ours(noise(6, 3)), routing, up, down, activation="relu2")


def test_the_row_operations_match_also_on_a_range_of_columns():
    ops, wide = tuned(F16), replace(ours(noise(5, 100)), addend=noise(5, 100, dtype=F16))
    compare("columns", F16, wide, 3, 24)
    x, other, gate = (ops.columns(wide, start, width) for start, width in ((3, 24), (40, 24), (99, 1)))
    compare("normalize", F16, x, norm(8))
    compare("multiply", F16, x, other)
    compare("multiply", F16, x, gate)
    compare("project", F16, x, packed.pack([linear("plain", 7, 24)], DEVICE, F16), residual=ours(noise(5, 7)))
    for options in ({}, {"scale": 0.4}, {"scale": 0.4, "norm": norm(24, centered=True)}):
        compare("add", F16, x, other, **options)
    compare("outputs", F16, x, step=Step([Chunk(0, [0] * 5, 0, 5, [0], outputs=2)]))


def recurrence(kind):
    """The operation, its description, and the widths of its inputs."""
    if kind == "delta rule":
        return "delta_rule", DeltaRule(1, 2, 12, 10, noise(2).abs(), noise(2), norm(10)), (44, 4)
    if kind == "scan":
        return "scan", StateSpace(4, 5, 2, 6, noise(4).abs(), noise(4) - 2, noise(4), (0.01, 0.5), norm(20)), (44, 24)
    taps, activation = {"convolution": (4, "silu"), "short convolution": (2, None)}[kind]
    return "convolve", Convolution(noise(taps, 20), None if activation else noise(20), activation), (20,)


@pytest.mark.parametrize("kind", ["delta rule", "scan", "convolution", "short convolution"])
def test_a_recurrent_layer_matches_and_saves_the_states_that_it_is_asked_for(kind):
    operation, layer, widths = recurrence(kind)
    step = Step(
        [
            Chunk(0, [0] * 9, 0, 6, [0], saves=[(2, 0), (6, 1)]),
            Chunk(1, [0] * 9, 5, 8, [0], state=2, saves=[(6, 2), (7, 3), (8, 4)]),  # a draft, which may be rejected
            Chunk(2, [0] * 9, 7, 8, [0], state=5),
        ]
    )
    cache, inputs = noise(7, layer.keeps.size), [noise(12, width) for width in widths]
    cache[[0, 1, 3, 4]] = math.nan
    ops, their_cache = tuned(F32), cache.clone()
    got = getattr(ops, operation)(ops.upload(step, Capacity(12, 4, 4, 16)), *map(ours, inputs), layer, cache)
    rows = [theirs(ours(x[:10])) for x in inputs]
    expected = getattr(ReferenceKernels(DEVICE, F32), operation)(RaggedBatch(step, DEVICE), *rows, layer, their_cache)
    assert_close(got.values[:10], expected.values, F32)
    assert_close(cache, their_cache, F32)


@pytest.mark.parametrize("kind", ["delta rule", "scan", "convolution"])
def test_a_state_has_the_same_bits_however_its_sequence_is_cut(kind):
    operation, layer, widths = recurrence(kind)
    ops, inputs = tuned(BF16), [noise(8, width, dtype=BF16) for width in widths]

    def run(*bounds):
        cache, results = noise(1, layer.keeps.size), []
        for start, stop in bounds:
            step = Step([Chunk(0, [0] * 8, start, stop, [0], state=0 if start else -1, saves=[(stop, 0)])])
            rows = [ours(x[start:stop]) for x in inputs]
            results.append(getattr(ops, operation)(ops.upload(step), *rows, layer, cache).values)
        return torch.cat([torch.cat(results).flatten().float(), cache[0]])

    assert run((0, 8)).equal(run((0, 1), (1, 3), (3, 7), (7, 8)))
