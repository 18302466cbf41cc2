"""Quantized layouts, adapters and experts in C, against the torch reference. It needs only torch, like test_cpu.py."""

import math
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np
import pytest
import torch

from tests.kernels.on_tensors import OnTensors
from tokenloom.errors import StartupError
from tokenloom.kernels.block_format import BlockFormat, BlockScales, consecutive
from tokenloom.kernels.cpu import instruction_sets, native
from tokenloom.kernels.ops import Norm, Routing
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.kernels.step import Chunk, Step
from tokenloom.kernels.weights import BlockWeight, Factors, Linear, LowRank, QuantizedWeight

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
# In float32 a quantized weight is multiplied exactly. In bfloat16 the rows are quantized to int8.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
IQ4_NL = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
MXFP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]

FORMATS = {
    "Q4_0": {"bits": 4, "zero": 8},
    "Q4_1": {"bits": 4, "offsets": True},
    "Q4_K": {"bits": 4, "offsets": True, "factors": True},
    "Q2_K": {"bits": 2, "group": 16, "offsets": True, "factors": True},
    "Q3_K": {"bits": 3, "zero": 4, "group": 16, "factors": True},
    "IQ2_XXS": {"bits": 3, "levels": [8, 25, 43, 0, -8, -25, -43, *[0] * 9], "factors": True},
    "IQ4_XS": {"bits": 4, "levels": IQ4_NL, "factors": True},
    "NVFP4": {"bits": 4, "group": 16, "levels": MXFP4},
    "5 bits in groups of 16": {"bits": 5, "group": 16, "zero": 16},
    "8 bits in groups of 16": {"bits": 8, "group": 16, "zero": 128},
    "Q5_0": {"bits": 5, "zero": 16},
    "Q5_K": {"bits": 5, "offsets": True, "factors": True},
    "Q6_K": {"bits": 6, "zero": 32, "group": 16, "factors": True},
    "Q8_0": {"bits": 8, "zero": 128},
    "IQ4_NL": {"bits": 4, "levels": IQ4_NL},
    "MXFP4": {"bits": 4, "levels": MXFP4, "stored": torch.bfloat16},
    "GPTQ, reordered": {"bits": 4, "group": 128, "offsets": True, "order": True, "stored": torch.float32},
    "groups of 48": {"bits": 4, "group": 48, "zero": 7},
    "8 bits, a scale for each row": {"bits": 8, "group": 10_000, "zero": 127},
    "FP8 E4M3": {"bits": 8, "group": 128, "levels": torch.float8_e4m3fn, "stored": torch.float32},
    "FP8 E5M2": {"bits": 8, "group": 10_000, "levels": torch.float8_e5m2, "stored": torch.float32},
}

