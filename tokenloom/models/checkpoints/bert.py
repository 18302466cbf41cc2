"""An encoder's embedding tables, in the form that the decoder reads."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom.kernels.weights import LowRank, Weight
from tokenloom.models.families.bert import POSITIONS, TOKENS, TYPES, first_position, pad_rows
from tokenloom.models.reader import TensorSource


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
        if table == root + POSITIONS:
            first_type = self.tensor(f"{root}{TYPES}.weight")[0].float()
            return self.tensor(name)[first_position(self.config) :].float() + first_type
        if table == root + TOKENS and (self.pairs or pad_rows(self.config)):
            copies, types = [self.tensor(name)], self.tensor(f"{root}{TYPES}.weight").float()
            if self.pairs:
                copies.append(copies[0] + (types[1] - types[0]))
            if pad_rows(self.config):
                pad, positions = self.config.pad_token_id, self.tensor(f"{root}{POSITIONS}.weight").float()
                copies += [tokens[pad] + positions[pad] - positions[pad + 1 :] for tokens in copies]
            return torch.cat(copies)
        return self.source.weight(name)

    def adapters(self, name: str) -> dict[int, LowRank]:
        adapters = self.source.adapters(name)
        if not name.endswith(f"{TOKENS}.weight"):
            return adapters
        copies = 2 if self.pairs else 1
        rows = [*range(self.config.vocab_size)] * copies + [self.config.pad_token_id] * pad_rows(self.config) * copies
        return {number: LowRank(each.a, each.b[rows]) for number, each in adapters.items()}

    def ignore(self, pattern: str) -> None:
        self.source.ignore(pattern)
