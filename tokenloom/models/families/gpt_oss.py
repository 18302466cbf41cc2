"""gpt-oss: attention sinks, banded and dense attention in turns, and experts with a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from tokenloom.kernels.ops import SWIGLU_ALPHA, SWIGLU_LIMIT
from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import (
    architecture,
    attention,
    rms,
    windows,
)
from tokenloom.models.layers import (
    ExpertWeights,
    Layer,
    MixtureOfExperts,
    Router,
)
from tokenloom.models.reader import Projection
from tokenloom.models.rotary import rotary_of
from tokenloom.models.unsupported import require


def gpt_oss(config: Any) -> Architecture:
    require(config, swiglu_alpha=(SWIGLU_ALPHA,), swiglu_limit=(SWIGLU_LIMIT,))
    mixer = attention(config, bias=config.attention_bias, rotary=rotary_of(config), sinks="self_attn.sinks")
    experts = MixtureOfExperts(
        norm=rms(config, "post_attention_layernorm"),
        router=Router(
            logits=Projection("mlp.router", config.num_local_experts, bias=True), top_k=config.num_experts_per_tok
        ),
        experts=ExpertWeights(
            prefix="mlp.experts", size=config.intermediate_size, transposed=True, interleaved=True, bias=True
        ),
        activation="clamped_swiglu",
    )
    return architecture(config, [Layer(replace(mixer, window=size), experts) for size in windows(config)])
