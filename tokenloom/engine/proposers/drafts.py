"""Speculative decoding: add guessed tokens to a step, so that one forward pass can confirm several.

Each drafted position is sampled as it would have been anyway, and the draft holds for as long as it agrees.
So a draft can change how fast an answer comes, and nothing else.
"""

from typing import TYPE_CHECKING

from tokenloom.engine.proposers.lookup import LONG_MATCH, SHORT_MATCH
from tokenloom.engine.scheduler import Batch, Scheduler
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.engine.proposers.draft_model import DraftModel

_LONGEST_GUIDE_DRAFT = 16


def add_drafts(scheduler: Scheduler, batch: Batch, draft_model: "DraftModel | None") -> int:
    """Lengthen the batch's chunks by drafts, and return the rows that they add.

    A constraint's own drafts nearly always hold, so they may fill the step. The others only fill it to `draft_rows`.
    """
    policy, cache, rows = scheduler.policy, scheduler.cache, scheduler.step_rows
    unmatched = []
    for sequence, chunk in batch:
        if not (sequence.guide or rows < policy.draft_rows):
            continue
        if sequence.rewinds or chunk.stop < len(sequence.tokens):
            continue
        last = min(
            sequence.longest - 1, cache.speculation_limit(sequence.allocation), chunk.start + sequence.chunk_limit
        )
        most, in_flight = min(last - chunk.stop, policy.step_tokens - rows), len(chunk.speculative_tokens)
        draft = []
        if most > 0 and sequence.guide:
            try:
                draft = sequence.guide.draft(min(most, _LONGEST_GUIDE_DRAFT) + in_flight)[in_flight:]
            except TokenloomError:
                continue  # it raises again for its mask, where the sequence is ended
        if not draft and (most := min(most, policy.draft_rows - rows)) > 0:
            # A short match is right less often than a draft model is.
            draft = sequence.lookup.propose(
                sequence.tokens, most, in_flight, LONG_MATCH if draft_model else SHORT_MATCH
            )
            if not draft and not in_flight and chunk.start >= sequence.prompt_length:
                unmatched.append((sequence, chunk, most))
        if draft:
            cache.add_draft(sequence.allocation, chunk, draft)
            rows += chunk.drafted
    if draft_model and unmatched and (each := (policy.draft_rows - rows) // len(unmatched)) > 0:
        drafts = draft_model.propose({sequence: min(most, each) for sequence, _, most in unmatched})
        for sequence, chunk, _ in unmatched:
            if draft := drafts.get(sequence, []):
                cache.add_draft(sequence.allocation, chunk, draft)
                rows += chunk.drafted
    return rows - scheduler.step_rows
