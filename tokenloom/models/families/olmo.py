"""OLMo 2 and 3: norms after attention and the MLP, not before, and QK-norm over all heads at once."""

from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import (
    architecture,
    attention,
    gated_mlp,
    rms,
    windows,
)
from tokenloom.models.layers import (
    Layer,
    PostNorm,
)
from tokenloom.models.rotary import Rotary, rotary_of


def olmo2(config: Any) -> Architecture:
    return architecture(config, [_layer(config, rotary_of(config), window=0)] * config.num_hidden_layers)


def olmo3(config: Any) -> Architecture:
    """Most layers have a sliding window, and only the others have their rotary positions scaled."""
    rotary = {kind: rotary_of(config, kind) for kind in set(config.layer_types)}
    kinds = zip(windows(config), config.layer_types, strict=True)
    return architecture(config, [_layer(config, rotary[kind], window) for window, kind in kinds])


def _layer(config: Any, rotary: Rotary, window: int) -> Layer:
    mixer = attention(
        config,
        norm=None,
        bias=config.attention_bias,
        rotary=rotary,
        window=window,
        query_norm=rms(config, "self_attn.q_norm"),
        key_norm=rms(config, "self_attn.k_norm"),
        norms_span_heads=True,
    )
    return Layer(
        PostNorm(mixer, rms(config, "post_attention_layernorm")),
        PostNorm(gated_mlp(config, norm=None), rms(config, "post_feedforward_layernorm")),
    )
