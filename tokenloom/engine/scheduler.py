"""Which sequences run in the next step, and how far each of them goes."""

import time
from functools import partial
from typing import TYPE_CHECKING

from tokenloom.engine.cache.allocation import ScheduledChunk
from tokenloom.engine.cache.lineage import LONG
from tokenloom.engine.fairness import Holdings, charge, fair_order
from tokenloom.engine.policy import Policy
from tokenloom.engine.sequence import Sequence, Share
from tokenloom.engine.waiting import WaitingQueue
from tokenloom.kernels.sampling import placeholder
from tokenloom.kernels.step import Encoding

if TYPE_CHECKING:
    from tokenloom.engine.cache.disk.tier import DiskTier

Batch = list[tuple[Sequence, ScheduledChunk]]

_MOST_DISPLACEMENTS = 3  # times that a sequence gives its memory to a newcomer, so that it finishes in the end


class Scheduler:
    """Shares running places and each step's tokens fairly. It may plan a step while the one before is in flight.

    When the cache runs out, a sequence is preempted. The oldest never is for that, and always fits, so none starves.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.cache = policy.cache_manager()
        self.disk: DiskTier | None = None  # set before any work comes
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.preempted: list[Sequence] = []  # for the engine to take
        self.step_rows = 0  # in the latest batch, and those whose time goes to `encoding`
        # A sequence whose pictures are encoded in the latest step, for as long as so many rows would take.
        self.encoding: tuple[Sequence, Encoding, int] | None = None
        self.cache_queries = 0  # in tokens
        self.cache_hits = 0
        self.disk_hits = 0  # among those
        self._may_admit = False  # something has changed since the queue was last looked at
        self._out_of_room = False
        self._borrowers: list[Sequence] = []  # they may read blocks that others fill in the latest batch
        self._steps = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        self._may_admit = True

    def remove(self, sequence: Sequence) -> None:
        """A sequence leaves, finished or not. What it computed stays in the prefix cache."""
        self._may_admit = True
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            return
        del self.running[sequence]
        sequence.tenant_share.running -= 1
        sequence.request_share.running -= 1
        if self.disk:
            self.disk.leave(sequence.allocation)
        self.cache.retire(sequence.allocation)
        self._out_of_room = False

    def retract(self, sequence: Sequence, chunk: ScheduledChunk) -> None:
        """The chunk could not be run. Those who counted on blocks that it was to fill start again."""
        self.cache.invalidate_from(sequence.allocation, chunk.start)
        self.cache.cancel(sequence.allocation)
        while self._borrowers:
            if (borrower := self._borrowers.pop()) in self.running:
                self.cache.invalidate_from(borrower.allocation, 0)
                self._preempt(borrower)

    def next_batch(self) -> Batch:
        """Decodes come first, so that streams flow. The rest of the step's tokens go to prefills."""
        self._steps += 1
        self._borrowers, self.encoding = [], None
        if self._out_of_room and len(self.running) > 1:
            _, *younger = self.running
            self._preempt(
                max(younger, key=lambda s: (s.tenant_share.running, s.priority, s.request_share.running, s.id))
            )
        elif self._may_admit and self.waiting:
            self._admit()
        self._out_of_room = False
        decodes, prefills = self._pending()
        if self.disk and prefills:
            prefills = self._not_waiting_for(self.disk, prefills)
        step_tokens, late = self.policy.step_tokens, []
        half = max(1, step_tokens // 2)
        # Streams that would leave prompts less than half of the step take turns.
        if len(decodes) > half and len(decodes) + sum(prefills.values()) > step_tokens:
            decodes.sort(key=lambda sequence: sequence.last_step)
            decodes = fair_order(decodes, lambda sequence: 1, lambda share: 0)
            decodes, late = decodes[:half], decodes[half:]
        batch: Batch = []
        self._add_decodes(batch, decodes)
        self.step_rows = len(batch)
        if prefills:
            self._add_prefills(batch, prefills)
        if late := late[: max(0, step_tokens - self.step_rows)]:
            self.step_rows -= len(batch)
            self._add_decodes(batch, late)
            self.step_rows += len(batch)
        return batch

    def _pending(self) -> tuple[list[Sequence], dict[Sequence, int]]:
        """The running sequences that need one row, and those that need more, with how many."""
        decodes, prefills, switch = [], {}, self.policy.rotary_switch
        for sequence in self.running:
            allocation, needed = sequence.allocation, sequence.tokens_to_compute
            rows = needed - allocation.position
            if allocation.spans and allocation.awaited():
                prefills[sequence] = max(rows, self.policy.step_tokens)
            elif rows == 1:
                decodes.append(sequence)
            elif rows:
                prefills[sequence] = rows
            # Its next token is in flight. It can go on from a placeholder, unless that token must be its last,
            # or takes it past LongRoPE's switch.
            elif not sequence.ending and needed + 1 < sequence.longest and needed != switch:
                decodes.append(sequence)
        return decodes, prefills

    def _not_waiting_for(self, disk: "DiskTier", prefills: dict[Sequence, int]) -> dict[Sequence, int]:
        def reuse(sequence: Sequence) -> None:
            hits = self.cache_hits
            prefills[sequence] -= self._reuse(sequence)
            self.disk_hits += self.cache_hits - hits

        ready = [s for s in prefills if not disk.holds_back(s.allocation, s.scored_tokens - 1, partial(reuse, s))]
        return {sequence: prefills[sequence] for sequence in ready}

    def _reuse(self, sequence: Sequence) -> int:
        if skipped := self.cache.reuse(sequence.allocation, sequence.scored_tokens - 1):
            self._count_hits(sequence, skipped)
            self._borrowers.append(sequence)
        return skipped

    def _add_decodes(self, batch: Batch, decodes: list[Sequence]) -> None:
        extend = self.cache.extend
        for sequence in decodes:
            allocation = sequence.allocation
            launched = allocation.launched
            stop = (launched.stop if launched else allocation.computed) + 1
            speculative_tokens = [placeholder(launched.last_row)] if launched and stop > len(sequence.tokens) else ()
            if chunk := extend(allocation, stop, 1, speculative_tokens, sequence.rewinds):
                batch.append((sequence, chunk))
                sequence.last_step = self._steps
            else:
                self._out_of_room = True

    def _add_prefills(self, batch: Batch, wanted: dict[Sequence, int]) -> None:
        step_tokens, given = self.policy.step_tokens, {}
        order = list(wanted)
        if contended := self.step_rows + sum(wanted.values()) > step_tokens:
            order = fair_order(order, lambda sequence: min(wanted[sequence], step_tokens), lambda share: share.debt)
        for sequence in order:
            if self.step_rows >= step_tokens:
                break
            wanted[sequence] -= self._reuse(sequence)
            if encoding := sequence.allocation.awaited():
                given[sequence] = step_tokens - self.step_rows
                self.encoding, self.step_rows = (sequence, encoding, given[sequence]), step_tokens
            elif chunk := self._prefill(sequence, self._budget(sequence)):
                batch.append((sequence, chunk))
                given[sequence] = chunk.stop - chunk.start
                self.step_rows += given[sequence]
            else:
                self._out_of_room = True
        if contended:
            charge(wanted, given, step_tokens)
        self._may_admit = True  # a prefill may have found cached blocks in place of those it had reserved

    def _budget(self, sequence: Sequence) -> int:
        """A prompt that is scored never takes a longer step, since each of its rows has logits."""
        alone = len(self.running) == 1 and not self.waiting and sequence.scored_tokens >= sequence.tokens_to_compute
        return max(self.policy.step_tokens - self.step_rows, self.policy.lone_tokens if alone else 0)

    def _prefill(self, sequence: Sequence, token_budget: int) -> ScheduledChunk | None:
        allocation, stop = sequence.allocation, sequence.tokens_to_compute
        start = allocation.position
        if not self.policy.chunkable and start < sequence.prompt_length:
            stop = min(stop, sequence.prompt_length)
        else:
            stop = min(stop, start + min(token_budget, sequence.chunk_limit), self.cache.room(allocation))
            stop = allocation.cut(stop) if stop > start else stop
        outputs = max(0, stop - max(start, sequence.scored_tokens - 1))
        return self.cache.extend(allocation, stop, outputs, rewinds=sequence.rewinds) if stop > start else None

    def _admit(self) -> None:
        """Fill the running places in fair order, taking them or their memory from those who have too much."""
        self._may_admit = False
        while self._admit_front():
            pass

    def _admit_front(self) -> bool:
        """Try the front of the queue. Returns whether places changed hands, so that those behind should try too."""
        places, displaced = None, False
        refused: set[Share] = set()  # if a tenant's first sequence gets no place, neither do its others
        for sequence in self.waiting.in_order(max(1, self.policy.max_running - len(self.running)) + 1):
            if sequence.tenant_share in refused:
                continue
            if len(self.running) >= self.policy.max_running:
                places = places or Holdings(self.running, lambda sequence: 1)
                if (victim := places.victim_for(sequence)) is None:
                    refused.add(sequence.tenant_share)
                    continue
                self._preempt(victim)
                displaced = True
            places = None
            # A position whose logits are still wanted has to be computed, cached or not.
            while not self.cache.admit(sequence.allocation, sequence.tokens_to_compute, sequence.scored_tokens - 1):
                if (victim := self._victim_for_memory(sequence)) is None:
                    return False  # nobody overtakes it, or a long prompt could wait for ever
                self._preempt(victim)
            self._start(sequence)
        return displaced

    def _victim_for_memory(self, newcomer: Sequence) -> Sequence | None:
        victim = Holdings(self.running, lambda sequence: len(sequence.tokens)).victim_for(newcomer)
        if victim is None or victim.preemptions >= _MOST_DISPLACEMENTS:
            return None
        # A tenant's only sequence makes way only if it fills most of the cache.
        return victim if victim.tenant_share.running > 1 or 2 * len(victim.tokens) > self.policy.cache_tokens else None

    def _start(self, sequence: Sequence) -> None:
        self.waiting.start(sequence)
        self.running[sequence] = None
        sequence.tenant_share.running += 1
        sequence.request_share.running += 1
        if sequence.stats.started is None:
            sequence.stats.started = time.monotonic()
            self.cache_queries += sequence.prompt_length * self.policy.prefix_cache
            self.cache.trace(sequence.allocation, sequence.after_tool)
        self._count_hits(sequence, sequence.allocation.computed)
        if self.disk:
            self.disk.enter(sequence.allocation)

    def _count_hits(self, sequence: Sequence, tokens: int) -> None:
        """What a preempted sequence finds of its own work is not a hit."""
        if not sequence.preemptions:
            tokens = max(0, tokens - max(0, sequence.allocation.computed - sequence.prompt_length))
            sequence.stats.cached_tokens += tokens
            self.cache_hits += tokens
            allocation, cached = sequence.allocation, sequence.stats.cached_tokens
            missed = cached <= allocation.shared and allocation.expected - cached >= LONG
            sequence.stats.parted_at = allocation.shared if missed else None

    def restart_if_rotated(self, sequence: Sequence) -> None:
        """A sequence that has grown past LongRoPE's switch is computed again."""
        if self.cache.rotary_offset(sequence.tokens_to_compute) != sequence.allocation.rotary_offset:
            self._preempt(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.put_back(sequence)
        sequence.preemptions += 1
        self.preempted.append(sequence)
