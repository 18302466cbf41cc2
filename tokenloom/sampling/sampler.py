"""A request's sampling settings, and the table of a step's rows that is made from them."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenloom.kernels.sampling import COLUMNS, ROW, SamplingBatch, SamplingRow

_WORD = 2**64 - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_COLDEST = 1e-6  # below this, float32 logits cannot tell sampling from greedy
# Counted from the end of a table, to reach into its last row.
_BIASES, _HISTORY, _LENGTH, _PROMPT_LENGTH, _MASK, _UNIFORM = (
    COLUMNS.index(name) - len(COLUMNS) for name in ("biases", "history", "length", "prompt_length", "mask", "uniform")
)


def _mix(x: Any) -> Any:
    """SplitMix64's finalizer, for an integer or an array of uint64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31


def uniforms(seed: int, start: int, count: int) -> list[float]:
    """The random numbers of an answer's tokens from `start` on. With no state, they cannot depend on how steps fell."""
    counters = np.arange(start + 1, start + 1 + count, dtype=np.uint64) * np.uint64(_GOLDEN_RATIO)
    numbers: list[float] = ((_mix(counters + np.uint64(_mix(seed & _WORD))) >> 11) / 2**53).tolist()
    return numbers


def best_share(filter_thres: float, width: int) -> int:
    """The top_k that a `filter_thres` stands for."""
    return max(1, int((1 - filter_thres) * width))


@dataclass(kw_only=True)
class Sampler:
    """One sequence's settings, in the form that each of its sampling rows is copied from."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int | None = None  # all three then count so many of the last tokens, the prompt's among them
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int = -1  # as in SamplingRow

    def __post_init__(self) -> None:
        self.random = self.temperature >= _COLDEST
        penalties = bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)
        self.penalized = penalties and self.penalty_window != 0
        row = SamplingRow(
            bias_count=len(self.logit_bias),
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            temperature=self.temperature if self.random else 0.0,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            logprobs=self.logprobs,
        )
        self.row = array("d", row)
        self.bias_ids, self.bias_values = array("i", self.logit_bias), array("f", self.logit_bias.values())
        self.history = array("i")  # a copy of the tokens, if they are penalized
        self._uniforms: list[float] = []
        self._first_uniform = 0

    def uniform(self, index: int) -> float:
        """The random number of the answer's `index`th token. They are made 128 at a time, which costs no more."""
        if not 0 <= index - self._first_uniform < len(self._uniforms):
            self._first_uniform, self._uniforms = index, uniforms(self.seed, index, 128)
        return self._uniforms[index - self._first_uniform]


class SamplingBuilder:
    """Collects a step's sampling rows, one for each row of logits."""

    def __init__(self) -> None:
        self._table = array("d")
        self._history = array("i")
        self._bias_ids, self._bias_values = array("i"), array("f")
        self._masks: list[Any] = []

    @property
    def rows(self) -> int:
        return len(self._table) // len(COLUMNS)

    def sample(
        self, sampler: Sampler, tokens: Sequence[int], prompt_length: int, draft: Sequence[int] = (), mask: Any = None
    ) -> None:
        """Choose the token that follows the known `tokens` and then `draft`."""
        table, length = self._table, len(tokens) + len(draft)
        table += sampler.row
        if sampler.random:
            table[_UNIFORM] = sampler.uniform(length - prompt_length)
        if sampler.penalized:
            sampler.history.extend(tokens[len(sampler.history) :])
            counted, window = sampler.history + array("i", draft) if draft else sampler.history, sampler.penalty_window
            if window:
                counted, prompt_length = counted[-window:], 0
            table[_HISTORY], table[_LENGTH], table[_PROMPT_LENGTH] = len(self._history), len(counted), prompt_length
            self._history += counted
        if sampler.logit_bias:
            table[_BIASES] = len(self._bias_ids)
            self._bias_ids += sampler.bias_ids
            self._bias_values += sampler.bias_values
        if mask is not None:
            table[_MASK] = len(self._masks)
            self._masks.append(mask)

    def score(self, token: int, alternatives: int) -> None:
        self._table.extend(SamplingRow(token, logprobs=alternatives))

    def skip(self, rows: int) -> None:
        """Fill in for rows whose tokens nobody will read."""
        self._table += array("d", SamplingRow(token=0)) * rows

    def build(self) -> SamplingBatch:
        return SamplingBatch(
            np.frombuffer(self._table, ROW),
            np.frombuffer(self._history, np.int32),
            np.frombuffer(self._bias_ids, np.int32),
            np.frombuffer(self._bias_values, np.float32),
            np.array(self._masks, np.int32, ndmin=2),
        )
