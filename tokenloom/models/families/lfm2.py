"""LFM2: gated short convolutions in most layers, and grouped-query attention in the rest."""

from collections.abc import Sequence
from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import (
    architecture,
    attention,
    layer_types,
)
from tokenloom.models.layers import (
    CausalConv1d,
    ExpertWeights,
    Layer,
    MixtureOfExperts,
    Mlp,
    Router,
    ShortConvolution,
)
from tokenloom.models.layers.part import Part
from tokenloom.models.reader import Projection, RmsNorm
from tokenloom.models.rotary import rotary_of


def lfm2(config: Any) -> Architecture:
    return _lfm2(config, [_mlp(config, _inner_size(config))] * config.num_hidden_layers)


def lfm2_moe(config: Any) -> Architecture:
    router = Router(
        logits=Projection("feed_forward.gate", config.num_experts),
        top_k=config.num_experts_per_tok,
        scores="sigmoid",
        bias="feed_forward.expert_bias" if config.use_expert_bias else None,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    experts = MixtureOfExperts(
        norm=RmsNorm("ffn_norm", config.norm_eps),
        router=router,
        experts=ExpertWeights(
            prefix="feed_forward.experts", size=config.moe_intermediate_size, names=("w1", "w3", "w2")
        ),
        activation="silu",
    )
    mlp = _mlp(config, config.intermediate_size)
    return _lfm2(config, [mlp if n < config.num_dense_layers else experts for n in range(config.num_hidden_layers)])


def _lfm2(config: Any, feed_forwards: Sequence[Part]) -> Architecture:
    hidden, eps = config.hidden_size, config.norm_eps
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
    layers = [Layer(mixers[kind], each) for kind, each in zip(layer_types(config, *mixers), feed_forwards, strict=True)]
    return architecture(config, layers, final_norm=RmsNorm("embedding_norm", eps))


def _mlp(config: Any, size: int) -> Mlp:
    return Mlp(
        norm=RmsNorm("ffn_norm", config.norm_eps),
        gate=Projection("feed_forward.w1", size),
        up=Projection("feed_forward.w3", size),
        down=Projection("feed_forward.w2", config.hidden_size),
        activation="silu",
    )


def _inner_size(config: Any) -> int:
    size: int = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if config.block_ffn_dim_multiplier is not None:
            size = int(config.block_ffn_dim_multiplier * size)
            size += -size % config.block_multiple_of
    return size
