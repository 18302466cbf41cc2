"""Granite: Llama with multipliers on the embedding, the attention scores, each residual branch and the logits."""

from typing import Any

from tokenloom.models.architecture import Architecture, Head
from tokenloom.models.families.common import (
    activation,
    architecture,
    attention,
    fused_gate_and_up,
    gated_mlp,
    rms,
)
from tokenloom.models.layers import (
    ExpertWeights,
    Layer,
    MixtureOfExperts,
    Router,
    Sum,
)
from tokenloom.models.layers.part import Part
from tokenloom.models.reader import Projection
from tokenloom.models.rotary import Rotary, rotary_of
from tokenloom.models.unsupported import UnsupportedError


def granite(config: Any) -> Architecture:
    mlp = gated_mlp(config, bias=config.mlp_bias, output_scale=config.residual_multiplier)
    return _granite(config, rotary_of(config), mlp)


def granite_moe(config: Any) -> Architecture:
    return _granite(config, rotary_of(config), _experts(config))


def granite_hybrid(config: Any) -> Architecture:
    """Granite 4, where it has no Mamba-2 layers: a shared MLP, and routed experts beside it in the larger models."""
    if not set(config.layer_types) <= {"attention", "full_attention"}:
        raise UnsupportedError("Mamba-2 layers")
    shared = gated_mlp(
        config,
        **fused_gate_and_up("shared_mlp.input_linear", config.shared_intermediate_size),
        down=Projection("shared_mlp.output_linear", config.hidden_size),
        output_scale=config.residual_multiplier,
    )
    rotary = rotary_of(config) if config.position_embedding_type == "rope" else None
    return _granite(config, rotary, Sum(_experts(config), shared) if config.num_local_experts else shared)


def _granite(config: Any, rotary: Rotary | None, feed_forward: Part) -> Architecture:
    mixer = attention(
        config,
        bias=config.attention_bias,
        rotary=rotary,
        scale=config.attention_multiplier,
        output_scale=config.residual_multiplier,
    )
    return architecture(
        config,
        [Layer(mixer, feed_forward)] * config.num_hidden_layers,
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
