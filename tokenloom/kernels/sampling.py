"""The sampler's side of the kernels' protocol: what a step samples, and the outcome, as arrays.

A sampler keeps nothing about a sequence. Penalties are counted on the device from the token history that comes with
the step, so a rejected draft, a preemption or a step that is run again leaves nothing to undo.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_TOP = 20  # alternatives to a token


class SamplingRow(NamedTuple):
    """How to sample one row of logits: the columns of `SamplingBatch.table`, in their order of effect.

    The arrays that the comments name are the batch's.
    """

    token: int = -1  # if not -1, nothing is chosen: this token is only scored
    # Add `bias_values[biases : biases + bias_count]` to the logits of the `bias_ids` there, which differ.
    biases: int = 0
    bias_count: int = 0
    # The tokens before this one are `history[history : history + length]`. Without penalties, length is 0.
    history: int = 0
    length: int = 0
    prompt_length: int = 0
    # A token anywhere in the history has its logit multiplied by this if negative, and divided by it otherwise.
    repetition_penalty: float = 1.0
    # A token that is n > 0 times in the history after the prompt then gets float32(-presence - frequency * n) added.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    mask: int = -1  # if not -1, its row of `masks`
    temperature: float = 0.0  # 0 takes the best token, the lowest id among equals
    top_k: int = 0  # 0 is off. Every filter keeps all tokens that tie with the last one it keeps.
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # in [0, 1): where to cut the kept tokens' cumulative probability, in id order
    logprobs: int = -1  # if not -1, score the token under the unedited row, with this many alternatives


COLUMNS = SamplingRow._fields
ROW = np.dtype([(name, np.float64) for name in COLUMNS])  # one type, so that a kernel can index the table as a matrix


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """One `SamplingRow` for each row of logits. All arrays are contiguous, and any but the table may be empty."""

    table: NDArray[Any]  # [rows] of ROW
    history: NDArray[np.int32]
    bias_ids: NDArray[np.int32]
    bias_values: NDArray[np.float32]
    masks: NDArray[np.int32]  # [masks, words]; bit i of a row allows token i

    @classmethod
    def of(
        cls, rows: Sequence[SamplingRow], history: Any = (), bias_ids: Any = (), bias_values: Any = (), masks: Any = ()
    ) -> "SamplingBatch":
        """The plain way to make a few rows."""
        return cls(
            np.array([tuple(row) for row in rows], ROW),
            np.array(history, np.int32),
            np.array(bias_ids, np.int32),
            np.array(bias_values, np.float32),
            np.array(masks, np.int32, ndmin=2),
        )

    def alternatives(self, size: int) -> int:
        """The most alternatives that any row wants, among `size` tokens, or -1 if no row is scored."""
        return min(size, int(self.table["logprobs"].max()))


class SampledToken(NamedTuple):
    """A token with its log-probability."""

    token: int
    logprob: float = 0.0
    top: Sequence[tuple[int, float]] = ()  # the likeliest tokens and their log-probabilities, best first


@dataclass(frozen=True, slots=True)
class SampledBatch:
    """The outcome of a `SamplingBatch`. Only what a row asked for has a meaning."""

    tokens: NDArray[np.int32]  # [rows]; -1 if the row holds NaN or allows nothing
    logprobs: NDArray[np.float32]  # [rows]
    top_ids: NDArray[np.int32]  # [rows, at least SamplingBatch.alternatives], best first
    top_logprobs: NDArray[np.float32]

    def token(self, row: int, alternatives: int) -> SampledToken:
        top = zip(
            self.top_ids[row, :alternatives].tolist(), self.top_logprobs[row, :alternatives].tolist(), strict=True
        )
        return SampledToken(self.tokens.item(row), self.logprobs.item(row), list(top))


# What `Kernels.sample` returns. Calling it waits for that sample, and for nothing that was launched after it.
PendingSamples = Callable[[], SampledBatch]


def placeholder(row: int) -> int:
    """Stands in `Step.tokens` for the token that the latest `sample` gives in this row, or for token 0 if it fails.

    Only kernels that are `asynchronous` are given one. It is its own inverse.
    """
    return -1 - row
