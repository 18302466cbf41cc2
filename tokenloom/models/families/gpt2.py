"""GPT-2: learned positions, layer norm, and matrices stored [inputs, outputs]."""

from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import (
    activation,
    architecture,
)
from tokenloom.models.layers import (
    Layer,
    Mlp,
    SelfAttention,
)
from tokenloom.models.reader import LayerNorm, Projection
from tokenloom.models.rotary import head_size


def gpt2(config: Any) -> Architecture:
    hidden, eps = config.hidden_size, config.layer_norm_epsilon

    def conv1d(name: str, outputs: int) -> Projection:
        return Projection(name, outputs, bias=True, transposed=True)

    def layer(index: int) -> Layer:
        query, key, value = conv1d("attn.c_attn", 3 * hidden).split(hidden, hidden, hidden)
        scale = head_size(config) ** -0.5 if config.scale_attn_weights else 1.0
        mixer = SelfAttention(
            norm=LayerNorm("ln_1", eps),
            query=query,
            key=key,
            value=value,
            out=conv1d("attn.c_proj", hidden),
            head_size=head_size(config),
            scale=scale / (index + 1 if config.scale_attn_by_inverse_layer_idx else 1),
            rotary=None,
        )
        mlp = Mlp(
            norm=LayerNorm("ln_2", eps),
            up=conv1d("mlp.c_fc", config.n_inner or 4 * hidden),
            down=conv1d("mlp.c_proj", hidden),
            activation=activation(config.activation_function),
        )
        return Layer(mixer, mlp)

    return architecture(
        config,
        [layer(index) for index in range(config.n_layer)],
        roots=("transformer.", ""),
        tokens=Projection("wte", config.vocab_size),
        positions=Projection("wpe", config.max_position_embeddings),
        layer_prefix="h",
        final_norm=LayerNorm("ln_f", eps),
    )
