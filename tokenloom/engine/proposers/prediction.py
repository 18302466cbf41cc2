"""Drafts from the checkpoint's own head for multi-token prediction, whose cache every step of the model keeps up."""

from dataclasses import replace

from tokenloom.engine.cache.allocation import ScheduledChunk
from tokenloom.engine.cache.manager import CacheManager
from tokenloom.engine.generation import Generation
from tokenloom.engine.proposers.network import NetworkProposer
from tokenloom.kernels.ops import DeviceArray
from tokenloom.kernels.step import Chunk
from tokenloom.models.model import PredictingModel


class MultiTokenPrediction(NetworkProposer):
    """A draft writes only to the blocks and the state slot that the coming step writes anew, so it needs no undoing."""

    name = "prediction head"

    def __init__(self, model: PredictingModel, cache: CacheManager, vocabulary_size: int) -> None:
        super().__init__(model.kernels, vocabulary_size)
        self._model = model
        self._cache = cache

    def _admit(self, sequence: Generation, chunk: ScheduledChunk, longest: int) -> bool:
        """The head needs the model's hidden row from just before the latest token."""
        return chunk.stop - chunk.start == 1

    def _next_chunk(self, sequence: Generation, chunk: ScheduledChunk, draft: list[int]) -> Chunk | None:
        start, slot = chunk.start + len(draft), chunk.saves[-1][1]
        if not self._cache.grow(sequence.allocation, start + 2):  # for this row, and the token that it drafts
            return None
        state = slot if draft else chunk.state
        return replace(
            chunk, start=start, stop=start + 1, state=state, saves=[(start + 1, slot)], speculative_tokens=draft[-1:]
        )

    def _extend(self, chunks: list[Chunk]) -> DeviceArray:
        return self._model.predict(chunks)
