"""Granite, and Granite 4 H with its Mamba-2 layers."""

from tokenloom.models.checkpoints.gguf.conversion import Conversion, mamba_names, mamba_shapes, mlp_names, paired_rotary
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, biases, common, experts


def _granite(file: Metadata) -> Options:
    if file.has("ffn_up_shexp.weight"):  # Granite 4 with experts, and no Mamba-2 layers
        return _granite_4(file) | {"mamba_n_heads": 1}
    if not file.get("rope.scaling.finetuned", True):
        raise ValueError(f"it turns rotary positions off with {file.prefix}rope.scaling.finetuned")
    options = common(file, "granitemoe") | experts(file) if file.get("expert_count", 0) else common(file, "granite")
    return options | biases(file) | _multipliers(file)


def _granite_4(file: Metadata) -> Options:
    options = common(file, "granitemoehybrid") | biases(file) | _multipliers(file)
    options |= experts(file) if file.get("expert_count", 0) else {"num_local_experts": 0, "num_experts_per_tok": 0}
    shared = file.get("expert_shared_feed_forward_length") if file.has("ffn_up_shexp.weight") else 0
    return options | {
        "layer_types": ["attention" if heads else "mamba" for heads in file.listed("attention.head_count_kv")],
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned", True) else "nope",
        "shared_intermediate_size": shared or options["intermediate_size"],
        "split_shared_mlp": True,
    }


def _granite_hybrid(file: Metadata) -> Options:
    return _granite_4(file) | {
        "mamba_n_heads": file.get("ssm.time_step_rank"),
        "mamba_n_groups": file.get("ssm.group_count"),
        "mamba_d_state": file.get("ssm.state_size"),
        "mamba_d_conv": file.get("ssm.conv_kernel"),
        "mamba_expand": file.get("ssm.inner_size") // file.get("embedding_length"),
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_proj_bias": file.has("ssm_in.bias"),
    }


def _multipliers(file: Metadata) -> Options:
    return {
        "attention_multiplier": file.get("attention.scale", 0) or file.head_size**-0.5,
        "embedding_multiplier": file.get("embedding_scale", 0) or 1.0,
        "residual_multiplier": file.get("residual_scale", 0) or 1.0,
        "logits_scaling": file.get("logit_scale", 0) or 1.0,
    }


_NAMES = {"ffn_gate_inp": "block_sparse_moe.router.layer", **mlp_names("block_sparse_moe.experts.{}", "_exps")}
_NAMES |= mlp_names("shared_mlp", "_shexp")
GRANITE = Conversion(_granite, _NAMES, [paired_rotary])
_HYBRID_NAMES = _NAMES | mamba_names("mamba") | mlp_names("shared_mlp")
GRANITE_HYBRID = Conversion(_granite_hybrid, _HYBRID_NAMES, [paired_rotary, mamba_shapes])
