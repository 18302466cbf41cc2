"""Gemma 4: wider heads in global layers, keys and values shared between layers, per-layer embeddings, and experts."""

from dataclasses import replace
from typing import Any

from tokenloom.models.architecture import Architecture, Head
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
    PostNorm,
    Router,
    Sum,
)
from tokenloom.models.layers.layer_inputs import GatedLayerInput, LayerInputs
from tokenloom.models.layers.part import Part
from tokenloom.models.reader import Projection, RmsNorm
from tokenloom.models.rotary import Rotary, rotary_of
from tokenloom.models.unsupported import UnsupportedError, require


def gemma4(config: Any) -> Architecture:
    """The unified models, such as the 12B, have the same layers, with no options for per-layer inputs or experts."""
    require(config, use_bidirectional_attention=(None, "vision"))
    count, size = config.num_hidden_layers, getattr(config, "hidden_size_per_layer_input", 0)
    own_caches = count - config.num_kv_shared_layers
    # The last layers read the cache of the last earlier layer of their type.
    writers = {kind: index for index, kind in enumerate(config.layer_types[:own_caches])}
    if writers.keys() != set(config.layer_types):
        raise UnsupportedError(f"num_kv_shared_layers {config.num_kv_shared_layers}")
    rotary = {kind: rotary_of(config.per_layer_config[index], kind) for kind, index in writers.items()}
    layers = [
        _layer(config.per_layer_config[index], window, rotary[kind], writers[kind] if index >= own_caches else None)
        for index, (kind, window) in enumerate(zip(config.layer_types, windows(config), strict=True))
    ]
    layer_inputs = None
    if size:
        require(config, vocab_size_per_layer_input=(config.vocab_size,))
        layer_inputs = LayerInputs(
            table=Projection("embed_tokens_per_layer", config.vocab_size),
            projection=Projection("per_layer_model_projection", count * size),
            norm=rms(config, "per_layer_projection_norm"),
            size=size,
        )
    return architecture(
        config,
        layers,
        embedding_scale=config.hidden_size**0.5,
        layer_inputs=layer_inputs,
        head=Head(tied=config.tie_word_embeddings, soft_cap=config.final_logit_softcapping or 0.0),
        unread=[rf"layers\.{index}\.self_attn\.[kv]_(proj|norm)\." for index in range(own_caches, count)],
    )


def _layer(config: Any, window: int, rotary: Rotary, shares_cache_of: int | None) -> Layer:
    mixer = attention(
        config,
        bias=config.attention_bias,
        scale=1.0,
        rotary=rotary,
        window=window,
        causal=not window and config.use_bidirectional_attention == "vision",
        query_norm=rms(config, "self_attn.q_norm"),
        key_norm=rms(config, "self_attn.k_norm"),
        value_norm=rms(config, None),
        shares_cache_of=shares_cache_of,
    )
    if config.attention_k_eq_v and not window:
        mixer = replace(mixer, value=mixer.key)
    wide = config.use_double_wide_mlp and shares_cache_of is not None
    parts = [PostNorm(_feed_forward(config, wide), rms(config, "post_feedforward_layernorm"))]
    if getattr(config, "hidden_size_per_layer_input", 0):
        layer_input = GatedLayerInput(
            gate=Projection("per_layer_input_gate", config.hidden_size_per_layer_input),
            activation=activation(config.hidden_activation),
            out=Projection("per_layer_projection", config.hidden_size),
        )
        parts.append(PostNorm(layer_input, rms(config, "post_per_layer_input_norm")))
    parts[-1] = replace(parts[-1], scalar="layer_scalar")
    return Layer(PostNorm(mixer, rms(config, "post_attention_layernorm")), parts[0], then=parts[1:])


def _feed_forward(config: Any, wide: bool) -> Part:
    mlp = gated_mlp(config, size=config.intermediate_size * (1 + wide), norm=rms(config, "pre_feedforward_layernorm"))
    if not getattr(config, "enable_moe_block", False):
        return mlp
    router = Router(
        norm=RmsNorm("router", config.rms_norm_eps, gain=config.hidden_size**-0.5, parameter="scale"),
        logits=Projection("router.proj", config.num_experts),
        top_k=config.top_k_experts,
        scale="router.per_expert_scale",
    )
    experts = MixtureOfExperts(
        norm=rms(config, "pre_feedforward_layernorm_2"),
        router=router,
        experts=ExpertWeights(prefix="experts", size=config.moe_intermediate_size),
        activation=mlp.activation,
    )
    return Sum(
        PostNorm(mlp, rms(config, "post_feedforward_layernorm_1")),
        PostNorm(experts, rms(config, "post_feedforward_layernorm_2")),
    )
