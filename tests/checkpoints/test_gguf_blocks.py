"""Each of ggml's types of block, against the gguf package's dequantizers."""

import re
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.checkpoints.blocks import HALVES, random_blocks
from tests.checkpoints.test_gguf import DATA, contents, write
from tests.kernels.on_tensors import OnTensors
from tests.kernels.test_matrices import assert_near, projection, rows, runner
from tokenloom.errors import StartupError
from tokenloom.kernels import packed
from tokenloom.kernels.codes import Codes
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.kernels.weights import Linear
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.gguf import blocks
from tokenloom.models.checkpoints.stored import dense

QUANTIZED = [kind for kind in blocks.TYPES if kind not in blocks.DENSE]


def example(kind, outputs=70, inputs=768):
    """A weight and its values. Where the type allows, the last superblock is not whole."""
    shape = (outputs, inputs - (block := gguf.GGML_QUANT_SIZES[Type[kind]][0]) * (block < 256))
    data = random_blocks(kind, shape)
    if kind == "Q1_0":  # which the package cannot dequantize: a scale, then a bit for each weight, set for plus
        each = data.reshape(-1, 18)
        signs = 2.0 * np.unpackbits(each[:, 2:], 1, bitorder="little") - 1
        values = (each[:, :2].view(np.float16) * signs).reshape(shape).astype(np.float32)
    else:
        values = gguf.dequantize(data, Type[kind])
    return blocks.weight(data.view(np.uint8).flatten(), kind, shape), torch.from_numpy(values)


@pytest.mark.parametrize("kind", blocks.TYPES)
def test_torch_reads_the_values_that_the_gguf_package_reads(kind, monkeypatch):
    monkeypatch.setattr("tokenloom.kernels.weights._SLAB", 1 << 14)
    weight, values = example(kind)
    assert dense(weight).float().equal(values)
    assert dense(weight[torch.tensor([69])]).float().equal(values[69:])
    stored = packed.pack([Linear(weight[::2])], torch.device("cpu"), torch.float32).weights[0]
    assert stored.to(torch.float32).equal(values[::2])
    assert isinstance(stored, Codes) == (kind in QUANTIZED)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("kind", QUANTIZED)
def test_c_holds_the_values_that_the_gguf_package_reads_and_multiplies_by_them(isa, kind):
    (weight, values), ops = example(kind), OnTensors(isa, torch.bfloat16, 2)
    held = runner(ops, Linear(weight[1::2]), lambda batch, x: x)((0, range(35)))
    # With offsets, C rounds the same sum in another order.
    rounding = 2e-7 * values.abs().max() if weight.format.offsets else 0
    torch.testing.assert_close(held, values[1::2], rtol=0, atol=rounding)
    torch.manual_seed(0)
    table = rows(30, values.shape[1])
    run = projection(ops, table, [Linear(weight)])
    assert_near(whole := run((0, range(30))), table.weight @ values.T, torch.bfloat16)
    for count in (1, 2, 5, 8):
        assert run((0, range(count))).equal(whole[:count])


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_type_takes_its_size_in_the_file_unless_it_is_listed_as_widened(kind):
    weight = blocks.weight(random_blocks(kind, (64, 256)).flatten(), kind, (64, 256))
    size = OnTensors(instruction_sets()[0], torch.bfloat16, 1).pack([Linear(weight)]).memory[0].nbytes / 64
    assert size == blocks.WIDENED.get(kind, weight.data.shape[1])
    assert kind not in blocks.WIDENED or weight.data.shape[1] < size <= 4.7 * 256 / 8


@pytest.mark.parametrize(
    ("kind", "place", "damage"),
    [
        *((kind, place, [0, 0x7C]) for kind in ("Q4_0", "Q2_K", "Q4_K", "Q6_K") for place in HALVES.get(kind, [0])),
        ("MXFP4", 0, [0xFF]),
        ("NVFP4", 3, [0xFF]),
    ],
)
def test_a_scale_that_is_not_finite_is_refused(kind, place, damage):
    weight, _ = example(kind)
    start = weight.data.shape[1] - weight.format.size + place
    weight.data[-1, start : start + len(damage)] = damage
    with pytest.raises(StartupError, match="not finite"):
        OnTensors(instruction_sets()[0], torch.bfloat16, 2).pack([Linear(weight)])
    with pytest.raises(StartupError, match="not finite"):
        weight.unpack()


def one_tensor(path, kind):
    tensors = {"token_embd.weight": (random_blocks(kind, (4000, 1024)), Type[kind])}
    return write(path, contents(DATA / "llama.gguf")[0], tensors)


def test_the_log_and_the_memory_check_know_what_widening_costs(tmp_path, caplog):
    caplog.set_level("INFO", "tokenloom")
    checkpoint = Checkpoint(str(one_tensor(tmp_path / "m.gguf", "IQ2_XXS")))
    assert re.search("IQ2_XXS are widened.* 1 MB in the file and 2 MB in", caplog.text)
    assert checkpoint.weight_bytes(2) == 4000 * 1024 * 3.4375 / 8


@pytest.mark.parametrize(("number", "named"), [(42, "Q2_0"), (139, "number 139")])
def test_a_type_that_the_gguf_package_lacks_is_refused_by_name(tmp_path, number, named):
    path = one_tensor(tmp_path / "m.gguf", "Q2_K")
    before, after = (struct.pack("<QQI", 1024, 4000, kind) for kind in (Type.Q2_K, number))
    path.write_bytes(path.read_bytes().replace(before, after))
    with pytest.raises(StartupError, match=rf"token_embd\.weight in .*m\.gguf has the type {named}, which"):
        Checkpoint(str(path))
