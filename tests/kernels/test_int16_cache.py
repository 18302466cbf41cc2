"""The KV cache that stands in for bfloat16 where int16 multiplies faster, against attention in float64."""

import math

import pytest
import torch

from tests.kernels.on_tensors import OnTensors
from tests.kernels.test_cpu import Attender
from tests.kernels.test_int8_cache import error
from tokenloom.kernels.cpu import native
from tokenloom.kernels.ops import Attention
from tokenloom.kernels.step import Chunk

POSITIONS = 530  # more than a span

pytestmark = pytest.mark.parametrize("isa", [name for name, isa in native.instruction_sets().items() if isa.int16_dot])


def attended(isa, queries, keys, values):
    size = queries.shape[1]
    ops, table = OnTensors(isa, torch.bfloat16, 2, keep_float32=True), torch.cat([queries, keys, values], 1)
    attend = Attender(ops, table, Attention(1, 1, size, size**-0.5, 0, None))
    return attend(Chunk(0, range(len(table)), 0, len(table), range(40))).double()


def exact(*tensors):
    return torch.nn.functional.scaled_dot_product_attention(*(each.double()[None] for each in tensors), is_causal=True)[
        0
    ]


@pytest.mark.parametrize("large_keys", [0, 40])
@pytest.mark.parametrize("size", [20, 64, 256])
def test_it_is_nearer_to_exact_than_bfloat16_would_be(isa, size, large_keys):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, POSITIONS, size)
    keys[:, 3] += large_keys  # as a trained model's bias does
    truth, rounded = exact(queries, keys, values), exact(queries, keys.bfloat16(), values.bfloat16())
    assert error(attended(isa, queries, keys, values), truth) < error(rounded, truth) / 2


@pytest.mark.parametrize("gain", [1e-20, 1, 1e30])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("size", "used"), [(16, 1), (16, 2), (16, 16), (512, 512)])
def test_the_largest_sums_do_not_overflow(isa, size, used, sign, gain):
    """Queries are parallel to keys, and all values of a dimension have one sign and the largest magnitude."""
    direction = (torch.arange(size) < used).float().expand(POSITIONS, size)
    values = gain * torch.tensor([1.0, -1.0]).repeat(POSITIONS, size // 2)
    values[:, 0] *= torch.linspace(-1, 1, POSITIONS)  # which shows the weights
    for lengths in (torch.ones(POSITIONS, 1), torch.linspace(0, 3, POSITIONS)[:, None]):
        tensors = sign * direction / gain * size**0.5 / used, direction * lengths * gain, values
        assert ((attended(isa, *tensors) - exact(*tensors)) / gain).abs().max() < 2e-3


def test_rows_of_zeros_have_no_scale_to_divide_by(isa):
    torch.manual_seed(0)
    tensors = torch.randn(3, 9, 16)
    tensors[:, 0], tensors[0, 3], tensors[1, 4], tensors[2, 5] = 0, 0, 0, 0
    assert error(attended(isa, *tensors), exact(*tensors)) < 1e-3


@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize(("tensor", "spoiled"), [(0, [5]), (1, [5, 6, 7]), (2, [5, 6, 7])])
def test_a_fault_reaches_the_rows_that_see_it_and_no_other(isa, tensor, spoiled, fault):
    torch.manual_seed(0)
    tensors = torch.randn(3, 8, 16)
    clean, sound = attended(isa, *tensors), [row for row in range(8) if row not in spoiled]
    tensors[tensor, 5, 2] = fault
    got = attended(isa, *tensors)
    assert got[spoiled].isnan().all() and got[sound].equal(clean[sound])
