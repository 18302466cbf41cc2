"""Llama 4: rotary attention within fixed chunks, global layers without positions, and one routed expert a token."""

from dataclasses import replace
from typing import Any

import numpy as np

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import activation, architecture, attention, gated_mlp, layer_types, rms
from tokenloom.models.layers import ExpertWeights, Layer, MixtureOfExperts, Router, Sum
from tokenloom.models.reader import Projection
from tokenloom.models.rotary import rotary_of
from tokenloom.models.unsupported import UnsupportedError


def llama4(config: Any) -> Architecture:
    rotating = attention(config, bias=config.attention_bias, rotary=replace(rotary_of(config), interleaved=True))
    still = replace(rotating, rotary=None)
    if config.use_qk_norm:
        # It comes after the rotation, which is the same as before it if that keeps a head's length.
        if rotating.rotary and rotating.rotary.gain != 1:
            raise UnsupportedError(f"use_qk_norm with rope_type {config.rope_parameters['rope_type']}")
        rotating = replace(rotating, query_norm=rms(config, None), key_norm=rms(config, None))
    if config.attn_temperature_tuning:
        growth, floor = config.attn_scale, config.floor_scale
        still = replace(still, query_scales=lambda count: 1 + growth * np.log1p((np.arange(count) + 1) // floor))
    experts, mlp, layers = _experts(config), gated_mlp(config, "feed_forward", config.intermediate_size_mlp), []
    for n, kind in enumerate(layer_types(config, "full_attention", "chunked_attention")):
        mixer = rotating if config.no_rope_layers[n] else still
        if kind == "chunked_attention":
            mixer = replace(mixer, window=config.attention_chunk_size, chunked=True)
        layers.append(Layer(mixer, experts if n in config.moe_layers else mlp))
    return architecture(config, layers)


def _experts(config: Any) -> Sum:
    router = Router(
        logits=Projection("feed_forward.router", config.num_local_experts),
        top_k=config.num_experts_per_tok,
        scores="sigmoid",
        normalize=False,
        weighs_inputs=True,
    )
    routed = MixtureOfExperts(
        norm=rms(config, "post_attention_layernorm"),
        router=router,
        experts=ExpertWeights(prefix="feed_forward.experts", size=config.intermediate_size, transposed=True),
        activation=activation(config.hidden_act),
    )
    return Sum(routed, gated_mlp(config, "feed_forward.shared_expert"))
