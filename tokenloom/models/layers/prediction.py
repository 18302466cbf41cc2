"""Multi-token prediction: one more layer, which guesses the next token without the model's own layers."""

from dataclasses import dataclass
from typing import Generic

import numpy as np

from tokenloom.kernels.ops import Batch, Cache, Convolution, Matrix, Rows
from tokenloom.models.layers.attention import SelfAttention
from tokenloom.models.layers.latent import MultiHeadLatentAttention
from tokenloom.models.layers.part import ForwardPass, Part
from tokenloom.models.reader import Projection, Reader, RmsNorm


@dataclass(frozen=True, kw_only=True)
class PredictionHead:
    """Its input at a position is that position's token, and the model's final hidden row of the position before.

    So its keys and values depend on the same tokens as any layer's, and are cached with them. As in llama.cpp, zeros
    stand for the row before the first. It shares the model's token table and its matrix for logits.
    """

    prefix: str  # before the names here
    token_norm: RmsNorm
    hidden_norm: RmsNorm
    combine: Projection  # of [token | hidden]
    layer_prefix: str = ""  # between `prefix` and the names of the two parts
    mixer: SelfAttention | MultiHeadLatentAttention
    feed_forward: Part
    final_norm: RmsNorm


class Predictor(Generic[Batch, Rows, Matrix, Cache]):
    """A `PredictionHead` with its weights."""

    def __init__(self, head: PredictionHead, top: Reader[Batch, Rows, Matrix, Cache], layer: int) -> None:
        read = top.under(head.prefix, layer)
        self._ops = read.kernels
        self._token_norm, self._hidden_norm = read.norm(head.token_norm), read.norm(head.hidden_norm)
        self._combine = read.matrix([head.combine], 2 * read.hidden)
        parts = read.under(head.layer_prefix, layer)
        self._mixer, self._store = head.mixer.load_with_store(parts)
        self._feed_forward = head.feed_forward.load(parts)
        self.final_norm = read.norm(head.final_norm)
        # It gives each row the one before it, which between steps is a state like any other.
        self._delay = Convolution(read.on_device(np.repeat([[1], [0]], read.hidden, 1)), None, None)
        self._latest = read.keep(self._delay.keeps)

    def token_rows(self, embeddings: Rows) -> Rows:
        return self._ops.normalize(embeddings, self._token_norm)

    def follow(self, step: ForwardPass[Batch, Rows, Cache], tokens: Rows, hidden: Rows) -> None:
        """Cache the keys and values of the model's own step, so that a draft can start after any of its rows."""
        self._store(step, self._input(tokens, self._delayed(step, hidden)))

    def draft(self, step: ForwardPass[Batch, Rows, Cache], tokens: Rows) -> Rows:
        """For chunks of one row. The result is saved in place of the model's hidden row, for the next draft."""
        x = self._input(tokens, self._delayed(step, tokens))  # only to read the state, which is saved again below
        x = self._mixer(step, x, x)
        x = self._feed_forward(step, x, x)
        self._delayed(step, self._ops.normalize(x, self.final_norm))
        return self._ops.outputs(step.batch, x)

    def _delayed(self, step: ForwardPass[Batch, Rows, Cache], rows: Rows) -> Rows:
        return self._ops.convolve(step.batch, rows, self._delay, step.caches[self._latest])

    def _input(self, tokens: Rows, hidden: Rows) -> Rows:
        ops = self._ops
        return ops.project(ops.join(tokens, ops.normalize(hidden, self._hidden_norm)), self._combine)
