"""Quantized safetensors, against their makers' packages and transformers."""

import json
from functools import partial
from unittest import mock

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from tests.checkpoints.files import (
    EXPORTED,
    GROUPED,
    assert_close,
    edit_config,
    edit_weights,
    exported,
    logits_of,
    recorded,
)
from tests.families import TINY
from tests.models.steps import KERNELS, expected_logits, model_of, random_tokens
from tests.tiny import save, tiny_network
from tokenloom.errors import StartupError
from tokenloom.kernels.weights import QuantizedWeight
from tokenloom.models.checkpoints.checkpoint import Checkpoint

TOKENS = random_tokens(20)
DOWN = "model.layers.0.mlp.down_proj"
FP8 = torch.float8_e4m3fn
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def assert_served_as(folder, expected, matrix=DOWN):
    assert isinstance(Checkpoint(str(folder)).weight(f"{matrix}.weight"), QuantizedWeight)
    for kernels in KERNELS:
        assert_close(logits_of(folder, TOKENS, kernels=kernels, dtype="float32")[-2:], expected[-2:])
    # In 16 bits the C kernels round a quantized matrix's inputs to eight bits.
    assert (logits_of(folder, TOKENS)[-2:] - expected[-2:]).norm() < 0.05 * expected[-2:].norm()


@pytest.mark.parametrize("case", ["awq", "gptq", "gptq-reordered", "gptq-8-reordered", "gptq-by-row"])
def test_awq_and_gptq_give_the_logits_of_their_makers_reading(case, tmp_path):
    _, expected = recorded(case, tmp_path)
    assert_served_as(tmp_path, expected)
    assert (Checkpoint(str(tmp_path)).weight(f"{DOWN}.weight").order is not None) == case.endswith("reordered")


@pytest.mark.parametrize("case", ["awq", "gptq-reordered"])
@pytest.mark.parametrize("own_file", [False, True])
def test_the_fallback_reads_them_too_also_with_the_config_file_of_older_tools(case, own_file, tmp_path, monkeypatch):
    settings, expected = recorded(case, tmp_path)
    if own_file:
        edit_config(tmp_path, quantization_config=None)
        name = "quant_config.json" if case == "awq" else "quantize_config.json"
        older = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"} if case == "awq" else settings
        (tmp_path / name).write_text(json.dumps(older))
        assert_close(logits_of(tmp_path, TOKENS, dtype="float32")[-2:], expected)
    monkeypatch.setattr("tokenloom.models.families.FAMILIES", {})
    assert not model_of(tmp_path).paged
    assert_close(logits_of(tmp_path, TOKENS, dtype="float32")[-2:], expected)


def test_gptqmodels_two_formats_agree_even_where_a_zero_point_is_zero(tmp_path):
    """Its first format is its second less 0x11111111 in each word, so a 0 borrows from its neighbour."""
    settings, expected = recorded("gptq-reordered", tmp_path)

    def rewrite(change, **stated):
        edit_weights(tmp_path, lambda all: all.update({k: change(v) for k, v in all.items() if k.endswith("qzeros")}))
        edit_config(tmp_path, quantization_config=settings | stated)
        return logits_of(tmp_path, TOKENS, dtype="float32")[-2:]

    assert_close(rewrite(lambda zeros: zeros + 0x11111111, checkpoint_format="gptq_v2"), expected)
    second = rewrite(lambda zeros: zeros & ~0xF0, checkpoint_format="gptq_v2")
    assert rewrite(lambda zeros: zeros - 0x11111111, meta={"quantizer": ["gptqmodel:2.2.0"]}).equal(second)


@pytest.mark.parametrize("case", sorted(path.stem for path in EXPORTED.iterdir()))
def test_what_modelopt_autoround_and_bitsandbytes_save_gives_the_logits_that_they_give(case, tmp_path):
    expected = exported(case, tmp_path)
    assert model_of(tmp_path).paged
    if case in ("bitsandbytes-nf4", "bitsandbytes-fp4"):
        assert_close(logits_of(tmp_path, TOKENS, dtype="float32")[-2:], expected)
    else:
        assert_served_as(tmp_path, expected, "model.layers.0.self_attn.k_proj")


