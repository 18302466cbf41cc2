"""Qwen2 has biases on queries, keys and values. Qwen3 has norms on queries and keys in their place."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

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
    Sum,
)
from tokenloom.models.layers.part import Part
from tokenloom.models.reader import Projection, RmsNorm
from tokenloom.models.rotary import rotary_of, with_interleaved_axes, with_sectioned_axes


def qwen2(config: Any) -> Architecture:
    mixer = attention(config, rotary=rotary_of(config), bias=True, out_bias=False)
    return architecture(config, [Layer(replace(mixer, window=size), gated_mlp(config)) for size in windows(config)])


def qwen2_moe(config: Any) -> Architecture:
    """A shared expert with a gate of its own runs beside the routed ones."""
    mixer = attention(config, rotary=rotary_of(config), bias=config.qkv_bias, out_bias=False)
    sparse = routed_and_shared_experts(config, rms(config, "post_attention_layernorm"), config.norm_topk_prob)
    layers = [
        Layer(replace(mixer, window=size), sparse if is_sparse(config, n) else gated_mlp(config))
        for n, size in enumerate(windows(config))
    ]
    return architecture(config, layers)


def qwen3(config: Any) -> Architecture:
    mixer = _qwen3_attention(config)
    return architecture(config, [Layer(replace(mixer, window=size), gated_mlp(config)) for size in windows(config)])


def qwen3_moe(config: Any) -> Architecture:
    mixer = replace(_qwen3_attention(config), window=config.sliding_window or 0)
    experts = routed_experts(config, rms(config, "post_attention_layernorm"), config.norm_topk_prob)
    layers = range(config.num_hidden_layers)
    return architecture(config, [Layer(mixer, experts if is_sparse(config, n) else gated_mlp(config)) for n in layers])


def qwen2_5_vl(config: Any) -> Architecture:
    """Qwen2, with rotary positions on three axes."""
    rotary = with_sectioned_axes(rotary_of(config), config.rope_parameters.get("mrope_section", (16, 24, 24)))
    mixer = attention(config, rotary=rotary, bias=True, out_bias=False)
    layers = [Layer(replace(mixer, window=size), gated_mlp(config)) for size in windows(config)]
    return architecture(config, layers)


def qwen3_vl(config: Any) -> Architecture:
    return _qwen3_vl(config, [gated_mlp(config)] * config.num_hidden_layers)


def qwen3_vl_moe(config: Any) -> Architecture:
    """Its makers stack the experts transposed, and transformers does not."""
    sparse = routed_experts(config, rms(config, "post_attention_layernorm"), normalize=True)
    sparse = replace(sparse, experts=replace(sparse.experts, transposed=None))
    layers = range(config.num_hidden_layers)
    return _qwen3_vl(config, [sparse if is_sparse(config, n) else gated_mlp(config) for n in layers])


def is_sparse(config: Any, layer: int) -> bool:
    return (
        config.num_experts > 0 and layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
    )


def routed_experts(config: Any, norm: RmsNorm, normalize: bool) -> MixtureOfExperts:
    logits = Projection("mlp.gate", config.num_experts)
    return MixtureOfExperts(
        norm=norm,
        router=Router(logits=logits, top_k=config.num_experts_per_tok, normalize=normalize),
        experts=ExpertWeights(prefix="mlp.experts", size=config.moe_intermediate_size),
        activation=activation(config.hidden_act),
    )


def routed_and_shared_experts(config: Any, norm: RmsNorm, normalize: bool) -> Sum:
    gate = Projection("mlp.shared_expert_gate", 1)
    shared = gated_mlp(config, "mlp.shared_expert", config.shared_expert_intermediate_size, norm=norm, output_gate=gate)
    return Sum(routed_experts(config, norm, normalize), shared)


def _qwen3_vl(config: Any, feed_forwards: Sequence[Part]) -> Architecture:
    sections = config.rope_parameters.get("mrope_section", (24, 20, 20))
    mixer = replace(_qwen3_attention(config), rotary=with_interleaved_axes(rotary_of(config), sections))
    # A GGUF file says itself how many of the encoder's middle layers it takes. Otherwise the encoder's config does.
    deep = getattr(config, "deepstack_layers", 0)
    return architecture(config, [Layer(mixer, each) for each in feed_forwards], deep_inputs=deep)


def _qwen3_attention(config: Any) -> SelfAttention:
    return attention(
        config,
        rotary=rotary_of(config),
        bias=config.attention_bias,
        query_norm=rms(config, "self_attn.q_norm"),
        key_norm=rms(config, "self_attn.k_norm"),
    )
