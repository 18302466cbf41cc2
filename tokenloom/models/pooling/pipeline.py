"""What comes before and after the network of a model that embeds or reranks, as plain data."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tokenloom.models.pooling.heads import POOLINGS, Array, Module, Normalize
from tokenloom.models.pooling.inputs import PlainInputs, TemplatedInputs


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


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    task: Literal["embed", "rerank"]
    inputs: PlainInputs | TemplatedInputs
    vocabulary_size: int
    type_stride: int  # added to the id of a token of the second type; 0 if the model has no types
    max_length: int  # what the model was trained to read, which may be less than its positions
    prompts: dict[str, str]
    default_prompt_name: str | None
    include_prompt: bool  # a prompt's positions are pooled too
    padding: int | None  # a decoder's classifier reads the last position that is not this token
    spelled_pads: SpelledPads | None  # for the decoder; the fallback's own code places them
    poolings: tuple[str, ...]  # their results go side by side
    modules: tuple[Module, ...]
    dimensions: int
    own_head: bool  # the network ends in a classifier that only transformers can run

    @property
    def last_token_only(self) -> bool:
        return self.poolings == ("lasttoken",)

    @property
    def first_token_only(self) -> bool:
        return self.poolings == ("cls",) and self.include_prompt

    def pool(self, rows: Array, first: int) -> Array:
        """One text's vector, from its hidden states at position `first` and on."""
        return pool(self.poolings, self.modules, rows, first)

    def shorten(self, vector: Array, dimensions: int) -> Array:
        """A normalized model's vector still has length 1, as OpenAI's do."""
        if dimensions == len(vector):
            return vector
        return Normalize()(vector[:dimensions]) if Normalize() in self.modules else vector[:dimensions]


def pool(poolings: tuple[str, ...], modules: tuple[Module, ...], rows: Array, first: int) -> Array:
    vector = np.concatenate([POOLINGS[name](rows, first) for name in poolings])
    for module in modules:
        vector = module(vector)
    return vector