@pytest.mark.parametrize("case", ["modelopt-mixed", "bitsandbytes-nf4"])
def test_they_are_read_on_the_fallback_too_and_modelopts_by_its_own_config_file(case, tmp_path, monkeypatch):
    expected = exported(case, tmp_path)
    if (tmp_path / "hf_quant_config.json").exists():
        edit_config(tmp_path, quantization_config=None)
    monkeypatch.setattr("tokenloom.models.families.FAMILIES", {})
    assert_close(logits_of(tmp_path, TOKENS, dtype="float32")[-2:], expected)


@pytest.mark.parametrize(
    ("case", "settings", "part", "message"),
    [
        ("modelopt-mixed", {"quantized_layers": {"a": {"quant_algo": "W4A16_AWQ"}}}, None, "quant_algo W4A16_AWQ"),
        ("modelopt-nvfp4", {}, "weight_scale_2", "lacks its .*weight_scale_2"),
        ("auto-round-nvfp4", {}, "weight_global_scale", "lacks its .*weight_global_scale"),
        ("auto-round-mx", {"extra_config": {"a": {"data_type": "mx_int"}}}, None, "AutoRound with data_type mx_int"),
        ("auto-round-mx", {"rotation_config": {"block_size": 32}}, None, "AutoRound with rotation_config"),
        ("auto-round-mixed", {}, "qzeros", "lacks its .*qzeros"),
        ("bitsandbytes-nf4", {}, "weight.nested_absmax", "lacks its .*nested_absmax"),
    ],
)
def test_their_other_schemes_and_a_missing_part_are_refused_by_name(case, settings, part, message, tmp_path):
    exported(case, tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    edit_config(tmp_path, quantization_config=stated | settings)
    if part:
        edit_weights(tmp_path, lambda tensors: tensors.pop(f"{DOWN}.{part}"))
    with pytest.raises(StartupError, match=message):
        model_of(tmp_path)


def compress(network, folder, schemes):
    """As LLM Compressor saves a model, with scales from each group's range. Returns the package's reading of it."""
    groups = {}
    for target, (preset, changes) in schemes.items():
        groups[target] = scheme = preset_name_to_scheme(preset, [target])
        scheme.weights = type(scheme.weights)(**scheme.weights.model_dump(exclude_none=True) | changes)
    apply_quantization_config(network, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    quantized = [module for module in network.modules() if hasattr(module, "weight_scale")]
    for module in quantized:
        grid = torch.atleast_2d(module.weight_scale).shape
        blocks = module.weight.data.unflatten(1, (grid[1], -1)).unflatten(0, (grid[0], -1))
        if (overall := getattr(module, "weight_global_scale", None)) is not None:
            overall.data = generate_gparam(blocks.amin(), blocks.amax())
        weights = module.quantization_scheme.weights
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weights, overall)
        module.weight_scale.data = scale.view(module.weight_scale.shape)
        module.weight_zero_point.data = zero.view(module.weight_scale.shape)
        for name in ("input_scale", "input_global_scale"):
            if hasattr(module, name):
                getattr(module, name).data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    save(network, folder)
    compressor.update_config(folder)
    with mock.patch.object(nvfp4, "unpack_fp4_from_uint8", partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)):
        compressor.decompress_model(network)  # which would round four-bit floats times their scales to bfloat16
    for module in quantized:
        module.quantization_enabled = False  # the activations stay as they are
    return network.float()


