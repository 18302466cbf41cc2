"""LFM2, dense and with experts."""

from tokenloom.models.checkpoints.gguf.conversion import Conversion, flat_convolutions, mlp_names
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, common, experts, require_sigmoid

_NAMES = {
    "token_embd_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
    "ffn_norm": "ffn_norm",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **mlp_names("feed_forward", "", "w1", "w3", "w2"),
    **mlp_names("feed_forward.experts.{}", "_exps", "w1", "w3", "w2"),
}


def _convolutions(file: Metadata, model_type: str) -> Options:
    options = common(file, model_type)
    return options | {
        "norm_eps": options["rms_norm_eps"],
        "conv_L_cache": file.get("shortconv.l_cache"),
        "conv_bias": file.has("shortconv.conv.bias"),
        "layer_types": ["full_attention" if heads else "conv" for heads in file.listed("attention.head_count_kv")],
    }


def _lfm2(file: Metadata) -> Options:
    return _convolutions(file, "lfm2") | {"block_auto_adjust_ff_dim": False}


def _lfm2_moe(file: Metadata) -> Options:
    require_sigmoid(file)
    return (
        _convolutions(file, "lfm2_moe")
        | experts(file, "num_experts")
        | {
            "moe_intermediate_size": file.get("expert_feed_forward_length"),
            "num_dense_layers": file.get("leading_dense_block_count", 0),
            "use_expert_bias": file.has("exp_probs_b.bias"),
            "routed_scaling_factor": file.get("expert_weights_scale", 0) or 1.0,
        }
    )


LFM2 = Conversion(_lfm2, _NAMES, [flat_convolutions])
LFM2_MOE = Conversion(_lfm2_moe, _NAMES, [flat_convolutions])
