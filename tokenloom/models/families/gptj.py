"""GPT-J and GPT-JT: attention and the MLP run in parallel, from one norm."""

from typing import Any

from tokenloom.models.architecture import Architecture, Head
from tokenloom.models.families.common import (
    activation,
    architecture,
)
from tokenloom.models.frequencies import plain_frequencies
from tokenloom.models.layers import (
    Mlp,
    ParallelLayer,
    SelfAttention,
)
from tokenloom.models.reader import LayerNorm, Projection
from tokenloom.models.rotary import Rotary, head_size
from tokenloom.models.unsupported import UnsupportedError


def gptj(config: Any) -> Architecture:
    if not config.rotary_dim:
        raise UnsupportedError("rotary_dim null")
    hidden, norm = config.hidden_size, LayerNorm("ln_1", config.layer_norm_epsilon)
    mixer = SelfAttention(
        norm=norm,
        query=Projection("attn.q_proj", hidden),
        key=Projection("attn.k_proj", hidden),
        value=Projection("attn.v_proj", hidden),
        out=Projection("attn.out_proj", hidden),
        head_size=head_size(config),
        rotary=Rotary(plain_frequencies(10_000, config.rotary_dim), interleaved=True),
    )
    mlp = Mlp(
        norm=norm,
        up=Projection("mlp.fc_in", config.n_inner or 4 * hidden, bias=True),
        down=Projection("mlp.fc_out", hidden, bias=True),
        activation=activation(config.activation_function),
    )
    return architecture(
        config,
        [ParallelLayer(mixer, mlp)] * config.n_layer,
        roots=("transformer.", ""),
        tokens=Projection("wte", config.vocab_size),
        layer_prefix="h",
        final_norm=LayerNorm("ln_f", config.layer_norm_epsilon),
        head=Head(tied=config.tie_word_embeddings, bias=True),
    )
