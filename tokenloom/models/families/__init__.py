"""One file for each family of models. Each reads a transformers config, and lists the model's layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families import (
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_neox,
    gpt_oss,
    gptj,
    granite,
    lfm2,
    llama,
    llama4,
    minimax,
    mistral,
    nemotron,
    olmo,
    phi,
    phi3,
    qwen,
    qwen3_next,
    smollm3,
)
from tokenloom.models.unsupported import UnsupportedError, require

# By transformers' model type.
FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4,
    "glm4": glm.glm4,
    "glm4_moe": glm.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "gpt2": gpt2.gpt2,
    "gpt_neox": gpt_neox.gpt_neox,
    "gpt_oss": gpt_oss.gpt_oss,
    "gptj": gptj.gptj,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite_hybrid,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "llama": llama.llama,
    "llama4_text": llama4.llama4,
    "minimax_m2": minimax.minimax_m2,
    "ministral": mistral.ministral,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "nemotron_h": nemotron.nemotron_h,
    "olmo2": olmo.olmo2,
    "olmo3": olmo.olmo3,
    "phi": phi.phi,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl_text": qwen.qwen2_5_vl,
    "qwen2_moe": qwen.qwen2_moe,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen3_next.qwen3_5_moe,
    "qwen3_5_text": qwen3_next.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_next.qwen3_next,
    "qwen3_vl_moe_text": qwen.qwen3_vl_moe,
    "qwen3_vl_text": qwen.qwen3_vl,
    "smollm3": smollm3.smollm3,
}

# Multimodal models that treat text just as their language model does. Not all do: PaliGemma reads a prompt both ways.
MULTIMODAL = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "idefics3",
    "internvl",
    "lfm2_vl",
    "llama4",
    "llava",
    "llava_next",
    "mistral3",
    "qwen2_5_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "smolvlm",
)
_OTHER_MODALITIES = (
    r"(^|\.)(vision_tower|visual|multi_modal_projector|connector|embed_vision|image_newline|audio_tower|embed_audio)\b"
)


def describe(config: Any) -> Architecture:
    """Read a transformers config, or say which of its options the decoder lacks."""
    if config.model_type in MULTIMODAL:
        return _language_model(config)
    if config.model_type not in FAMILIES or not type(config).__module__.startswith("transformers.models."):
        raise UnsupportedError(f"model_type {config.model_type}")
    require(config, add_cross_attention=(False,), is_causal=(True,))
    if getattr(config, "quantization_config", None) is not None:
        raise UnsupportedError("quantization_config")
    return FAMILIES[config.model_type](config)


def _language_model(config: Any) -> Architecture:
    if getattr(config, "quantization_config", None) is not None:
        raise UnsupportedError("quantization_config")
    text = describe(config.text_config)
    assert text.head
    tied = text.head.tied or getattr(config, "tie_word_embeddings", False)
    deep = getattr(config.vision_config, "deepstack_visual_indexes", ()) if "qwen3_vl" in config.model_type else ()
    if len(deep) >= len(text.layers):
        raise UnsupportedError(f"deepstack_visual_indexes {deep}")
    return replace(
        text,
        deep_inputs=len(deep),
        roots=("model.language_model.", "language_model.model.", "language_model.", "model.text_model.", *text.roots),
        head=replace(text.head, names=("lm_head", "language_model.lm_head"), tied=tied),
        unread=(*text.unread, _OTHER_MODALITIES),
    )
