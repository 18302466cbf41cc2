"""Phi-3 and Phi-4: Llama with fused matrices, and with LongRoPE in the long-context models."""

from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import (
    architecture,
    attention,
    fused_gate_and_up,
    gated_mlp,
)
from tokenloom.models.layers import (
    Layer,
)
from tokenloom.models.reader import Projection
from tokenloom.models.rotary import head_size, rotary_of


def phi3(config: Any) -> Architecture:
    queries, keys = config.num_attention_heads * head_size(config), config.num_key_value_heads * head_size(config)
    query, key, value = Projection("self_attn.qkv_proj", queries + 2 * keys).split(queries, keys, keys)
    rotary = rotary_of(config, partial=True, longrope=True)
    mixer = attention(config, query=query, key=key, value=value, rotary=rotary, window=config.sliding_window or 0)
    mlp = gated_mlp(config, **fused_gate_and_up("mlp.gate_up_proj", config.intermediate_size))
    return architecture(config, [Layer(mixer, mlp)] * config.num_hidden_layers, rotary_switch=rotary.switch)
