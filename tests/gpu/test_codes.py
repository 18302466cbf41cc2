"""Quantized weights on a card: their width, their values, and the room that is counted for them."""

from dataclasses import replace

import gguf
import pytest
import torch

from tests.checkpoints.blocks import random_blocks
from tests.gpu.cards import DEVICE, assert_close, make_card, noise
from tests.gpu.serving import plain, use_card
from tests.gpu.test_operations import F32, ours, tuned
from tests.gpu.weights import KINDS, random_weight
from tests.tiny import save
from tokenloom.config import EngineConfig
from tokenloom.kernels import codes, packed
from tokenloom.kernels.cuda import widening
from tokenloom.kernels.weights import BlockWeight, Linear
from tokenloom.models.card_bytes import card_bytes
from tokenloom.models.checkpoints.gguf.file import GgufTensor
from tokenloom.models.loading import load_model
from tokenloom.models.planning import read_plan


def values_of(kind, weight):
    if isinstance(weight, BlockWeight) and "Q1_0" not in kind.split():  # which the package does not read
        return torch.from_numpy(gguf.dequantize(weight.data, gguf.GGMLQuantizationType[kind.split()[1]])).to(DEVICE)
    return weight.dequantize().to(DEVICE)


@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_keeps_its_width_within_a_tenth(kind):
    weight = random_weight(kind, 4, 2048)
    stored = codes.store(weight, DEVICE)
    assert stored.planes.nbytes + stored.fields.nbytes == 4 * stored.format.row_bytes
    assert stored.format.row_bytes * 8 / 2048 <= 1.1 * KINDS[kind][1]
    assert not isinstance(weight, BlockWeight) or codes.row_bytes(weight.format, 2048) == stored.format.row_bytes


@pytest.mark.parametrize("kind", ["GGUF Q4_0", "GGUF Q5_0", "GGUF Q8_0", "GGUF IQ4_NL", "quantize int4"])
def test_so_does_one_whose_rows_fill_no_whole_tile(kind):
    assert codes.store(random_weight(kind, 64, 576), DEVICE).nbytes * 8 / (64 * 576) <= 1.1 * KINDS[kind][1]


@pytest.mark.parametrize("kind", KINDS)
def test_both_paths_read_the_values_of_the_file(kind, monkeypatch):
    monkeypatch.setattr(codes, "SLAB", 1100)
    weight, x = random_weight(kind, 5, 512), noise(2, 512)
    matrix, expected = packed.pack([Linear(weight)], DEVICE, F32), values_of(kind, weight)
    index = torch.tensor([4, 0, 3], dtype=torch.int32, device=DEVICE)
    close = {"rtol": 1e-6, "atol": 1e-6 * expected.abs().mean().item()}
    torch.testing.assert_close(matrix.weights[0].to(F32), expected, **close)
    torch.testing.assert_close(widening.look_up(matrix.weights[0], index), expected[index], **close)
    assert_close(tuned(F32).project(ours(x), matrix).values, x @ expected.T, F32)


@pytest.mark.parametrize("kind", ["GGUF NVFP4", "safetensors NVFP4"])
def test_parts_and_experts_with_overall_scales_of_their_own_are_joined_at_their_width(kind):
    weights = [random_weight(kind, 4, 2048) for _ in range(4)]
    if kind == "GGUF NVFP4":
        weights = [replace(weight, scale_unit=0.3 + index) for index, weight in enumerate(weights)]
    (stack,) = packed.pack_experts([list(map(Linear, weights[i : i + 2])) for i in (0, 2)], DEVICE, F32).weights
    assert stack.nbytes * 8 / (16 * 2048) < 4.6
    expected = torch.cat([weight.dequantize() for weight in weights]).to(DEVICE)
    torch.testing.assert_close(torch.cat([stack[0].to(F32), stack[1].to(F32)]), expected, rtol=1e-6, atol=0)


def test_an_expert_that_is_all_zeros_is_stacked_with_the_others():
    gate, up = (random_weight("GPTQ 4/32", 4, 64) for _ in range(2))
    dead = replace(gate, scales=0 * gate.scales, offsets=None, zero=8)
    (stack,) = packed.pack_experts([[Linear(gate), Linear(up)], [Linear(dead), Linear(up)]], DEVICE, F32).weights[:1]
    assert stack[0].to(F32)[:4].cpu().equal(gate.dequantize())
    assert not stack[1].to(F32)[:4].any()


def counted_and_stored(monkeypatch, **settings):
    use_card(monkeypatch, make_card())
    config = EngineConfig(**settings)
    return read_plan(config).weight_bytes("cuda"), load_model(config).model.kernels.weight_bytes


@pytest.mark.parametrize(("quantize", "tied"), [(None, True), ("int4", True), ("int8", True), ("int8", False)])
def test_the_check_for_room_counts_what_quantize_stores(monkeypatch, tmp_path, quantize, tied):
    network = plain(hidden_size=512, intermediate_size=512, tie_word_embeddings=tied)
    counted, stored = counted_and_stored(monkeypatch, model=save(network, tmp_path), quantize=quantize)
    assert counted == pytest.approx(stored, rel=0.02)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "IQ2_XXS"])
def test_the_check_for_room_counts_what_a_gguf_tensor_becomes(tmp_path, kind):
    data = random_blocks(kind, (8, 1024))
    data.tofile(tmp_path / "blocks")
    stored = GgufTensor(tmp_path / "blocks", 0, data.size, kind, (8, 1024)).stored()
    made = codes.store(stored.read(), DEVICE)
    assert card_bytes({"weight": stored}, 2, "int8", 8) == made.planes.nbytes + made.fields.nbytes
