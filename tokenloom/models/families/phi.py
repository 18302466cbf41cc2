"""Phi-1 and Phi-2: attention and the MLP run in parallel from one layer norm, and every projection has a bias."""

from typing import Any

from tokenloom.models.architecture import Architecture, Head
from tokenloom.models.families.common import activation, architecture, attention
from tokenloom.models.layers import Mlp, ParallelLayer
from tokenloom.models.reader import LayerNorm, Projection
from tokenloom.models.rotary import rotary_of
from tokenloom.models.unsupported import require


def phi(config: Any) -> Architecture:
    require(config, qk_layernorm=(False,))
    hidden, norm = config.hidden_size, LayerNorm("input_layernorm", config.layer_norm_eps)
    out = Projection("self_attn.dense", hidden, bias=True)
    mixer = attention(config, norm=norm, bias=True, out=out, rotary=rotary_of(config, partial=True))
    mlp = Mlp(
        norm=norm,
        up=Projection("mlp.fc1", config.intermediate_size, bias=True),
        down=Projection("mlp.fc2", hidden, bias=True),
        activation=activation(config.hidden_act),
    )
    return architecture(
        config,
        [ParallelLayer(mixer, mlp)] * config.num_hidden_layers,
        final_norm=LayerNorm("final_layernorm", config.layer_norm_eps),
        head=Head(tied=config.tie_word_embeddings, bias=True),
    )
