"""Which sequences run in the next step, and how far each of them goes."""

import time
from collections import deque
from dataclasses import dataclass

from tokenloom.engine.blocks import BlockPool, chain
from tokenloom.engine.sequence import Sequence
from tokenloom.kernels.step import BLOCK, Chunk

Batch = list[tuple[Sequence, Chunk]]


@dataclass(frozen=True, kw_only=True)
class Policy:
    blocks: int
    max_running: int
    step_tokens: int
    draft_rows: int = 0  # drafts may fill a step up to this many rows, so they fade as load grows
    prefix_cache: bool = True
    chunkable: bool = True


class Scheduler:
    """First come, first served. Every running sequence advances in every step; when blocks run out, the newest waits.

    The oldest is never preempted for room and always fits, so nothing starves.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.pool = BlockPool(policy.blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preempted: list[Sequence] = []  # for the engine to take
        self.cache_queries = 0  # in tokens
        self.cache_hits = 0

    def next_batch(self) -> Batch:
        self._make_room()
        stops = []
        spare = self.policy.step_tokens - len(self.running)  # beyond the one row that each is owed
        for sequence in self.running:
            stops.append(self._plan(sequence, 1 + max(0, spare)))
            spare -= stops[-1] - sequence.computed - 1
        while self.waiting and (spare > 0 or not stops) and len(self.running) < self.policy.max_running:
            if not self._admit(self.waiting[0]):
                break
            sequence = self.waiting.popleft()
            self.running.append(sequence)
            stops.append(self._plan(sequence, spare))
            spare -= stops[-1] - sequence.computed
        room = self.policy.draft_rows - (self.policy.step_tokens - spare)
        batch = []
        for sequence, stop in zip(self.running, stops, strict=True):
            draft = self._draft(sequence, stop, room) if room > 0 else []
            room -= len(draft)
            batch.append((sequence, sequence.chunk(stop, draft)))
        return batch

    def remove(self, sequence: Sequence) -> None:
        """A sequence leaves, finished or not. What it computed stays in the prefix cache."""
        if not sequence.blocks:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._share(sequence, sequence.computed)
        for block in sequence.blocks[sequence.computed // BLOCK :]:
            self.pool.unshare(block)
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = sequence.shared = 0

    def retract(self, sequence: Sequence) -> None:
        """Its chunk could not be run. Send it back to wait, with all who counted on the blocks it was to fill."""
        unfilled = set(sequence.blocks[sequence.computed // BLOCK :])
        for each in reversed(self.running.copy()):
            if not unfilled.isdisjoint(each.blocks):
                # Nothing from the first such block on can be trusted, so none of it may stay shared.
                first = next(i for i, block in enumerate(each.blocks) if block in unfilled)
                each.computed = min(each.computed, first * BLOCK)
                self._preempt(each)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preempted.append(sequence)

    def _make_room(self) -> None:
        for sequence in self.running.copy():
            while sequence.blocks and not self._grow(sequence, sequence.goal):
                self._preempt(self.running[-1])

    def _grow(self, sequence: Sequence, positions: int) -> bool:
        missing = -(-positions // BLOCK) - len(sequence.blocks)
        if missing > 0:
            if (blocks := self.pool.acquire((), missing)) is None:
                return False
            sequence.blocks.extend(blocks)
        return True

    def _admit(self, sequence: Sequence) -> bool:
        # A position whose logits are still wanted has to be computed, cached or not.
        reusable = (sequence.settled - 1) // BLOCK if self.policy.prefix_cache else 0
        found = self.pool.find(self._keys(sequence, reusable)[:reusable])
        blocks = self.pool.acquire(found, -(-sequence.goal // BLOCK) - len(found))
        if blocks is None:
            return False
        sequence.blocks.extend(blocks)
        sequence.shared = len(found)
        sequence.computed = len(found) * BLOCK
        if sequence.started is None:
            sequence.started = time.monotonic()
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
            self.cache_queries += sequence.prompt_length * self.policy.prefix_cache
            self.cache_hits += sequence.cached_tokens
        return True

    def _plan(self, sequence: Sequence, allowance: int) -> int:
        """Where its chunk stops. The blocks that it will fill are shared at once, for others in this same step."""
        if not self.policy.chunkable and sequence.computed < sequence.prompt_length:
            stop = min(sequence.goal, sequence.prompt_length)
        else:
            stop = min(sequence.goal, sequence.computed + min(allowance, sequence.chunk_limit))
        self._share(sequence, stop)
        return stop

    def _draft(self, sequence: Sequence, stop: int, room: int) -> list[int]:
        left = sequence.prompt_length + sequence.max_length - stop - 1
        if sequence.guide or stop < len(sequence.tokens) or (most := min(room, left, sequence.chunk_limit - 1)) < 1:
            return []
        draft = sequence.drafter.propose(sequence.tokens, most)
        return draft if self._grow(sequence, stop + len(draft)) else []

    def _share(self, sequence: Sequence, positions: int) -> None:
        full = positions // BLOCK
        if self.policy.prefix_cache and full > sequence.shared:
            keys = self._keys(sequence, full)
            for index in range(sequence.shared, full):
                self.pool.share(sequence.blocks[index], keys[index])
            sequence.shared = full

    @staticmethod
    def _keys(sequence: Sequence, count: int) -> list[bytes]:
        keys = sequence.keys
        for index in range(len(keys), count):
            parent = keys[-1] if keys else _root(sequence)
            keys.append(chain(parent, sequence.tokens[index * BLOCK : (index + 1) * BLOCK]))
        return keys


def _root(sequence: Sequence) -> bytes:
    """What the first block depends on beside its tokens: the tenant, and all of a prompt that is read both ways."""
    tenant = chain(b"tenant", map(ord, sequence.salt))
    return chain(tenant, [-1, *sequence.tokens[: sequence.prompt_length * sequence.bidirectional]])
