"""DeepSeek-V3, and the models that llama.cpp files under its name: Kimi K2 and GLM-4.7-Flash."""

from typing import Any

from tokenloom.models.checkpoints.gguf.conversion import DEEPSEEK_NAMES, Conversion, Tensors, matching
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, common, prediction_layers, sigmoid_experts

_NAMES = {
    **DEEPSEEK_NAMES,
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}


def _deepseek(file: Metadata) -> Options:
    rotated = file.get("rope.dimension_count")
    options = common(file, "deepseek_v3", head_size=rotated) | sigmoid_experts(file) | prediction_layers(file)
    rotary = options["rope_parameters"]
    if "mscale_all_dim" in rotary:  # the file has a tenth of it, and no mscale, which DeepSeek sets to the same
        rotary["mscale"] = rotary["mscale_all_dim"] = round(10 * rotary["mscale_all_dim"], 6)
    # Newer files describe one wide key head, and keep the true heads' sizes apart.
    key_size, value_size = (
        file.get(f"attention.{part}_length_mla", file.get(f"attention.{part}_length")) for part in ("key", "value")
    )
    return options | {
        "num_key_value_heads": options["num_attention_heads"],
        "q_lora_rank": file.get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": file.get("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_size - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": value_size,
        "attention_bias": file.has("attn_kv_a_mqa.bias"),
    }


def _one_form_of_up_projections(tensors: Tensors, config: Any) -> None:
    """Some files hold kv_b_proj both whole and cut in two."""
    for name, _ in matching(tensors, r"\.k_b_proj\.weight$"):
        tensors.pop(name.replace("k_b_proj", "kv_b_proj"), None)


DEEPSEEK = Conversion(_deepseek, _NAMES, [_one_form_of_up_projections], predicts=True)
