"""Quantize and save a tiny random model with ModelOpt, AutoRound and bitsandbytes, each by its own public functions.

The logits are those of the weights as that package computes with them, in float32 and with exact activations.

usage, from the repository's root and with those packages installed: python -m tests.data.quantized.export [CASE ...]
"""

import copy
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoRoundConfig, BitsAndBytesConfig

from tests.checkpoints.files import EXPORTED, GROUPED
from tests.models.steps import expected_logits, random_tokens
from tests.tiny import byte_tokenizer, save, tiny_network

LLAMA = partial(tiny_network, **GROUPED)
EXPERTS = partial(tiny_network, "qwen3_moe", **GROUPED, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=32)
CALIBRATION = torch.tensor([random_tokens(32)])


def modelopt(network, folder, preset, **by_module):
    """`by_module` gives other presets to some modules, which makes the export MIXED_PRECISION."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    settings = copy.deepcopy(getattr(mtq, preset))
    for module, other in by_module.items():
        for rule in copy.deepcopy(getattr(mtq, other)["quant_cfg"]):
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                settings["quant_cfg"].append(rule | {"quantizer_name": f"*{module}{rule['quantizer_name']}"})
    settings["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    plain = copy.deepcopy(network)
    network.config.architectures = [type(network).__name__]
    mtq.quantize(network, settings, lambda model: model(CALIBRATION))
    export_hf_checkpoint(network, export_dir=folder)
    saved = load_file(Path(folder, "model.safetensors"))
    weights = {name: modelopt_weight(saved, name) for name in saved if name.endswith(".weight")}
    return type(plain).from_pretrained(None, config=plain.config, state_dict=weights, dtype=torch.float32)


def modelopt_weight(saved, name):
    """ModelOpt runs four-bit floats only on a GPU, and its classes of tensors read them anywhere."""
    from modelopt.torch.quantization import qtensor

    values, scale, overall = saved[name], saved.get(f"{name}_scale"), saved.get(f"{name}_scale_2")
    if scale is None:
        return values
    if values.dtype != torch.uint8:
        kind = qtensor.MXFP8QTensor if scale.dtype == torch.uint8 else qtensor.FP8QTensor
        return kind(values.shape, torch.float32, values).dequantize(
            scale=scale.view(-1, 1) if scale.ndim < 2 else scale
        )
    kind = qtensor.MXFP4QTensor if overall is None else qtensor.NVFP4QTensor
    shape = torch.Size([len(values), 2 * values.shape[1]])
    blocks = {-1: shape[1] // scale.shape[1]}
    return kind(shape, torch.float32, values).dequantize(scale=scale, double_scale=overall, block_sizes=blocks)


def auto_round(network, folder, scheme, export="auto_round", **options):
    from auto_round import AutoRound

    def rounder():
        """It rounds to the nearest, so two of them agree. Saving packs the weights in place."""
        calibration = {"dataset": [CALIBRATION], "seqlen": 32, "nsamples": 1, "batch_size": 1}
        settings = calibration | copy.deepcopy(options)
        return AutoRound(copy.deepcopy(network), byte_tokenizer(), scheme=scheme, iters=0, amp=False, **settings)

    _, saved = rounder().quantize_and_save(folder, format=export)
    if scheme.endswith("A16") and "awq" not in export:  # it can run these on a CPU, and with exact activations
        loaded = AutoModelForCausalLM.from_pretrained(saved, quantization_config=AutoRoundConfig(backend="torch"))
        for name, module in loaded.named_modules():
            if hasattr(module, "qweight"):
                network.set_submodule(name, module.float())
        return network
    weights = {name.replace(".orig_layer", ""): each for name, each in rounder().quantize()[0].state_dict().items()}
    network.load_state_dict({name: weights[name] for name in network.state_dict()})
    return network


def bitsandbytes(network, folder, **options):
    with tempfile.TemporaryDirectory() as original:
        settings = BitsAndBytesConfig(**options)
        loaded = AutoModelForCausalLM.from_pretrained(save(network, original), quantization_config=settings)
    loaded.save_pretrained(folder)
    return loaded.dequantize(torch.float32)


IN_32 = {"group_size": 32}
MIXED_BITS = {"k_proj": {"bits": 8}, "down_proj": {"bits": 2, "group_size": 16}, "up_proj": {"bits": 3}}
CASES = {
    "modelopt-nvfp4": (LLAMA, partial(modelopt, preset="NVFP4_DEFAULT_CFG")),
    "modelopt-mixed": (
        EXPERTS,
        partial(modelopt, preset="W4A16_NVFP4_CFG", self_attn="FP8_DEFAULT_CFG", o_proj="MXFP8_DEFAULT_CFG"),
    ),
    "modelopt-mx": (
        LLAMA,
        partial(modelopt, preset="W4A8_NVFP4_FP8_CFG", mlp="MXFP4_DEFAULT_CFG", o_proj="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    ),
    "auto-round-mixed": (
        LLAMA,
        partial(auto_round, scheme="W4A16", layer_config=MIXED_BITS | {"o_proj": {"bits": 16}}, **IN_32),
    ),
    "auto-round-asymmetric": (LLAMA, partial(auto_round, scheme="W2A16", sym=False, **IN_32)),
    "auto-round-awq": (LLAMA, partial(auto_round, scheme="W4A16", export="auto_round:auto_awq", sym=False, **IN_32)),
    "auto-round-as-gptq": (
        LLAMA,
        partial(auto_round, scheme="W4A16", export="auto_gptq", layer_config=MIXED_BITS, **IN_32),
    ),
    "auto-round-nvfp4": (LLAMA, partial(auto_round, scheme="NVFP4")),
    "auto-round-mx": (LLAMA, partial(auto_round, scheme="MXFP4", layer_config={"k_proj": "MXFP8"})),
    "auto-round-fp8": (LLAMA, partial(auto_round, scheme="FP8_STATIC")),
    "bitsandbytes-nf4": (
        LLAMA,
        partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    ),
    "bitsandbytes-fp4": (LLAMA, partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_storage="bfloat16")),
    "bitsandbytes-int8": (LLAMA, partial(bitsandbytes, load_in_8bit=True)),
}


def record(case):
    make, export = CASES[case]
    network = make()
    for parameter in network.parameters():
        parameter.data = (parameter.data * 128).round().div(128)  # so that either 16-bit type holds them
    with tempfile.TemporaryDirectory() as folder:
        logits = expected_logits(export(network, folder), random_tokens(20))[-2:].clone()
        tensors = {name: each for path in Path(folder).rglob("*.safetensors") for name, each in load_file(path).items()}
        files = [path for name in ("config.json", "hf_quant_config.json") for path in Path(folder).rglob(name)]
        texts = {path.name: json.dumps(json.loads(path.read_text())) for path in files}
        save_file(tensors | {"logits": logits}, EXPORTED / f"{case}.safetensors", texts)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        record(case)
