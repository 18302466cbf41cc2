"""Granite."""

from tokenloom.models.checkpoints.gguf.conversion import Conversion, mlp_names, paired_rotary
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, biases, common, experts


def _granite(file: Metadata) -> Options:
    if not file.get("rope.scaling.finetuned", True):
        raise ValueError(f"it turns rotary positions off with {file.prefix}rope.scaling.finetuned")
    options = common(file, "granitemoe") | experts(file) if file.get("expert_count", 0) else common(file, "granite")
    multipliers = {
        "attention_multiplier": file.get("attention.scale", 0) or file.head_size**-0.5,
        "embedding_multiplier": file.get("embedding_scale", 0) or 1.0,
        "residual_multiplier": file.get("residual_scale", 0) or 1.0,
        "logits_scaling": file.get("logit_scale", 0) or 1.0,
    }
    return options | biases(file) | multipliers


_NAMES = {"ffn_gate_inp": "block_sparse_moe.router.layer", **mlp_names("block_sparse_moe.experts.{}", "_exps")}
GRANITE = Conversion(_granite, _NAMES, [paired_rotary])
