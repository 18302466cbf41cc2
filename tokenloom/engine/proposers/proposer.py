"""What a source of drafts does."""

from typing import Protocol

from tokenloom.engine.cache.allocation import ScheduledChunk
from tokenloom.engine.generation import Generation
from tokenloom.engine.sequence import Sequence

# Where drafts could go: a sequence's chunk in the coming step, and the most tokens that may be added to it.
# A draft follows the known tokens and the chunk's `speculative_tokens`, which are sampled but not known yet.
Openings = dict[Generation, tuple[ScheduledChunk, int]]
Drafts = dict[Generation, list[int]]


class Proposer(Protocol):
    fills_step: bool  # its drafts nearly always hold. Others fill a step only to `Policy.draft_rows`.

    def propose(self, openings: Openings, rows: int) -> Drafts:
        """Drafts for some of the sequences, none empty, of at most `rows` tokens in all."""

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that has left the batch."""