IN_32 = {"group_size": 32}
BY_ROW = {"strategy": "channel", "group_size": None}
COMPRESSED = {
    "int4": {"Linear": ("W4A16", IN_32)},
    "int4 with zero points": {"Linear": ("W4A16_ASYM", IN_32)},
    "int4 by row with zero points": {"Linear": ("W4A16_ASYM", BY_ROW)},
    "int8 packed with zero points": {"Linear": ("W4A16_ASYM", IN_32 | {"num_bits": 8})},
    "int8 by row": {"Linear": ("W8A8", {})},
    "fp8 by tensor": {"Linear": ("FP8", {})},
    "fp8 by row": {"Linear": ("FP8_DYNAMIC", {})},
    "fp8 by block": {"Linear": ("FP8_BLOCK", {"block_structure": [16, 32]})},
    "mxfp4": {"Linear": ("MXFP4A16", {})},
    "mxfp8": {"Linear": ("MXFP8A16", {})},
    "nvfp4": {"Linear": ("NVFP4", {})},
    "mixed": {"re:.*down_proj": ("W4A16_ASYM", IN_32), "re:.*k_proj": ("W8A16", BY_ROW), "Linear": ("FP8_DYNAMIC", {})},
}


@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors_give_the_logits_of_their_makers_reading(case, tmp_path):
    network = compress(tiny_network(**GROUPED), tmp_path, COMPRESSED[case])
    assert_served_as(tmp_path, expected_logits(network, TOKENS))


def test_compressed_tensors_reorders_groups_as_gptq_does(tmp_path):
    """Its `actorder: group`, which its newest versions no longer write: the same codes, less the middle one."""
    _, expected = recorded("gptq-reordered", tmp_path)

    def convert(tensors):
        for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
            codes, zeros, scales, g_idx = (
                tensors.pop(f"{module}.{n}") for n in ("qweight", "qzeros", "scales", "g_idx")
            )
            parts = {"packed": codes.T, "zero_point": zeros.T + 0x11111111, "scale": scales.T, "g_idx": g_idx}
            parts["shape"] = torch.tensor([codes.shape[1], len(g_idx)])
            tensors |= {f"{module}.weight_{name}": part.contiguous() for name, part in parts.items()}

    edit_weights(tmp_path, convert)
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False, "actorder": "group"}
    settings = {"format": "pack-quantized", "config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}
    edit_config(tmp_path, quantization_config={"quant_method": "compressed-tensors", **settings})
    assert_served_as(tmp_path, expected)


def to_fp8(tensors, block, suffix):
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = block or tensors[name].shape[-2:]
        blocks = tensors[name].unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
        scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
        tensors[name] = (blocks / scales).to(FP8).view(tensors[name].shape)
        tensors[name + suffix] = scales.squeeze((-3, -1)) if block else scales.squeeze()


def in_fp8(network, folder, block, **options):
    save(network, folder, **options)
    edit_weights(folder, lambda tensors: to_fp8(tensors, block, "_scale_inv"))
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return folder


def by_transformers(folder):
    return expected_logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), TOKENS)


@pytest.mark.parametrize("block", [[16, 32], None])
def test_fp8_gives_the_logits_of_transformers_reading(block, tmp_path):
    assert_served_as(tmp_path, by_transformers(in_fp8(tiny_network(**GROUPED), tmp_path, block)))


def test_fp8_experts_give_those_logits_stored_singly_or_stacked_and_on_the_fallback(tmp_path, monkeypatch):
    network = tiny_network("qwen3_moe", **GROUPED, **EXPERTS)
    folders = [in_fp8(network, tmp_path / str(each), [32, 32], save_original_format=each) for each in (True, False)]
    expected = by_transformers(folders[0])
    for folder in folders:
        assert_served_as(folder, expected, "model.layers.0.mlp.experts.3.down_proj")
    monkeypatch.setattr("tokenloom.models.families.FAMILIES", {})
    for folder in folders:
        assert_close(logits_of(folder, TOKENS, dtype="float32"), expected)


