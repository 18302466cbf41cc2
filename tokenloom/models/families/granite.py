"""Granite: Llama with multipliers on the embedding, the attention scores, each residual branch and the logits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenloom.models.architecture import Architecture, Head
from tokenloom.models.families.common import (
    activation,
    architecture,
    attention,
    fused_gate_and_up,
    gated_mlp,
    layer_types,
    rms,
)
from tokenloom.models.layers import (
    ExpertWeights,
    Layer,
    Mamba2,
    MixtureOfExperts,
    Router,
    Sum,
)
from tokenloom.models.layers.part import Part
from tokenloom.models.reader import Projection
from tokenloom.models.rotary import Rotary, rotary_of


def granite(config: Any) -> Architecture:
    mlp = gated_mlp(config, bias=config.mlp_bias, output_scale=config.residual_multiplier)
    return _granite(config, [_attention(config, rotary_of(config))] * config.num_hidden_layers, mlp)


def granite_moe(config: Any) -> Architecture:
    return _granite(config, [_attention(config, rotary_of(config))] * config.num_hidden_layers, _experts(config))


def granite_hybrid(config: Any) -> Architecture:
    """Granite 4: Mamba-2 in most layers of the H models, a shared MLP, and experts beside it in the larger ones."""
    size = config.shared_intermediate_size
    shared = gated_mlp(config, "shared_mlp", size, output_scale=config.residual_multiplier)
    if not getattr(config, "split_shared_mlp", False):  # as GGUF has it
        down = Projection("shared_mlp.output_linear", config.hidden_size)
        shared = replace(shared, **fused_gate_and_up("shared_mlp.input_linear", size), down=down)
    rotary = rotary_of(config) if config.position_embedding_type == "rope" else None
    kinds = layer_types(config, "full_attention", "attention", "linear_attention", "mamba")
    mixers = [
        _attention(config, rotary) if kind in ("full_attention", "attention") else _mamba(config) for kind in kinds
    ]
    return _granite(config, mixers, Sum(_experts(config), shared) if config.num_local_experts else shared)


def _attention(config: Any, rotary: Rotary | None) -> Part:
    return attention(
        config,
        bias=config.attention_bias,
        rotary=rotary,
        scale=config.attention_multiplier,
        output_scale=config.residual_multiplier,
    )


def _mamba(config: Any) -> Part:
    return Mamba2(
        norm=rms(config, "input_layernorm"),
        name="mamba",
        heads=config.mamba_n_heads,
        head_size=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_size=config.mamba_d_state,
        taps=config.mamba_d_conv,
        activation=activation(config.hidden_act),
        bias=config.mamba_proj_bias,
        convolution_bias=config.mamba_conv_bias,
        step_limits=getattr(config, "time_step_limit", None) or (0.0, math.inf),
        eps=config.rms_norm_eps,
        output_scale=config.residual_multiplier,
    )


def _granite(config: Any, mixers: Sequence[Part], feed_forward: Part) -> Architecture:
    return architecture(
        config,
        [Layer(mixer, feed_forward) for mixer in mixers],
        embedding_scale=config.embedding_multiplier,
        head=Head(tied=config.tie_word_embeddings, scale=1 / config.logits_scaling),
    )


def _experts(config: Any) -> MixtureOfExperts:
    logits = Projection("block_sparse_moe.router.layer", config.num_local_experts)
    return MixtureOfExperts(
        norm=rms(config, "post_attention_layernorm"),
        router=Router(logits=logits, top_k=config.num_experts_per_tok),
        experts=ExpertWeights(
            prefix="block_sparse_moe.experts",
            size=config.intermediate_size,
            stacked=("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        ),
        activation=activation(config.hidden_act),
        output_scale=config.residual_multiplier,
    )
