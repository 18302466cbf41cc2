"""From llama.cpp's tensors to transformers': its names, and the inverse of each change that its converter makes."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenloom.kernels.weights import QuantizedWeight, Weight
from tokenloom.models.checkpoints.gguf.file import GgufTensor
from tokenloom.models.checkpoints.stored import StoredTensor

_MODEL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# A key with a suffix stands for that one tensor, and a key without for a module's weight and bias.
# A name with {} stands for experts that the file stacks.
_LLAMA = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}


def _experts(prefix: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> dict[str, str]:
    parts = {"gate": gate, "up": up, "down": down}
    return {f"ffn_{part}_exps": f"{prefix}.{{}}.{name}" for part, name in parts.items()}


_MIXTRAL = {"ffn_gate_inp": "block_sparse_moe.gate", **_experts("block_sparse_moe.experts", "w1", "w3", "w2")}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_DELTA_RULE = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_LAYERS: dict[str, dict[str, str]] = {  # where a model type differs from Llama
    "mixtral": _MIXTRAL,
    "phimoe": _MIXTRAL,
    "granitemoe": {"ffn_gate_inp": "block_sparse_moe.router.layer", **_experts("block_sparse_moe.experts")},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": {
        **_GEMMA,
        **_experts("experts"),
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
    "phi": {"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "qwen3_next": _DELTA_RULE,
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_5_moe_text": _DELTA_RULE,
    "gpt_oss": {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"},
}
_PAIRED_ROTARY = ("llama", "mistral3", "smollm3", "granite", "granitemoe")  # architectures
_NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe")
_IN_CONFIG = ("rope_factors_long.weight", "rope_factors_short.weight")


def rename_tensors(
    tensors: Mapping[str, GgufTensor], metadata: Mapping[str, Any], config: Any
) -> dict[str, StoredTensor]:
    """A tensor that is not known keeps its name, so that it is refused as unread."""
    architecture = metadata["general.architecture"]
    in_config = {*_IN_CONFIG}
    if architecture == "gemma4" or hasattr(config, "rope_frequency_divisors"):
        in_config.add("rope_freqs.weight")
    prediction_layers = range(config.num_hidden_layers, metadata[f"{architecture}.block_count"])
    renamed = {
        new: stored
        for name, tensor in tensors.items()
        if name not in in_config and not any(name.startswith(f"blk.{layer}.") for layer in prediction_layers)
        for new, stored in _rename(name, tensor, config)
    }
    for name, stored in renamed.items():
        if architecture in _PAIRED_ROTARY and re.search(r"\.[qk]_proj\.", name):
            # llama.cpp rotates a head's dimensions (0, 1), (2, 3) and so on, where transformers takes (i, i + half).
            rows = _row_numbers(name, stored, config.head_dim).view(-1, config.head_dim // 2, 2)
            renamed[name] = stored.rows(rows.transpose(1, 2).flatten())
        elif architecture in _NORMS_PLUS_ONE and re.search(r"(?<!linear_attn\.)norm\.weight$", name):
            renamed[name] = _changed(stored, lambda weight: weight.float() - 1)
        elif name.endswith(".shared_expert_gate.weight"):
            renamed[name] = _reshaped(stored, (1, stored.count))
        elif ".linear_attn." in name:
            renamed[name] = _delta_rule_tensor(name, stored, config, tiled=architecture != "qwen3next")
    return renamed


def _rename(name: str, tensor: GgufTensor, config: Any) -> Iterator[tuple[str, StoredTensor]]:
    layer = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
    if layer:
        names = _LLAMA | _experts("mlp.experts") | _LAYERS.get(config.model_type, {})
        prefix, key = f"model.layers.{layer[1]}.", layer[2]
    else:
        names = _MODEL | ({"output_norm": "model.final_layernorm"} if config.model_type == "phi" else {})
        prefix, key = "", name
    module, _, suffix = key.rpartition(".")
    if key == "ffn_gate_up_exps.weight":
        for number in range(tensor.shape[0]):
            both = tensor.expert(number).stored()
            for part, rows in zip(("gate", "up"), torch.arange(both.shape[0]).chunk(2), strict=True):
                yield f"{prefix}{names[f'ffn_{part}_exps'].format(number)}.weight", both.rows(rows)
    elif key == "attn_qkv." + suffix and module not in names:
        keys = config.num_key_value_heads * config.head_dim
        sizes = [tensor.shape[0] - 2 * keys, keys, keys]
        for part, rows in zip("qkv", torch.arange(tensor.shape[0]).split(sizes), strict=True):
            yield f"{prefix}self_attn.{part}_proj.{suffix}", tensor.stored().rows(rows)
    elif key == "ssm_ba.weight" and config.model_type != "qwen3_next":
        # b, then a, for the value heads of each key head in turn
        both, heads = tensor.stored(), config.linear_num_key_heads
        for part, rows in zip("ba", _row_numbers(name, both, 2 * heads).view(heads, 2, -1).unbind(1), strict=True):
            yield f"{prefix}linear_attn.in_proj_{part}.weight", both.rows(rows.flatten())
    elif single := re.fullmatch(r"(ffn_\w+)\.(\d+)", module):  # early Mixtral files do not stack their experts
        yield f"{prefix}{names[f'{single[1]}_exps'].format(single[2])}.{suffix}", tensor.stored()
    elif key in names:
        yield prefix + names[key], tensor.stored()
    elif module not in names:
        yield name, tensor.stored()
    elif "{}" in names[module]:
        for number in range(tensor.shape[0]):
            yield f"{prefix}{names[module].format(number)}.{suffix}", tensor.expert(number).stored()
    else:
        yield f"{prefix}{names[module]}.{suffix}", tensor.stored()


def _delta_rule_tensor(name: str, stored: StoredTensor, config: Any, *, tiled: bool) -> StoredTensor:
    part = name.partition(".linear_attn.")[2].removesuffix(".weight")
    if part == "A_log":
        stored = _changed(stored, lambda rate: (-rate).log())
    elif part == "conv1d":
        stored = _reshaped(stored, (stored.shape[0], 1, stored.shape[1]))
    if not tiled or part == "norm":
        return stored
    # For Qwen3.5 the file has the first value head of every key head, then the second of each, and so on.
    size = 1 if part in ("A_log", "dt_bias", "in_proj_a", "in_proj_b") else config.linear_value_head_dim
    values = torch.arange(config.linear_num_value_heads * size).view(-1, config.linear_num_key_heads, size)
    order = values.transpose(0, 1).flatten()
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim if part in ("in_proj_qkv", "conv1d") else 0
    if stored.shape[part == "out_proj"] != keys + len(order):
        raise ValueError(f"the shape {stored.shape} of {name} does not fit its ssm settings")
    if part == "out_proj":
        return replace(stored, read=lambda: _columns(stored.read(), order, size))
    return stored.rows(torch.cat([torch.arange(keys), keys + order]))


def _columns(weight: Weight, order: Tensor, run: int) -> Weight:
    """Reorder the inputs, which move in runs."""
    if not isinstance(weight, QuantizedWeight):
        return weight[:, order]
    if run % weight.group:
        return replace(weight, order=order.argsort())
    groups = order[:: weight.group] // weight.group
    offsets = None if weight.offsets is None else weight.offsets[:, groups]
    moved = replace(weight, codes=weight.codes[:, order], scales=weight.scales[:, groups], offsets=offsets)
    return replace(moved, scale_factors=None, offset_factors=None)  # a superblock's groups are no longer neighbours


def _row_numbers(name: str, stored: StoredTensor, unit: int) -> Tensor:
    if stored.shape[0] % unit:
        raise ValueError(f"{name} has {stored.shape[0]} rows, and its heads need a multiple of {unit}")
    return torch.arange(stored.shape[0])


def _changed(stored: StoredTensor, change: Callable[[Tensor], Tensor]) -> StoredTensor:
    return replace(stored, dtype=stored.dtype or torch.float32, read=lambda: change(stored.dense()))


def _reshaped(stored: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    return replace(_changed(stored, lambda tensor: tensor.reshape(shape)), shape=shape)
