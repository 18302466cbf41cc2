"""Llama: RMS norm, rotary positions, grouped-query attention and SwiGLU."""

from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import (
    architecture,
    attention,
    gated_mlp,
)
from tokenloom.models.layers import (
    Layer,
)
from tokenloom.models.rotary import rotary_of


def llama(config: Any) -> Architecture:
    mixer = attention(config, rotary=rotary_of(config), bias=config.attention_bias)
    return architecture(config, [Layer(mixer, gated_mlp(config, bias=config.mlp_bias))] * config.num_hidden_layers)
