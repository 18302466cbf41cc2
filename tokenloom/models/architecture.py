"""A model as its family describes it: the layers, and what comes before and after them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.models.layers.layer import AnyLayer
from tokenloom.models.layers.layer_inputs import LayerInputs
from tokenloom.models.layers.prediction import PredictionHead
from tokenloom.models.reader import AnyNorm, Projection


@dataclass(frozen=True, kw_only=True)
class Head:
    """From the final hidden rows to logits. Its name does not follow the architecture's root."""

    names: Sequence[str] = ("lm_head",)  # any one of these
    tied: bool  # the token table serves if the checkpoint has no matrix of its own
    bias: bool = False
    scale: float = 1.0
    soft_cap: float = 0.0  # if not 0, a logit s becomes soft_cap * tanh(s / soft_cap)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    hidden: int
    context: int  # the most positions, as the config states it
    longest_context: int  # what --context-length may ask for, which rotary scaling can make longer
    roots: Sequence[str] = ("model.", "")  # the checkpoint has one of these before all names but the head's
    tokens: Projection  # a table, with an output for each token
    positions: Projection | None = None
    embedding_scale: float = 1.0
    embedding_norm: AnyNorm | None = None
    layer_inputs: LayerInputs | None = None
    deep_inputs: int = 0  # a span brings so many more embeddings, which are added after the first layers in turn
    layer_prefix: str = "layers"
    layers: Sequence[AnyLayer]
    final_norm: AnyNorm | None
    head: Head | None  # without one, the result is the final hidden rows
    prediction_head: PredictionHead | None = None  # it drafts tokens, if the checkpoint has its weights
    rotary_switch: int | None = None  # see Rotary.switch
    unread: Sequence[str] = ()  # regexes for tensors that play no part in generating text

    @property
    def width(self) -> int:
        """The size of the vocabulary, padding included."""
        return self.tokens.outputs
