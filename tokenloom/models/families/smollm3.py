"""SmolLM3: Llama, with no rotary positions in some layers (NoPE)."""

from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import (
    architecture,
    attention,
    gated_mlp,
    windows,
)
from tokenloom.models.layers import (
    Layer,
)
from tokenloom.models.rotary import rotary_of


def smollm3(config: Any) -> Architecture:
    rotary, mlp = rotary_of(config), gated_mlp(config, bias=config.mlp_bias)
    layers = [
        Layer(attention(config, bias=config.attention_bias, rotary=rotary if rotates else None, window=size), mlp)
        for rotates, size in zip(config.no_rope_layers, windows(config), strict=False)
    ]
    return architecture(config, layers)
