"""GLM-4, dense with norms before and after each part, and GLM-4.5, with shared and routed experts."""

from dataclasses import replace
from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import (
    architecture,
    attention,
    fused_gate_and_up,
    gated_mlp,
    rms,
)
from tokenloom.models.families.deepseek import next_layer, shared_and_routed_experts
from tokenloom.models.layers import (
    Layer,
    PostNorm,
)
from tokenloom.models.rotary import rotary_of


def glm4(config: Any) -> Architecture:
    rotary = replace(rotary_of(config, partial=True), interleaved=True)
    mixer = attention(config, bias=config.attention_bias, out_bias=False, rotary=rotary)
    mlp = gated_mlp(config, **fused_gate_and_up("mlp.gate_up_proj", config.intermediate_size))
    layer = Layer(
        PostNorm(mixer, rms(config, "post_self_attn_layernorm")), PostNorm(mlp, rms(config, "post_mlp_layernorm"))
    )
    return architecture(config, [layer] * config.num_hidden_layers)


def glm4_moe(config: Any) -> Architecture:
    mixer = attention(config, bias=config.attention_bias, out_bias=False, rotary=rotary_of(config, partial=True))
    if config.use_qk_norm:
        mixer = replace(mixer, query_norm=rms(config, "self_attn.q_norm"), key_norm=rms(config, "self_attn.k_norm"))
    experts = shared_and_routed_experts(config)
    count = config.num_hidden_layers
    layers = [Layer(mixer, gated_mlp(config) if n < config.first_k_dense_replace else experts) for n in range(count)]
    return architecture(config, layers, prediction_head=next_layer(config, mixer))