pytestmark = pytest.mark.parametrize("isa", instruction_sets() or ["the extension is missing"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def quantized(outputs, inputs, bits, group=32, zero=0, levels=None, stored=torch.float16, **has):
    """Random codes, with scales that make products of about 1."""
    codes, groups = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8), -(-inputs // group)
    if isinstance(levels, torch.dtype):
        codes = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(levels).view(torch.uint8)
        levels = torch.arange(256).to(torch.uint8).view(levels).float()
    elif levels:
        levels = torch.tensor(levels, dtype=torch.float32)
    size = 4 / inputs**0.5 / (2**bits if levels is None else levels[codes.long()].abs().max())

    def random(size):
        if not has.get("factors"):
            return (size * torch.randn(outputs, groups)).to(stored).float(), None
        coarse = (size / 64 * torch.randn(outputs, -(-inputs // 256))).to(stored)
        factors = Factors(coarse, torch.randint(-128, 128, (outputs, groups), dtype=torch.int8))
        return factors.product(group), factors

    scales, scale_factors = random(size)
    offsets, offset_factors = random(size * 2**bits / 2) if has.get("offsets") else (None, None)
    order = torch.randperm(inputs) if has.get("order") else None
    return QuantizedWeight(codes, bits, group, scales, offsets, zero, levels, order, scale_factors, offset_factors)


def linear(outputs, inputs, form=None, ranks=()):
    """`ranks` has one for each adapter, or 0 where an adapter leaves this projection alone."""
    weight = quantized(outputs, inputs, **FORMATS[form]) if form else torch.randn(outputs, inputs) / inputs**0.5
    adapters = {
        number: LowRank(torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / rank**0.5)
        for number, rank in enumerate(ranks, 1)
        if rank
    }
    return Linear(weight, torch.randn(outputs), adapters)


def runner(ops, table, layer):
    """A function from chunks, each (adapter, tokens), to the `layer` of their rows in `table`."""
    packed = ops.pack([table], table=True, precise=True)
    run = ops.compile(lambda batch: layer(batch, ops.embed(batch, packed)))

    def step(*chunks):
        made = [Chunk(0, list(ids), 0, len(ids), range(16), adapter=adapter) for adapter, ids in chunks]
        return run(Step(made)).clone()

    return step


def projection(ops, table, parts, gated=False, **options):
    matrix = ops.pack(parts, gated=gated)
    return runner(ops, table, lambda batch, x: ops.project(x, matrix, **options))


def mixture(ops, table, router, routing, ups, downs, activation="silu"):
    router, norm = ops.pack([router], precise=True), Norm(torch.ones(table.weight.shape[1]), None, 1e-5, False)
    up, down = ops.pack_experts(iter(ups), len(ups), gated=True), ops.pack_experts(iter(downs), len(downs))
    options = {"activation": activation, "norm": norm, "scale": 0.7}
    return runner(ops, table, lambda _, x: ops.experts(x, ops.project(x, router), routing, up, down, **options))


def rows(count, width):
    return Linear(torch.randn(count, width).bfloat16().float())


def assert_near(actual, expected, dtype, products=1):
    """Each of the products on the way adds a rounding error of its own."""
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= TOLERANCE[dtype] * products**0.5 * expected.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", FORMATS)
def test_a_quantized_projection_matches_the_reference_and_is_bit_equal_among_any_rows(isa, dtype, form):
    table, parts = rows(55, 600), [linear(70, 600, form)]
    whole = projection(OnTensors(isa, dtype, 1), table, parts)((0, range(55)))
    assert_near(whole, projection(REFERENCE, table, parts)((0, range(55))), dtype)
    run = projection(OnTensors(isa, dtype, 3), table, parts)
    for count in (1, 2, 3, 4, 5, 6, 8, 26):
        assert run((0, range(5, 5 + count))).equal(whole[5 : 5 + count])


@pytest.mark.parametrize("form", [name for name in FORMATS if "FP8" not in name])
def test_integer_sums_are_exact_at_the_extremes_of_codes_and_inputs(isa, form):
    weight = quantized(4, 256, **FORMATS[form])
    weight.codes[:2], weight.codes[2:] = 0, 2**weight.bits - 1
    table = Linear(torch.stack([torch.ones(256), -torch.ones(256), torch.randn(256).sign()]))
    ours = projection(OnTensors(isa, torch.bfloat16, 1), table, [Linear(weight)])((0, range(3)))
    assert_near(ours, table.weight @ weight.dequantize().T, torch.float32)


@pytest.mark.parametrize("form", FORMATS)
def test_a_quantized_table_gives_its_own_values(isa, form):
    weight = quantized(70, 300, **FORMATS[form])
    ours = runner(OnTensors(isa, torch.bfloat16, 2), Linear(weight), lambda batch, x: x)((0, range(70)))
    assert_near(ours, weight.dequantize(), torch.float32)


@pytest.mark.parametrize("form", ["Q4_0", "Q4_K", "Q6_K", "MXFP4", "GPTQ, reordered"])
def test_a_packed_weight_is_within_a_bit_of_its_codes_size(isa, form):
    weight = quantized(64, 512, **FORMATS[form])
    memory = OnTensors(isa, torch.bfloat16, 1).pack([Linear(weight)]).memory[0]
    assert 8 * memory.nbytes / (64 * 512) <= weight.bits + 0.625


@pytest.mark.parametrize("form", ["Q4_K", "Q6_K", "IQ4_XS"])
def test_a_large_input_coarsens_only_its_own_span(isa, form):
    weight, table = quantized(64, 256, **FORMATS[form]), rows(8, 256)
    for factors in filter(None, (weight.scale_factors, weight.offset_factors)):
        factors.fine[:, 0] = 0
    table.weight[:, 3] = 1024  # its weights are zero, so all that it can do is harm
    ours = projection(OnTensors(isa, torch.bfloat16, 1), table, [Linear(weight)])((0, range(8)))
    assert_near(ours, table.weight[:, weight.group :] @ weight.dequantize()[:, weight.group :].T, torch.bfloat16)


@pytest.mark.parametrize(("bits", "group", "fine_bits"), [(2, 16, 4), (3, 16, 6), (4, 32, 6), (5, 32, 5), (6, 16, 8)])
def test_c_finds_the_bits_of_a_block_wherever_its_format_puts_them(isa, bits, group, fine_bits):
    generator, groups = np.random.default_rng(bits), 256 // group
    size = 2 + (256 * bits + groups * fine_bits) // 8
    codes, fine = np.split(16 + generator.permutation(8 * size - 16), [256 * bits])
    scales = BlockScales(consecutive(0, 1, 16), fine=fine.reshape(groups, -1), fine_zero=5 * (fine_bits < 8))
    data = generator.integers(0, 256, (70, 2, size), np.uint8)
    data[..., 1] &= 0xBF  # finite
    weight = BlockWeight(data.reshape(70, -1), BlockFormat(size, ~codes.reshape(256, -1), scales, zero=1), 512)
    ours = runner(OnTensors(isa, torch.bfloat16, 2), Linear(weight), lambda batch, x: x)((0, range(70)))
    assert_near(ours, weight.dequantize(), torch.float32)


def test_scales_that_are_fp8_multiples_of_one_number_keep_a_byte_each(isa):
    fp8 = (100 * torch.rand(64, 16)).to(torch.float8_e4m3fn).float()
    weight = replace(quantized(64, 256, **FORMATS["NVFP4"]), scales=fp8 / 713, scale_unit=1 / 713)
    ops = OnTensors(isa, torch.bfloat16, 1)
    assert 8 * ops.pack([Linear(weight)]).memory[0].nbytes == 4.5 * 64 * 256
    assert_near(runner(ops, Linear(weight), lambda batch, x: x)((0, range(64))), weight.dequantize(), torch.float32)


@pytest.mark.parametrize("gated", [False, True])
def test_the_parts_of_a_matrix_may_differ_in_format_and_order(isa, gated):
    shapes = [(40, "Q4_K"), (40, "Q6_K"), (7, None), (70, "GPTQ, reordered"), (9, "GPTQ, reordered"), (3, "Q4_0")]
    table, parts = rows(9, 256), [linear(outputs, 256, form) for outputs, form in shapes[: 2 if gated else None]]
    ours, theirs = (
        projection(ops, table, parts, gated, activation="silu")((0, range(9)))
        for ops in (OnTensors(isa, torch.bfloat16, 2), REFERENCE)
    )
    assert_near(ours, theirs, torch.bfloat16)


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_bad_value_spoils_its_own_row_of_a_quantized_product(isa, fault):
    table = rows(3, 100)
    table.weight[1, 40] = fault
    result = projection(OnTensors(isa, torch.bfloat16, 1), table, [linear(40, 100, "Q4_0")])((0, range(3)))
    assert result[1].isnan().all()
    assert result[[0, 2]].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": 8, "scales": torch.ones(4, 8)}, "multiple of 16"),
        ({"scales": torch.ones(3, 2)}, "do not fit"),
        ({"order": torch.arange(1, 65)}, "each input once"),
        ({"levels": torch.linspace(-1, 1, 16)}, "no layout"),
    ],
)
def test_a_weight_that_c_cannot_read_is_refused(isa, change, message):
    with pytest.raises(StartupError, match=message):
        OnTensors(isa, torch.bfloat16, 1).pack([Linear(replace(quantized(4, 64, 4), **change))])


def test_a_float32_matrix_keeps_its_precision_among_bfloat16_ones(isa):
    table, parts = rows(5, 100), [linear(30, 100)]
    ours = projection(OnTensors(isa, torch.bfloat16, 1, keep_float32=True), table, parts)((0, range(5)))
    assert_near(ours, projection(REFERENCE, table, parts)((0, range(5))), torch.float32)


def test_a_matrix_that_was_widened_from_bfloat16_takes_half_the_room_where_that_changes_no_bit(isa):
    table, widened = linear(5, 100), Linear(rows(30, 100).weight)
    narrow, wide = (OnTensors(isa, dtype, 1, keep_float32=True) for dtype in (torch.bfloat16, torch.float32))
    assert projection(narrow, table, [widened])((0, range(5))).equal(projection(wide, table, [widened])((0, range(5))))
    sizes = [ops.pack([widened]).memory[0].nbytes for ops in (narrow, wide)]
    assert sizes[1] / sizes[0] == 2 / native.instruction_sets()[isa].bf16_depth


def test_projections_of_one_source_have_the_bits_that_each_has_alone(isa):
    """Each form follows every other, and itself, with the same norm and with another."""
    ops, table = OnTensors(isa, torch.bfloat16, 2), rows(9, 330)
    matrices = [ops.pack([linear(16, 330, form)]) for form in (None, *FORMATS)]
    first, second = (Norm(torch.randn(330), None, 1e-5, False) for _ in range(2))

    def results(*wanted):
        def layer(batch, x):
            return reduce(ops.join, [ops.project(x, matrix, norm=norm) for matrix, norm in wanted])

        return runner(ops, table, layer)((0, range(9)))

    for pair in product(matrices, repeat=2):
        wanted = [(pair[0], first), (pair[1], first), (pair[1], second), (pair[0], None)]
        assert results(*wanted).equal(torch.cat([results(each) for each in wanted], 1))


CROWD = [(1, range(9)), (0, [3]), (3, [4]), (2, range(50)), (1, [7]), (4, [7]), (3, [1, 2])]


def assert_bit_equal_alone(run, whole):
    assert torch.cat([run((adapter, [token])) for adapter, tokens in CROWD for token in tokens]).equal(whole)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("form", [None, "GPTQ, reordered"])
def test_each_row_gets_its_own_adapter_in_the_table_and_in_projections(isa, dtype, form):
    table = replace(linear(50, 130, form, ranks=(3, 0, 20)), bias=None)
    parts = [linear(70, 130, form, ranks=(16, 1, 0)), linear(70, 130, form, ranks=(0, 40, 8))]
    run = projection(OnTensors(isa, dtype, 3), table, parts, True, activation="silu")
    expected = projection(REFERENCE, table, parts, True, activation="silu")(*CROWD)
    assert_near(run(*CROWD), expected, torch.bfloat16 if form and dtype == torch.float16 else dtype)
    assert_bit_equal_alone(run, run(*CROWD))


def test_the_head_uses_the_adapters_of_the_rows_that_need_logits(isa):
    def logits(ops):
        matrix = ops.pack([head])
        return runner(ops, table, lambda batch, x: ops.project(ops.outputs(batch, x), matrix))(*CROWD)

    table, head = rows(50, 20), linear(30, 20, ranks=(2, 4, 6))
    assert_near(logits(OnTensors(isa, torch.float32, 2)), logits(REFERENCE), torch.float32)


ROUTINGS = {
    "softmax": Routing(6, 2),
    "all, not normalized": Routing(6, 6, normalize=False, scales=torch.arange(6.0)),
    "groups": Routing(18, 3, "sigmoid", bias=torch.linspace(-0.2, 0.2, 18), groups=6, top_groups=2),
}


def experts(routing, forms=(None,), ranks=()):
    forms = [forms[expert % len(forms)] for expert in range(routing.experts)]
    ups = [[linear(40, 70, form, ranks), linear(40, 70, form, ranks)] for form in forms]
    return rows(50, 70), linear(routing.experts, 70), routing, ups, [[linear(70, 40, form, ranks)] for form in forms]


def merged_mixture(table, router, routing, ups, downs, *rest):
    """The reference's result for CROWD, from weights into which each chunk's adapter was merged."""

    def merge(part, number):
        weight = part.weight if isinstance(part.weight, torch.Tensor) else part.weight.dequantize()
        adapter = part.adapters.get(number)
        return Linear(weight + adapter.b @ adapter.a if adapter else weight, part.bias)

    results = []
    for number, tokens in CROWD:
        merged = ([[merge(part, number) for part in expert] for expert in each] for each in (ups, downs))
        results.append(mixture(REFERENCE, table, router, routing, *merged, *rest)((0, tokens)))
    return torch.cat(results)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("activation", ["silu", "clamped_swiglu"])
def test_experts_match_the_reference(isa, routing, activation):
    case = (*experts(ROUTINGS[routing], (None, "Q4_K"), ranks=(4, 0, 9)), activation)
    ours = mixture(OnTensors(isa, torch.float32, 2), *case)(*CROWD)
    assert_near(ours, merged_mixture(*case), torch.float32)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_an_experts_result_does_not_depend_on_the_other_rows_that_chose_it(isa, routing):
    case = experts(ROUTINGS[routing], (None, "Q4_K", "MXFP4", "FP8 E4M3"), ranks=(4,))
    run = mixture(OnTensors(isa, torch.bfloat16, 3, keep_float32=True), *case)
    assert_near(run(*CROWD), merged_mixture(*case), torch.bfloat16, products=3)
    assert_bit_equal_alone(run, run(*CROWD))


def test_a_row_of_nan_is_routed_somewhere_and_spoils_no_other(isa):
    table, *rest = experts(ROUTINGS["groups"])
    table.weight[1] = math.nan
    result = mixture(OnTensors(isa, torch.float32, 2), table, *rest)((0, range(3)))
    assert result[1].isnan().all()
    assert result[[0, 2]].isfinite().all()
