"""GPT-NeoX, Pythia and RedPajama: part of each head rotates, and the residual is usually parallel."""

from typing import Any

import numpy as np

from tokenloom.models.architecture import Architecture, Head
from tokenloom.models.families.common import (
    activation,
    architecture,
)
from tokenloom.models.layers import (
    Layer,
    Mlp,
    ParallelLayer,
    SelfAttention,
)
from tokenloom.models.reader import LayerNorm, Projection
from tokenloom.models.rotary import head_size, rotary_of


def gpt_neox(config: Any) -> Architecture:
    hidden, eps = config.hidden_size, config.layer_norm_eps
    # The fused rows run query, key and value of one head, then of the next.
    fused = Projection("attention.query_key_value", 3 * hidden, config.attention_bias)
    query, key, value = (
        fused[rows.flatten()] for rows in np.arange(3 * hidden).reshape(-1, 3, head_size(config)).swapaxes(0, 1)
    )
    mixer = SelfAttention(
        norm=LayerNorm("input_layernorm", eps),
        query=query,
        key=key,
        value=value,
        out=Projection("attention.dense", hidden, config.attention_bias),
        head_size=head_size(config),
        rotary=rotary_of(config, partial=True),
    )
    mlp = Mlp(
        norm=LayerNorm("post_attention_layernorm", eps),
        up=Projection("mlp.dense_h_to_4h", config.intermediate_size, bias=True),
        down=Projection("mlp.dense_4h_to_h", hidden, bias=True),
        activation=activation(config.hidden_act),
    )
    layer = ParallelLayer(mixer, mlp) if config.use_parallel_residual else Layer(mixer, mlp)
    return architecture(
        config,
        [layer] * config.num_hidden_layers,
        roots=("gpt_neox.", ""),
        tokens=Projection("embed_in", config.vocab_size),
        final_norm=LayerNorm("final_layer_norm", eps),
        head=Head(names=("embed_out", "lm_head"), tied=config.tie_word_embeddings),
    )
