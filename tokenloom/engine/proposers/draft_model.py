"""Drafts from a smaller model with the same vocabulary, which has a cache of its own."""

import math
from dataclasses import dataclass, field

from tokenloom.engine.cache.allocation import Allocation, ScheduledChunk
from tokenloom.engine.generation import Generation
from tokenloom.engine.policy import Policy
from tokenloom.engine.proposers.network import NetworkProposer
from tokenloom.engine.sequence import Sequence
from tokenloom.kernels.ops import DeviceArray
from tokenloom.kernels.step import Chunk
from tokenloom.models.model import EngineModel


@dataclass
class _Copy:
    """A sequence as the draft model has it."""

    allocation: Allocation
    chunks: list[ScheduledChunk] = field(default_factory=list)  # of the last draft, not yet known to be right


class DraftModel(NetworkProposer):
    name = "draft model"

    def __init__(self, model: EngineModel, policy: Policy, vocabulary_size: int, weights: str = "") -> None:
        super().__init__(model.kernels, vocabulary_size)
        self.model = model
        self._weights = weights
        self._policy = policy
        self._start_afresh()
        model.allocate(policy.cache)

    @property
    def untouched_bytes(self) -> int:
        return self.model.cache_layout.bytes_of(self._cache.untouched)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        if copy := self._copies.pop(sequence, None):
            self._cache.free(copy.allocation)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._cache = self._policy.cache_manager()
        self._copies: dict[Sequence, _Copy] = {}

    def _admit(self, sequence: Generation, chunk: ScheduledChunk, longest: int) -> bool:
        length = len(sequence.tokens)
        if length + longest > min(self.model.context, self._policy.rotary_switch or math.inf):
            self.release(sequence)
        elif sequence not in self._copies and len(self._copies) < self._policy.max_running:
            allocation = Allocation(sequence.id, sequence.tokens, salt=sequence.salt, weights=self._weights)
            if self._cache.admit(allocation, length, length - 1):
                self._copies[sequence] = _Copy(allocation)
        return sequence in self._copies

    def _keep(self, sequence: Sequence, positions: int) -> None:
        copy = self._copies[sequence]
        for chunk in copy.chunks:
            computed = chunk.stop if chunk.stop <= positions else copy.allocation.computed
            self._cache.commit(copy.allocation, chunk, computed)
        copy.chunks = []

    def _next_chunk(self, sequence: Generation, chunk: ScheduledChunk, draft: list[int]) -> Chunk | None:
        """The last drafted token, or what the draft model has yet to read, a step's worth at a time."""
        copy, end = self._copies[sequence], len(sequence.tokens) + len(draft)
        stop = min(end, copy.allocation.position + self._policy.step_tokens)
        if own := self._cache.extend(copy.allocation, stop, int(stop == end), draft[-1:]):
            copy.chunks.append(own)
        return own

    def _extend(self, chunks: list[Chunk]) -> DeviceArray:
        return self.model.extend(chunks)