@pytest.mark.parametrize("activation", ["silu", "relu2"], ids=["decoder", "fallback"])
def test_fp8_beside_hf_quant_config_is_scaled_and_without_that_file_is_refused(activation, tmp_path):
    network = tiny_network(**GROUPED, hidden_act=activation)
    save(network, tmp_path)
    edit_weights(tmp_path, lambda tensors: to_fp8(tensors, None, "_scale"))
    edit_weights(tmp_path, lambda tensors: tensors.update({f"{DOWN}.input_scale": torch.tensor(0.1)}))
    with pytest.raises(StartupError, match=r"_proj\.weight of .* is torch\.float8_e4m3fn"):
        model_of(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    with pytest.raises(StartupError, match="ModelOpt with quant_algo NVFP4_AWQ"):
        model_of(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    stored = load_file(tmp_path / "model.safetensors")
    scaled = {name: each.float() * stored[f"{name}_scale"] for name, each in stored.items() if each.dtype == FP8}
    network.load_state_dict(scaled, strict=False)
    assert_close(logits_of(tmp_path, TOKENS, dtype="float32"), expected_logits(network, TOKENS))


@pytest.mark.parametrize("limit", [7.0, 3.0], ids=["decoder", "fallback"])
def test_gpt_oss_in_mxfp4_gives_the_logits_of_transformers_reading(limit, tmp_path):
    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)

    save(
        tiny_network("gpt_oss", **GROUPED | TINY["gpt_oss"][1] | {"num_hidden_layers": 2}, swiglu_limit=limit), tmp_path
    )
    edit_weights(tmp_path, pack)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    network = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=Mxfp4Config(dequantize=True)
    )
    expected = expected_logits(network.float(), TOKENS)
    if limit == 7:
        assert_served_as(tmp_path, expected, "model.layers.0.mlp.experts.5.gate_up_proj")
    else:
        assert_close(logits_of(tmp_path, TOKENS, dtype="float32"), expected)


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("awq", {"version": "gemv"}, "AWQ with version gemv"),
        ("gptq", {"bits": 5}, "GPTQ with bits 5"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ with checkpoint_format marlin"),
        ("gptq", {"quant_method": "exl3"}, "quant_method exl3"),
        ("gptq", {"bits": 8}, r"_proj\.weight.*shape"),
        ("gptq", {"group_size": 16}, r"_proj\.weight .* shape of its scales"),
        ("awq", {"group_size": 64}, r"_proj\.weight .* shape of its scales"),
        ("awq", {"quant_method": "gptq"}, r"_proj\.weight"),
    ],
)
def test_a_variant_that_is_not_read_or_a_config_that_does_not_fit_is_refused_by_name(case, settings, message, tmp_path):
    edit_config(tmp_path, quantization_config=recorded(case, tmp_path)[0] | settings)
    with pytest.raises(StartupError, match=message):
        model_of(tmp_path)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("qzeros", None, "lacks its .*qzeros"),
        ("g_idx", None, "lacks its .*g_idx"),
        ("g_idx", lambda g_idx: g_idx + 1, "g_idx does not make groups of 32"),
        ("g_idx", lambda g_idx: g_idx[:-1], "shape of its g_idx"),
        ("qweight", lambda codes: codes[:-4], "shape of its scales"),
        ("qweight", lambda codes: codes.long(), "packed in torch.int64"),
        ("qzeros", lambda zeros: zeros[:, :-1], "shape of its zero points"),
        ("scales", lambda scales: scales * torch.inf, "not finite"),
    ],
)
def test_a_matrix_whose_parts_disagree_is_named(part, change, message, tmp_path):
    def edit(tensors):
        tensor = tensors.pop(f"{DOWN}.{part}")
        if change:
            tensors[f"{DOWN}.{part}"] = change(tensor).contiguous()

    recorded("gptq-reordered", tmp_path)
    edit_weights(tmp_path, edit)
    with pytest.raises(StartupError, match=rf"{DOWN}\.weight.*{message}"):
        model_of(tmp_path)
