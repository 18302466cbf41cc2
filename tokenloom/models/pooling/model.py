"""A network that ends in hidden states, and the pipeline that pools them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tokenloom.kernels.cache import CacheSize, LayerCache
from tokenloom.kernels.ops import Floats
from tokenloom.kernels.step import Chunk
from tokenloom.models.model import EngineModel, Task
from tokenloom.models.pooling.pipeline import Pipeline


@dataclass(eq=False)
class PooledModel:
    """In place of logits, `extend` gives one vector for each chunk that has outputs, pooled from those rows."""

    network: EngineModel
    pipeline: Pipeline

    def __post_init__(self) -> None:
        network, pipeline = self.network, self.pipeline
        self.task: Task = pipeline.task
        self.width = pipeline.vocabulary_size
        # A text's pooled rows must all come from one step.
        self.chunkable = network.chunkable and not network.bidirectional and pipeline.last_token_only
        self.kernels = network.kernels
        self.context = network.context
        self.token_bytes = network.token_bytes
        self.cache_layout = network.cache_layout
        self.rotary_switch = network.rotary_switch
        self.sparsity = network.sparsity
        self.bidirectional = network.bidirectional
        self.paged = network.paged

    def cache_room(self, rows: int, outputs: int) -> int:
        return self.network.cache_room(rows, outputs if self.chunkable else rows)

    def allocate(self, size: CacheSize) -> Sequence[LayerCache]:
        return self.network.allocate(size)

    def extend(self, chunks: Sequence[Chunk]) -> Floats:
        plans = [self._plan(chunk) for chunk in chunks]
        hidden = self.kernels.to_host(self.network.extend([chunk for chunk, _ in plans]))
        pooled = [(chunk, rows) for chunk, rows in plans if chunk.outputs]
        vectors, row = np.empty((len(pooled), self.pipeline.dimensions), np.float32), 0
        for index, (chunk, rows) in enumerate(pooled):
            states = hidden[row : row + chunk.outputs][rows]
            vectors[index] = self.pipeline.pool(states, chunk.stop - len(states))
            row += chunk.outputs
        return vectors

    def _plan(self, chunk: Chunk) -> tuple[Chunk, Any]:
        """What the network runs for a chunk, and an index of the output rows to pool."""
        pads = self.pipeline.spelled_pads
        if self.paged and pads and (moved := pads.move(chunk.tokens)):
            tokens, order = moved
            return replace(chunk, tokens=tokens, start=0, outputs=chunk.stop), np.argsort(order)[-chunk.outputs :]
        if self.paged and self.pipeline.first_token_only:  # which spares the other rows the last feed-forward
            chunk = replace(chunk, outputs=1, outputs_first=True)
        return chunk, slice(None)

    def release(self, sequence: int) -> None:
        self.network.release(sequence)
