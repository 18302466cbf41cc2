"""Gemma 1 to 4."""

from tokenloom.models.checkpoints.gguf.conversion import Conversion, mlp_names, norms_plus_one
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, common, layer_types, with_local_rotary

_NAMES = {"ffn_norm": "pre_feedforward_layernorm"}
_GEMMA4_NAMES = {
    **_NAMES,
    **mlp_names("experts.{}", "_exps"),
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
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
}


def _gemma(file: Metadata) -> Options:
    return common(file, "gemma")


def _gemma_attention(file: Metadata, layers_of_27b: int) -> Options:
    """The 27B models scale their queries by another size than a head's, and the file does not say so."""
    width = file.get("embedding_length") // file.get("attention.head_count")
    return {
        "query_pre_attn_scalar": width if file.layers == layers_of_27b else file.head_size,
        "attn_logit_softcapping": file.get("attn_logit_softcapping", None) or None,
        "final_logit_softcapping": file.get("final_logit_softcapping", None) or None,
    }


def _gemma2(file: Metadata) -> Options:
    windows = {"sliding_window": file.get("attention.sliding_window", 4096), "layer_types": layer_types(file, 2)}
    return common(file, "gemma2") | _gemma_attention(file, 46) | windows


def _gemma3(file: Metadata) -> Options:
    options = with_local_rotary(file, common(file, "gemma3_text")) | _gemma_attention(file, 62)
    if window := file.get("attention.sliding_window", 0):
        return options | {"sliding_window": window, "layer_types": layer_types(file, 6)}
    return options | {"layer_types": ["full_attention"] * file.layers}


def _gemma4(file: Metadata) -> Options:
    options, kinds = with_local_rotary(file, common(file, "gemma4_text", uneven=True)), layer_types(file, 6)
    kv_heads, inner = options["num_key_value_heads"], options["intermediate_size"]
    local, full = kinds.index("sliding_attention"), kinds.index("full_attention")
    local_size = file.get("attention.key_length_swa")
    if {file.get(key, local_size) for key in ("attention.value_length_swa", "rope.dimension_count_swa")} != {
        local_size
    }:
        raise ValueError(f"its {file.prefix}rope.dimension_count_swa or value length differs from its key length")
    # The frequencies that are not rotated are divided by a huge number.
    divisors = file.vector("rope_freqs.weight")
    rotated = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1.0) / len(divisors)}
    options["rope_parameters"]["full_attention"] |= rotated
    if file.get("expert_count", 0):
        options |= {"enable_moe_block": True, "num_experts": file.get("expert_count")}
        options |= {"top_k_experts": file.get("expert_used_count")}
        options |= {"moe_intermediate_size": file.get("expert_feed_forward_length")}
    return options | {
        "layer_types": kinds,
        "sliding_window": file.get("attention.sliding_window"),
        "head_dim": local_size,
        "global_head_dim": file.head_size,
        "num_key_value_heads": kv_heads[local],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_k.weight" in file.tensors
        and f"blk.{full}.attn_v.weight" not in file.tensors,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        # The file does not say so, but only the small models, which have such inputs, read pictures causally.
        "use_bidirectional_attention": None if file.get("embedding_length_per_layer_input", 0) else "vision",
        "vocab_size_per_layer_input": file.tensors.get(
            "per_layer_token_embd.weight", file.tensors["token_embd.weight"]
        ).shape[0],
        "final_logit_softcapping": file.get("final_logit_softcapping", None) or None,
    }


GEMMA = Conversion(_gemma, undo=[norms_plus_one])
GEMMA2 = Conversion(_gemma2, _NAMES, [norms_plus_one])
GEMMA3 = Conversion(_gemma3, _NAMES, [norms_plus_one])
GEMMA4 = Conversion(_gemma4, _GEMMA4_NAMES)
