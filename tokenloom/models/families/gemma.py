"""Gemma: a scaled embedding. Gemma 2 and 3 add a norm after each part, and local and global attention in turns."""

from typing import Any

from tokenloom.models.architecture import Architecture, Head
from tokenloom.models.families.common import (
    activation,
    architecture,
    attention,
    gated_mlp,
    windows,
)
from tokenloom.models.layers import (
    Layer,
    PostNorm,
)
from tokenloom.models.reader import RmsNorm
from tokenloom.models.rotary import rotary_of
from tokenloom.models.unsupported import require


def gemma(config: Any) -> Architecture:
    norm, rotary = _norm(config, "input_layernorm"), rotary_of(config)
    mixer = attention(config, norm=norm, bias=config.attention_bias, rotary=rotary)
    mlp = gated_mlp(config, norm=_norm(config, "post_attention_layernorm"), activation=activation(config.hidden_act))
    return _gemma(config, [Layer(mixer, mlp)] * config.num_hidden_layers)


def gemma2(config: Any) -> Architecture:
    rotary, cap = rotary_of(config), config.attn_logit_softcapping or 0.0
    return _gemma(config, [_layer(config, window=size, rotary=rotary, soft_cap=cap) for size in windows(config)])


def gemma3(config: Any) -> Architecture:
    """QK-norm replaces the soft cap on attention scores, and local layers have a rotary base of their own."""
    require(config, attn_logit_softcapping=(None,))
    rotary = {kind: rotary_of(config, kind) for kind in set(config.layer_types)}
    norms = {"query_norm": _norm(config, "self_attn.q_norm"), "key_norm": _norm(config, "self_attn.k_norm")}
    kinds = zip(windows(config), config.layer_types, strict=True)
    return _gemma(config, [_layer(config, window=size, rotary=rotary[kind], **norms) for size, kind in kinds])


def _gemma(config: Any, layers: list[Layer]) -> Architecture:
    require(config, use_bidirectional_attention=(None, False))
    return architecture(
        config,
        layers,
        embedding_scale=config.hidden_size**0.5,
        final_norm=_norm(config, "norm"),
        head=Head(tied=config.tie_word_embeddings, soft_cap=getattr(config, "final_logit_softcapping", None) or 0.0),
    )


def _layer(config: Any, **options: Any) -> Layer:
    scale = config.query_pre_attn_scalar**-0.5
    mixer = attention(config, norm=_norm(config, "input_layernorm"), bias=config.attention_bias, scale=scale, **options)
    mlp = gated_mlp(config, norm=_norm(config, "pre_feedforward_layernorm"))
    return Layer(
        PostNorm(mixer, _norm(config, "post_attention_layernorm")),
        PostNorm(mlp, _norm(config, "post_feedforward_layernorm")),
    )


def _norm(config: Any, name: str) -> RmsNorm:
    return RmsNorm(name, config.rms_norm_eps, offset=1)
