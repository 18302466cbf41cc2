"""A model's input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from tokenloom.kernels.step import Span


@dataclass(frozen=True)
class Prompt:
    """Tokens, and the spans among them that are not read as text is."""

    tokens: list[int]
    spans: Sequence[Span] = ()
    after_tool: bool = False  # it ends with a tool's result, so the user's next turn may part from it far back

    def __post_init__(self) -> None:
        edges = [edge for span in self.spans for edge in (span.start, span.stop)]
        if any(edge > following for edge, following in pairwise([*edges, len(self.tokens)])):
            raise ValueError("A prompt's spans must be in order, apart from each other, and within its tokens.")

    def __len__(self) -> int:
        return len(self.tokens)

    def read_both_ways(self) -> Self:
        """As an encoder reads a text, and GPT-JT a prompt."""
        return replace(self, spans=(*self.spans, Span(0, len(self.tokens), two_way=True)))
