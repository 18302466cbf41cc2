"""BERT and (XLM-)RoBERTa: encoders with learned positions, and a layer norm after each residual sum."""

from dataclasses import dataclass
from typing import Any

from tokenloom.kernels.ops import Batch, Cache, Matrix, Rows
from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import activation
from tokenloom.models.layers import Mlp, SelfAttention
from tokenloom.models.layers.layer import LayerForward
from tokenloom.models.layers.part import ForwardPass
from tokenloom.models.reader import LayerNorm, Projection, Reader
from tokenloom.models.unsupported import require

# By transformers' model type. All but BERT count their positions from the one after the padding token's id.
ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert")
TOKENS, POSITIONS, TYPES = (f"embeddings.{name}_embeddings" for name in ("word", "position", "token_type"))


def bert(config: Any, *, pairs: bool) -> Architecture:
    """Its weights are to be read through `BertTensors`. With `pairs`, tokens may be of the second type."""
    require(config, position_embedding_type=("absolute", None), is_decoder=(False,), quantization_config=(None,))
    hidden, eps = config.hidden_size, config.layer_norm_eps
    context = config.max_position_embeddings - first_position(config)

    def linear(name: str, outputs: int = hidden) -> Projection:
        return Projection(name, outputs, bias=True)

    attention = SelfAttention(
        norm=None,
        query=linear("attention.self.query"),
        key=linear("attention.self.key"),
        value=linear("attention.self.value"),
        out=linear("attention.output.dense"),
        head_size=hidden // config.num_attention_heads,
        rotary=None,
    )
    mlp = Mlp(
        norm=None,
        up=linear("intermediate.dense", config.intermediate_size),
        down=linear("output.dense"),
        activation=activation(config.hidden_act),
    )
    layer = EncoderLayer(
        attention, LayerNorm("attention.output.LayerNorm", eps), mlp, LayerNorm("output.LayerNorm", eps)
    )
    return Architecture(
        hidden=hidden,
        context=context,
        longest_context=context,
        roots=("", "bert.", "roberta."),
        tokens=Projection(TOKENS, (config.vocab_size + pad_rows(config)) * (2 if pairs else 1)),
        positions=Projection(POSITIONS, context),
        embedding_norm=LayerNorm("embeddings.LayerNorm", eps),
        layer_prefix="encoder.layer",
        layers=[layer] * config.num_hidden_layers,
        final_norm=None,
        head=None,
    )


@dataclass(frozen=True)
class EncoderLayer:
    attention: SelfAttention
    attention_norm: LayerNorm
    mlp: Mlp
    mlp_norm: LayerNorm

    def load(self, read: Reader[Batch, Rows, Matrix, Cache], last: bool) -> LayerForward[Batch, Rows, Cache]:
        ops, attention, mlp = read.kernels, self.attention.load(read), self.mlp.load(read)
        attention_norm, mlp_norm = read.norm(self.attention_norm), read.norm(self.mlp_norm)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows) -> Rows:
            x = attention(step, x, x)
            x = ops.normalize(ops.outputs(step.batch, x) if last else x, attention_norm)
            return ops.normalize(mlp(step, x, x), mlp_norm)

        return forward


def pad_rows(config: Any) -> int:
    return 0 if config.model_type == "bert" else int(config.max_position_embeddings) - first_position(config)


def first_position(config: Any) -> int:
    return 0 if config.model_type == "bert" else int(config.pad_token_id) + 1
