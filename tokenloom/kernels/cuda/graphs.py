"""A step replays a CUDA graph, whether it holds decoded tokens, chunks of prompts or both.

A graph is captured for a capacity. What the step holds within it, the kernels read from the card's memory.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tokenloom.kernels.cuda.batch import Batch, Capacity, words
from tokenloom.kernels.cuda.tuned import Tuned
from tokenloom.kernels.step import Chunk, Step

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, *range(512, 2048, 128))
BUCKETS += (*range(2048, 4096, 256), *range(4096, 8193, 512))
TABLE_WORDS = 2**20  # room for the block tables of 16 million positions
DRAFTED = 4  # rows with logits for each sequence, on average, up to which a full step of drafts has a graph


def capacities(rows: int, sequences: int, context: int) -> list[Capacity]:
    """One for each bucket, up to the first that holds the largest step, with logits for a row of each sequence.

    Drafts want logits for every row, so some buckets have a second capacity that computes them all.
    """
    sizes = BUCKETS[: bisect_left(BUCKETS, rows) + 1]
    most = next((size for size in sizes if size >= sequences), sizes[-1])
    plain = [Capacity(size, min(size, most), min(size, most), context) for size in sizes]
    return sorted(plain + [Capacity(size, most, size, context) for size in sizes if most < size <= DRAFTED * most])


class Graphs:
    """Capturing writes to block 0."""

    def __init__(
        self, forward: Callable[[Batch], Tensor], width: int, tuned: Tuned, capacities: list[Capacity]
    ) -> None:
        self.capacities = capacities
        self._forward = forward
        card, outputs = tuned.card, max(each.outputs for each in capacities)
        buffer = torch.zeros(words(capacities[-1]) + TABLE_WORDS, dtype=torch.int32, device=card.device)
        self._load = partial(tuned.upload, into=buffer)
        blank = Step([Chunk(0, [0], 0, 1, [0])])
        self._logits = torch.empty(outputs, width, dtype=torch.float32, device=card.device)
        # The capacities lay the one buffer out differently, so each is loaded just before its capture.
        passes = (partial(_fill, self._logits, forward, self._load(blank, each)) for each in capacities[::-1])
        self._replays = dict(zip(capacities[::-1], card.capture(passes), strict=True))

    def capacity(self, step: Step) -> Capacity | None:
        """The smallest that holds the step. None does if it wants very many logits, as scoring a long prompt does."""
        if len(step.blocks) > TABLE_WORDS or step.embedded_rows:  # a graph has no place for embeddings
            return None
        return next((each for each in self.capacities if each.holds(step)), None)

    def replay(self, step: Step, capacity: Capacity) -> Tensor:
        self._load(step, capacity)
        self._replays[capacity]()
        return self._logits[: len(step.outputs)]

    def trial(self, step: Step, capacity: Capacity) -> Tensor:
        """A replay for a check, in which logits that were left from before cannot pass for its own."""
        self._logits.fill_(torch.nan)
        return self.replay(step, capacity)

    def launch(self, step: Step, capacity: Capacity) -> Tensor:
        """What `replay` should give, computed without the graph."""
        return self._forward(self._load(step, capacity))[: len(step.outputs)]


def _fill(logits: Tensor, forward: Callable[[Batch], Tensor], batch: Batch) -> None:
    logits[: batch.capacity.outputs].copy_(forward(batch))
