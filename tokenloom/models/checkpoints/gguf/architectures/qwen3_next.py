"""Qwen3-Next and Qwen3.5, with Gated DeltaNet in most layers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenloom.kernels.weights import Weight
from tokenloom.models.checkpoints.gguf.architectures.qwen import flat_shared_gates, qwen_experts, with_axes
from tokenloom.models.checkpoints.gguf.conversion import (
    Conversion,
    Tensors,
    decay_rates,
    flat_convolutions,
    matching,
    norms_plus_one,
    row_numbers,
)
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, common
from tokenloom.models.checkpoints.stored import StoredTensor

_NAMES = {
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
_PREDICTION_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head.norm": "norm",
}


def _qwen_hybrid(file: Metadata, model_type: str) -> Options:
    period = file.get("full_attention_interval", 4)
    recurrent = file.for_each_layer("attention.recurrent_layers", [(i + 1) % period for i in range(file.layers)])
    options = with_axes(file, common(file, model_type))
    options["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return options | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[: file.layers]],
        "linear_conv_kernel_dim": file.get("ssm.conv_kernel"),
        "linear_key_head_dim": file.get("ssm.state_size"),
        "linear_num_key_heads": file.get("ssm.group_count"),
        "linear_num_value_heads": file.get("ssm.time_step_rank"),
        "linear_value_head_dim": file.get("ssm.inner_size") // file.get("ssm.time_step_rank"),
    }


def _qwen3_next(file: Metadata) -> Options:
    """Newer files split the fused projections, and that is all that sets Qwen3.5's layers apart."""
    model_type = "qwen3_next" if "blk.0.ssm_in.weight" in file.tensors else "qwen3_5_moe_text"
    return _qwen_hybrid(file, model_type) | qwen_experts(file, shared=True)


def _qwen3_5(file: Metadata) -> Options:
    return _qwen_hybrid(file, "qwen3_5_text")


def _qwen3_5_moe(file: Metadata) -> Options:
    return _qwen_hybrid(file, "qwen3_5_moe_text") | qwen_experts(file, shared=True)


def _fused_b_and_a(tensors: Tensors, config: Any) -> None:
    """Newer files of Qwen3-Next still fuse these: b, then a, for the value heads of each key head in turn."""
    if config.model_type == "qwen3_next":
        return
    heads = config.linear_num_key_heads
    for name, both in matching(tensors, r"\.in_proj_ba\.weight$"):
        del tensors[name]
        for part, rows in zip("ba", row_numbers(name, both, 2 * heads).view(heads, 2, -1).unbind(1), strict=True):
            tensors[name.replace("in_proj_ba", f"in_proj_{part}")] = both.rows(rows.flatten())


def _tiled_value_heads(tensors: Tensors, config: Any) -> None:
    """For Qwen3.5 the file has the first value head of every key head, then the second of each, and so on."""
    for name, stored in matching(tensors, r"\.linear_attn\.(?!norm)"):
        tensors[name] = _by_key_head(name, stored, config)


def _by_key_head(name: str, stored: StoredTensor, config: Any) -> StoredTensor:
    part = name.partition(".linear_attn.")[2].removesuffix(".weight")
    size = 1 if part in ("A_log", "dt_bias", "in_proj_a", "in_proj_b") else config.linear_value_head_dim
    values = torch.arange(config.linear_num_value_heads * size).view(-1, config.linear_num_key_heads, size)
    order = values.transpose(0, 1).flatten()
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim if part in ("in_proj_qkv", "conv1d") else 0
    if stored.shape[part == "out_proj"] != keys + len(order):
        raise ValueError(f"the shape {stored.shape} of {name} does not fit its ssm settings")
    if part == "out_proj":
        return replace(stored, read=lambda: _columns(stored.read(), order))
    return stored.rows(torch.cat([torch.arange(keys), keys + order]))


def _columns(weight: Weight, order: Tensor) -> Weight:
    """Reorder the inputs. Those of a quantized weight stay in their blocks, and the kernels reorder each row."""
    return weight[:, order] if isinstance(weight, Tensor) else replace(weight, order=order.argsort())


def _prediction_layer_apart(tensors: Tensors, config: Any) -> None:
    """The file numbers it on from the model's own layers, under DeepSeek's names."""
    prefix = f"model.layers.{config.num_hidden_layers}."
    for name in [name for name in tensors if name.startswith(prefix)]:
        module, _, suffix = name.removeprefix(prefix).rpartition(".")
        tensors[f"mtp.{_PREDICTION_NAMES.get(module, f'layers.0.{module}')}.{suffix}"] = tensors.pop(name)


_UNDO = (norms_plus_one, flat_shared_gates, flat_convolutions, decay_rates, _prediction_layer_apart)
QWEN3_NEXT = Conversion(_qwen3_next, _NAMES, [*_UNDO, _fused_b_and_a], predicts=True)
QWEN3_5 = Conversion(_qwen3_5, _NAMES, [*_UNDO, _tiled_value_heads], predicts=True)
QWEN3_5_MOE = Conversion(_qwen3_5_moe, _NAMES, [*_UNDO, _tiled_value_heads], predicts=True)
