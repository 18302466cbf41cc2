"""Qwen2 and Qwen3, dense and with experts."""

from typing import Any

from tokenloom.models.checkpoints.gguf.conversion import Conversion, Tensors, matching, reshaped
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, biases, common, experts


def _qwen2(file: Metadata) -> Options:
    return common(file, "qwen2")


def _qwen3(file: Metadata) -> Options:
    return common(file, "qwen3") | {"attention_bias": biases(file)["attention_bias"]}


def qwen_experts(file: Metadata, *, shared: bool, normalize: bool = True) -> Options:
    def width(tensor: str) -> int:
        """Older files do not state it."""
        return file.tensors[f"blk.0.ffn_down_{tensor}.weight"].shape[-1]

    options = experts(file, "num_experts") | {"moe_intermediate_size": width("exps"), "norm_topk_prob": normalize}
    return options | ({"shared_expert_intermediate_size": width("shexp")} if shared else {})


def _qwen2_moe(file: Metadata) -> Options:
    return common(file, "qwen2_moe") | qwen_experts(file, shared=True, normalize=False)


def _qwen3_moe(file: Metadata) -> Options:
    return common(file, "qwen3_moe") | qwen_experts(file, shared=False)


def flat_shared_gates(tensors: Tensors, config: Any) -> None:
    for name, stored in matching(tensors, r"\.shared_expert_gate\.weight$"):
        tensors[name] = reshaped(stored, 1, stored.count)


QWEN2 = Conversion(_qwen2)
QWEN2_MOE = Conversion(_qwen2_moe, undo=[flat_shared_gates])
QWEN3 = Conversion(_qwen3)
QWEN3_MOE = Conversion(_qwen3_moe)
