"""Drafts from a constraint: its fixed text, and the layout that the model has been choosing."""

from tokenloom.engine.proposers.proposer import Drafts, Openings
from tokenloom.engine.sequence import Sequence
from tokenloom.errors import TokenloomError

_LONGEST = 16


class ConstraintProposer:
    fills_step = True

    def propose(self, openings: Openings, rows: int) -> Drafts:
        drafts = {}
        for sequence, (chunk, most) in openings.items():
            if sequence.guide and rows > 0:
                in_flight = len(chunk.speculative_tokens)
                try:
                    draft = sequence.guide.draft(min(most, rows, _LONGEST) + in_flight)
                except TokenloomError:
                    continue  # it raises again for its mask, where the sequence is ended
                if len(draft) > in_flight:
                    drafts[sequence] = draft[in_flight:]
                    rows -= len(draft) - in_flight
        return drafts

    def release(self, sequence: Sequence) -> None:
        """The guide keeps all that there is."""
