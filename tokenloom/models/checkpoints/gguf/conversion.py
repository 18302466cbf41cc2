"""How to go back from what llama.cpp's converter writes, and the names and steps that many architectures share."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options
from tokenloom.models.checkpoints.stored import StoredTensor

Names = dict[str, str]
Tensors = dict[str, StoredTensor]


def mlp_names(
    prefix: str, kind: str = "", gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> Names:
    """`kind` is "_shexp" for a shared expert and "_exps" for routed ones."""
    return {f"ffn_{part}{kind}": f"{prefix}.{name}" for part, name in {"gate": gate, "up": up, "down": down}.items()}


# From llama.cpp's names to transformers'. A key with a suffix stands for that one tensor, and a key without for a
# module's weight and bias. A name with {} stands for experts that the file stacks.
LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **mlp_names("mlp"),
    **mlp_names("mlp.experts.{}", "_exps"),
    **mlp_names("mlp.shared_expert", "_shexp"),
}
MIXTRAL_NAMES = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    **mlp_names("block_sparse_moe.experts.{}", "_exps", "w1", "w3", "w2"),
}
DEEPSEEK_NAMES = {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias", **mlp_names("mlp.shared_experts", "_shexp")}
# The copies of the token table and of the matrix for logits that such a layer may have are not read.
PREDICTION_NAMES = {f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm")} | {
    "nextn.shared_head_norm": "shared_head.norm"
}


def mamba_names(prefix: str) -> Names:
    parts = {"in": "in_proj", "conv1d": "conv1d", "dt.bias": "dt_bias", "a": "A_log", "d": "D", "norm": "norm"}
    return {f"ssm_{part}": f"{prefix}.{name}" for part, name in (parts | {"out": "out_proj"}).items()}


@dataclass(frozen=True)
class Conversion:
    options: Callable[[Metadata], Options]  # of transformers' config
    names: Mapping[str, str] = field(default_factory=dict)  # where they differ from Llama's
    undo: Sequence[Callable[[Tensors, Any], None]] = ()  # each takes the renamed tensors and the config
    layers: str = "model.layers"
    predicts: bool = False  # the family can draft with the first layer for multi-token prediction


def matching(tensors: Tensors, pattern: str) -> list[tuple[str, StoredTensor]]:
    return [(name, stored) for name, stored in tensors.items() if re.search(pattern, name)]


def changed(stored: StoredTensor, change: Callable[[Tensor], Tensor]) -> StoredTensor:
    return replace(stored, dtype=stored.dtype or torch.float32, read=lambda: change(stored.dense()))


def reshaped(stored: StoredTensor, *shape: int) -> StoredTensor:
    return replace(changed(stored, lambda tensor: tensor.reshape(shape)), shape=shape)


def row_numbers(name: str, stored: StoredTensor, unit: int) -> Tensor:
    if stored.shape[0] % unit:
        raise ValueError(f"{name} has {stored.shape[0]} rows, and its heads need a multiple of {unit}")
    return torch.arange(stored.shape[0])


def paired_rotary(tensors: Tensors, config: Any) -> None:
    """llama.cpp rotates a head's dimensions (0, 1), (2, 3) and so on, where transformers takes (i, i + half)."""
    for name, stored in matching(tensors, r"\.[qk]_proj\."):
        rows = row_numbers(name, stored, config.head_dim).view(-1, config.head_dim // 2, 2)
        tensors[name] = stored.rows(rows.transpose(1, 2).flatten())


def norms_plus_one(tensors: Tensors, config: Any) -> None:
    for name, stored in matching(tensors, r"(?<!linear_attn\.)norm\.weight$"):
        tensors[name] = changed(stored, lambda weight: weight.float() - 1)


def flat_convolutions(tensors: Tensors, config: Any) -> None:
    for name, stored in matching(tensors, r"\.conv(1d)?\.weight$"):
        tensors[name] = reshaped(stored, stored.shape[0], 1, stored.shape[-1])


def decay_rates(tensors: Tensors, config: Any) -> None:
    """The file has -exp(A_log)."""
    for name, stored in matching(tensors, r"\.A_log$"):
        tensors[name] = changed(reshaped(stored, stored.count), lambda rate: (-rate).log())


def mamba_shapes(tensors: Tensors, config: Any) -> None:
    """The file shapes D and the norm's weight to be broadcast."""
    flat_convolutions(tensors, config)
    decay_rates(tensors, config)
    for name, stored in matching(tensors, r"\.(mamba|mixer)\.(D|norm\.weight)$"):
        tensors[name] = reshaped(stored, stored.count)
