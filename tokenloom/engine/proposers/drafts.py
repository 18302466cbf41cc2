"""Speculative decoding: add drafted tokens to a step, so that one forward pass can confirm several.

Each drafted position is sampled as it would have been anyway, and the draft holds for as long as it agrees.
So a draft can change how fast an answer comes, and nothing else.
"""

from typing import cast

from tokenloom.engine.generation import GenerationBatch
from tokenloom.engine.proposers.constraint import ConstraintProposer
from tokenloom.engine.proposers.lookup import LONG_MATCH, SHORT_MATCH, PromptLookup
from tokenloom.engine.proposers.proposer import Openings, Proposer
from tokenloom.engine.scheduler import Batch, Scheduler
from tokenloom.engine.sequence import Sequence


class Drafter:
    """A sequence gets its draft from the first proposer that has one."""

    def __init__(self, scheduler: Scheduler, network: Proposer | None) -> None:
        self._scheduler = scheduler
        # A short match is right less often than a network is.
        self._of_text: list[Proposer] = [ConstraintProposer(), PromptLookup(LONG_MATCH if network else SHORT_MATCH)]
        self._proposers = [*self._of_text, *([network] if network else [])]

    def add_drafts(self, batch: Batch, collected: bool) -> int:
        """Lengthen the batch's chunks by drafts, and return the rows that they add.

        A network drafts only if the step before is `collected`: its samples would take the place of that step's.
        """
        policy, cache, rows = self._scheduler.policy, self._scheduler.cache, self._scheduler.step_rows
        openings: Openings = {}
        has_room = rows < policy.draft_rows
        for sequence, chunk in cast("GenerationBatch", batch):
            if not (has_room or sequence.guide) or sequence.rewinds or chunk.stop < len(sequence.tokens):
                continue
            limit = cache.speculation_limit(sequence.allocation)
            if (most := min(sequence.longest - 1, limit, chunk.start + sequence.chunk_limit) - chunk.stop) > 0:
                openings[sequence] = chunk, most
        for proposer in self._proposers if collected else self._of_text:
            if openings and (room := (policy.step_tokens if proposer.fills_step else policy.draft_rows) - rows) > 0:
                for sequence, draft in proposer.propose(openings, room).items():
                    chunk, _ = openings.pop(sequence)
                    cache.add_draft(sequence.allocation, chunk, draft)
                    rows += chunk.drafted
        return rows - self._scheduler.step_rows

    def release(self, sequence: Sequence) -> None:
        for proposer in self._proposers:
            proposer.release(sequence)
