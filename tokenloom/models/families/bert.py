"""BERT and (XLM-)RoBERTa: encoders with learned positions, and a layer norm after each residual sum."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from tokenloom.kernels.ops import Batch, Cache, Matrix, Rows
from tokenloom.kernels.weights import LowRank, Weight
from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import activation
from tokenloom.models.layers import Mlp, SelfAttention
from tokenloom.models.layers.layer import LayerForward
from tokenloom.models.layers.part import ForwardPass
from tokenloom.models.reader import LayerNorm, Projection, Reader, TensorSource
from tokenloom.models.unsupported import require

# By transformers' model type. All but BERT count their positions from the one after the padding token's id.
ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert")
_TOKENS, _POSITIONS, _TYPES = (f"embeddings.{name}_embeddings" for name in ("word", "position", "token_type"))


def bert(config: Any, *, pairs: bool) -> Architecture:
    """Its weights are to be read through `BertTensors`. With `pairs`, tokens may be of the second type."""
    require(config, position_embedding_type=("absolute", None), is_decoder=(False,), quantization_config=(None,))
    hidden, eps = config.hidden_size, config.layer_norm_eps
    context = config.max_position_embeddings - _first_position(config)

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
        tokens=Projection(_TOKENS, (config.vocab_size + _pad_rows(config)) * (2 if pairs else 1)),
        positions=Projection(_POSITIONS, context),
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


@dataclass(frozen=True)
class BertTensors:
    """A checkpoint whose three embedding tables are folded into the two that the kernels add.

    The first token type's row joins every position's. For pairs, the token table is followed by a copy of itself
    that makes up the difference to the second type, so such a token is its id plus the vocabulary's size.
    RoBERTa's table ends in the rows of `SpelledPads`.
    """

    source: TensorSource
    config: Any
    pairs: bool

    def __contains__(self, name: str) -> bool:
        return name in self.source

    def tensor(self, name: str) -> Tensor:
        older = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        return self.source.tensor(older if older in self.source else name)

    def weight(self, name: str) -> Weight:
        root, table = name.partition("embeddings.")[0], name.removesuffix(".weight")
        if table == root + _POSITIONS:
            first_type = self.tensor(f"{root}{_TYPES}.weight")[0].float()
            return self.tensor(name)[_first_position(self.config) :].float() + first_type
        if table == root + _TOKENS and (self.pairs or _pad_rows(self.config)):
            copies, types = [self.tensor(name)], self.tensor(f"{root}{_TYPES}.weight").float()
            if self.pairs:
                copies.append(copies[0] + (types[1] - types[0]))
            if _pad_rows(self.config):
                pad, positions = self.config.pad_token_id, self.tensor(f"{root}{_POSITIONS}.weight").float()
                copies += [tokens[pad] + positions[pad] - positions[pad + 1 :] for tokens in copies]
            return torch.cat(copies)
        return self.source.weight(name)

    def adapters(self, name: str) -> dict[int, LowRank]:
        adapters = self.source.adapters(name)
        if not name.endswith(f"{_TOKENS}.weight"):
            return adapters
        copies = 2 if self.pairs else 1
        rows = [*range(self.config.vocab_size)] * copies + [self.config.pad_token_id] * _pad_rows(self.config) * copies
        return {number: LowRank(each.a, each.b[rows]) for number, each in adapters.items()}

    def ignore(self, pattern: str) -> None:
        self.source.ignore(pattern)


@dataclass(frozen=True)
class SpelledPads:
    """RoBERTa does not count a padding token's position, and gives it a row of its own in that table.

    The kernels count every token. Order means nothing else to an encoder, so pads move to the end of the text, where
    each takes an id whose row exchanges that place's position for the pad's.
    """

    pad: int
    vocabulary_size: int
    copies: int  # of the token table: one for each token type
    positions: int

    @classmethod
    def of(cls, config: Any, *, pairs: bool) -> Self | None:
        if config.model_type not in ENCODERS or not _pad_rows(config):
            return None
        return cls(config.pad_token_id, config.vocab_size, 2 if pairs else 1, _pad_rows(config))

    def move(self, tokens: list[int]) -> tuple[list[int], list[int]] | None:
        """The ids to run, and the index in `tokens` of each. None for a text with no pad."""
        size = self.vocabulary_size
        if self.pad not in tokens and self.pad + size not in tokens:
            return None
        order = sorted(range(len(tokens)), key=lambda index: tokens[index] % size == self.pad)
        moved = [
            self.copies * size + token // size * self.positions + place if token % size == self.pad else token
            for place, token in enumerate(tokens[index] for index in order)
        ]
        return moved, order


def _pad_rows(config: Any) -> int:
    return 0 if config.model_type == "bert" else int(config.max_position_embeddings) - _first_position(config)


def _first_position(config: Any) -> int:
    return 0 if config.model_type == "bert" else int(config.pad_token_id) + 1
