"""LFM2: gated short convolutions in most layers, and grouped-query attention in the rest."""

from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import (
    architecture,
    attention,
    layer_types,
)
from tokenloom.models.layers import (
    CausalConv1d,
    Layer,
    Mlp,
    ShortConvolution,
)
from tokenloom.models.layers.part import Part
from tokenloom.models.reader import Projection, RmsNorm
from tokenloom.models.rotary import rotary_of


def lfm2(config: Any) -> Architecture:
    hidden, eps, size = config.hidden_size, config.norm_eps, _inner_size(config)
    b, c, x = Projection("conv.in_proj", 3 * hidden, config.conv_bias).split(hidden, hidden, hidden)
    mixers: dict[str, Part] = {
        "conv": ShortConvolution(
            norm=RmsNorm("operator_norm", eps),
            input_gate=b,
            value=x,
            convolution=CausalConv1d("conv.conv", config.conv_L_cache, config.conv_bias),
            output_gate=c,
            out=Projection("conv.out_proj", hidden, config.conv_bias),
        ),
        "full_attention": attention(
            config,
            norm=RmsNorm("operator_norm", eps),
            rotary=rotary_of(config),
            query_norm=RmsNorm("self_attn.q_layernorm", eps),
            key_norm=RmsNorm("self_attn.k_layernorm", eps),
            out=Projection("self_attn.out_proj", hidden),
        ),
    }
    mlp = Mlp(
        norm=RmsNorm("ffn_norm", eps),
        gate=Projection("feed_forward.w1", size),
        up=Projection("feed_forward.w3", size),
        down=Projection("feed_forward.w2", hidden),
        activation="silu",
    )
    layers = [Layer(mixers[kind], mlp) for kind in layer_types(config, *mixers)]
    return architecture(config, layers, final_norm=RmsNorm("embedding_norm", eps))


def _inner_size(config: Any) -> int:
    size: int = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if config.block_ffn_dim_multiplier is not None:
            size = int(config.block_ffn_dim_multiplier * size)
            size += -size % config.block_multiple_of
    return size
