"""Small steps replay a CUDA graph, since launching their kernels one by one takes longer than running them."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tokenloom.kernels.cuda.batch import Batch, padded
from tokenloom.kernels.cuda.card import Card
from tokenloom.kernels.step import Chunk, Step

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
TABLE_WORDS = 2**20  # room for the block tables of 16 million positions
EXTRA_ROWS = 64  # beyond one a sequence. Each row of a graph reads the cache for itself, which suits no long chunk.


class Graphs:
    """A graph for each bucket that a step of up to `rows` rows can fall in. Capturing writes to block 0."""

    def __init__(self, forward: Callable[[Batch], Tensor], card: Card, height: int, rows: int, context: int) -> None:
        self.sizes = BUCKETS[: bisect_left(BUCKETS, rows) + 1]
        self._forward = forward
        buffer = torch.zeros(TABLE_WORDS + 32 * self.sizes[-1], dtype=torch.int32, device=card.device)
        self._load = partial(padded, card=card, height=height, context=context, buffer=buffer)
        blank = Step([Chunk(0, [0], 0, 1, [0])])
        width = forward(self._load(blank, size=1)).shape[1]
        self._logits = torch.empty(self.sizes[-1], width, dtype=torch.float32, device=card.device)
        # The buckets lay the one buffer out differently, so each is loaded just before its capture.
        passes = (partial(_fill, self._logits, forward, self._load(blank, size=n)) for n in self.sizes[::-1])
        self._replays = dict(zip(self.sizes[::-1], card.capture(passes), strict=True))

    def bucket(self, step: Step) -> int | None:
        rows = len(step.tokens)
        if rows > min(self.sizes[-1], len(step.chunks) + EXTRA_ROWS) or len(step.blocks) > TABLE_WORDS:
            return None
        return self.sizes[bisect_left(self.sizes, rows)]

    def replay(self, step: Step, size: int) -> Tensor:
        self._load(step, size=size)
        self._replays[size]()
        return self._logits[: len(step.outputs)]

    def launch(self, step: Step, size: int) -> Tensor:
        """What `replay` should give, computed without the graph."""
        return self._forward(self._load(step, size=size))[: len(step.outputs)]


def _fill(logits: Tensor, forward: Callable[[Batch], Tensor], batch: Batch) -> None:
    logits[: len(batch.tokens)].copy_(forward(batch))
