"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, a few dense layers, and then shared and routed experts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import activation, architecture, gated_mlp, grouped_router, rms
from tokenloom.models.layers import (
    ExpertWeights,
    Layer,
    MixtureOfExperts,
    MultiHeadLatentAttention,
    PredictionHead,
    SelfAttention,
    Sum,
)
from tokenloom.models.reader import Projection
from tokenloom.models.rotary import rotary_of
from tokenloom.models.unsupported import UnsupportedError, require


def deepseek_v3(config: Any) -> Architecture:
    require(config, moe_layer_freq=(1,))
    return _latent(config, [n >= config.first_k_dense_replace for n in range(config.num_hidden_layers)])


def glm4_moe_lite(config: Any) -> Architecture:
    return _latent(config, [config.mlp_layer_types[n] == "sparse" for n in range(config.num_hidden_layers)])


def shared_and_routed_experts(config: Any) -> Sum:
    if not config.n_shared_experts:
        raise UnsupportedError("n_shared_experts 0")
    routed = MixtureOfExperts(
        norm=rms(config, "post_attention_layernorm"),
        router=grouped_router(config, "mlp.gate"),
        experts=ExpertWeights(prefix="mlp.experts", size=config.moe_intermediate_size),
        activation=activation(config.hidden_act),
    )
    return Sum(routed, gated_mlp(config, "mlp.shared_experts", config.n_shared_experts * config.moe_intermediate_size))


def next_layer(config: Any, mixer: SelfAttention | MultiHeadLatentAttention) -> PredictionHead | None:
    """Layers for multi-token prediction are numbered on from the model's own. The first drafts every token."""
    if not (getattr(config, "num_nextn_predict_layers", 0) and config.n_shared_experts):
        return None
    return PredictionHead(
        prefix=f"layers.{config.num_hidden_layers}.",
        token_norm=rms(config, "enorm"),
        hidden_norm=rms(config, "hnorm"),
        combine=Projection("eh_proj", config.hidden_size),
        mixer=mixer,
        feed_forward=shared_and_routed_experts(config),
        final_norm=rms(config, "shared_head.norm"),
    )


def _latent(config: Any, sparse: Sequence[bool]) -> Architecture:
    mixer = MultiHeadLatentAttention(
        norm=rms(config, "input_layernorm"),
        name="self_attn",
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_size=config.kv_lora_rank,
        plain_size=config.qk_nope_head_dim,
        rotary_size=config.qk_rope_head_dim,
        value_size=config.v_head_dim,
        rotary=replace(rotary_of(config), interleaved=bool(config.rope_interleave)),
        scale=(config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5 * _yarn_gain(config.rope_parameters) ** 2,
        bias=config.attention_bias,
        eps=1e-6,  # whatever rms_norm_eps is
    )
    layers = [Layer(mixer, shared_and_routed_experts(config) if each else gated_mlp(config)) for each in sparse]
    return architecture(config, layers, prediction_head=next_layer(config, mixer))


def _yarn_gain(options: dict[str, Any]) -> float:
    """Of whole queries and keys. The rotary table's own gain reaches only the dimensions that turn."""
    if options["rope_type"] == "default" or not options.get("mscale_all_dim"):
        return 1.0
    return float(1 + 0.1 * options["mscale_all_dim"] * math.log(max(1, options["factor"])))
