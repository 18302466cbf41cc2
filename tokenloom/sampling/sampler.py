"""A request's sampling settings, turned into one draw for each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenloom.kernels.step import Draw

_WORD = 2**64 - 1
_COLDEST = 1e-6  # below this, float32 logits cannot tell sampling from greedy


def _mix(x: int) -> int:
    """SplitMix64's finalizer."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31


def uniform(seed: int, index: int) -> float:
    """The random number of an answer's `index`th token. With no state, it cannot depend on how steps fell."""
    return (_mix(_mix(seed & _WORD) + (index + 1) * 0x9E3779B97F4A7C15 & _WORD) >> 11) / 2**53


def best_share(filter_thres: float, width: int) -> int:
    """The top_k that a `filter_thres` stands for."""
    return max(1, int((1 - filter_thres) * width))


@dataclass(frozen=True, kw_only=True)
class Sampler:
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int = -1  # as in Draw

    def draw(self, tokens: Sequence[int], prompt_length: int, position: int, mask: Any = None) -> Draw:
        """How to choose the token at `position`, given those before it."""
        ids = edits = None
        if self.logit_bias or self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty:
            ids, edits = self._edits(tokens, prompt_length, position)
        temperature = self.temperature if self.temperature >= _COLDEST else 0.0
        chance = uniform(self.seed, position - prompt_length) if temperature else 0.0
        return Draw(-1, ids, edits, mask, temperature, self.top_k, self.top_p, self.min_p, chance, self.logprobs)

    def _edits(self, tokens: Sequence[int], prompt_length: int, position: int) -> tuple[Any, Any]:
        """transformers' repetition penalty counts the prompt; OpenAI's two penalties count only the answer."""
        seen = np.array(tokens[:position] if self.repetition_penalty != 1 else [], np.int32)
        new, counts = np.unique(np.array(tokens[prompt_length:position], np.int32), return_counts=True)
        biased = np.fromiter(self.logit_bias, np.int32)
        ids = np.unique(np.concatenate([seen, new, biased]))
        edits = np.tile(np.array([0, 1, 0], np.float32), (len(ids), 1))
        edits[ids.searchsorted(biased), 0] = list(self.logit_bias.values())
        edits[ids.searchsorted(seen), 1] = self.repetition_penalty
        edits[ids.searchsorted(new), 2] = -self.presence_penalty - self.frequency_penalty * counts
        return ids, edits
