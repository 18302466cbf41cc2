"""Mistral and its kin: Llama with sliding windows, and in Mixtral with experts."""

from dataclasses import replace
from typing import Any

import numpy as np

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import (
    activation,
    architecture,
    attention,
    gated_mlp,
    rms,
    windows,
)
from tokenloom.models.layers import (
    ExpertWeights,
    Layer,
    MixtureOfExperts,
    Router,
    SelfAttention,
)
from tokenloom.models.reader import Projection
from tokenloom.models.rotary import rotary_of
from tokenloom.models.unsupported import UnsupportedError


def mistral(config: Any) -> Architecture:
    return architecture(config, [Layer(_attention(config), gated_mlp(config))] * config.num_hidden_layers)


def ministral(config: Any) -> Architecture:
    """Layers with a window take turns with layers without."""
    mixer = _attention(config)
    return architecture(config, [Layer(replace(mixer, window=size), gated_mlp(config)) for size in windows(config)])


def ministral3(config: Any) -> Architecture:
    """Past the length that it was first trained at, queries grow with the logarithm of their position."""
    beta, trained = (
        config.rope_parameters.get(key) for key in ("llama_4_scaling_beta", "original_max_position_embeddings")
    )
    if beta is None or not trained:
        raise UnsupportedError("rope_parameters without llama_4_scaling_beta and original_max_position_embeddings")

    mixer = replace(_attention(config), query_scales=lambda count: 1 + beta * np.log1p(np.arange(count) // trained))
    return architecture(config, [Layer(mixer, gated_mlp(config))] * config.num_hidden_layers)


def mixtral(config: Any) -> Architecture:
    experts = MixtureOfExperts(
        norm=rms(config, "post_attention_layernorm"),
        router=Router(
            logits=Projection("block_sparse_moe.gate", config.num_local_experts), top_k=config.num_experts_per_tok
        ),
        experts=ExpertWeights(
            prefix="block_sparse_moe.experts", size=config.intermediate_size, names=("w1", "w3", "w2")
        ),
        activation=activation(config.hidden_act),
    )
    return architecture(config, [Layer(_attention(config), experts)] * config.num_hidden_layers)


def _attention(config: Any) -> SelfAttention:
    return attention(config, rotary=rotary_of(config), window=config.sliding_window or 0)
