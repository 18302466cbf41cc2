"""Fair shares: among parties, and within a party among its requests.

A party is an API key or, with no keys, one HTTP request. A request may have many sequences, as with `n`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenloom.engine.sequence import Sequence


@dataclass(eq=False, slots=True)
class Share:
    """What a party or a request has of the engine."""

    keyless: bool = False  # a party that is one request
    running: int = 0  # sequences
    last_start: int = 0  # the scheduler's turn at which one of them last began to run
    debt: float = 0.0  # prefill tokens that it has had beyond its share, or if negative short of it


def fair_order(
    sequences: Iterable["Sequence"],
    cost: Callable[["Sequence"], float],
    used: Callable[[Share], float],
    tie: Callable[["Sequence", Share], object] = lambda sequence, share: 0,
) -> list["Sequence"]:
    """Weighted fair queueing: first comes the sequence after which its party will have used the least.

    Within a party, priority decides, and then the same rule among its requests. A request's sequences keep their order.
    """
    ordered = list(sequences)
    for by_party in (False, True):
        totals: dict[Share, float] = {}
        ranks = {}
        for sequence in ordered:
            share = sequence.party if by_party else sequence.request
            totals[share] = total = (totals[share] if share in totals else used(share)) + cost(sequence)
            ranks[sequence] = (0 if by_party else sequence.priority, total, tie(sequence, share))
        ordered.sort(key=ranks.__getitem__)
    return ordered


def charge(wanted: Mapping["Sequence", int], given: Mapping["Sequence", int], limit: int) -> None:
    """Note who got more or less than an equal part of a step's prefill tokens. No debt passes `limit` either way."""
    parties: dict[Share, list[Sequence]] = defaultdict(list)
    for sequence in wanted:
        parties[sequence.party].append(sequence)
    groups = [[(sequence.party, sequence) for sequence in wanted]]
    groups += [[(sequence.request, sequence) for sequence in own] for own in parties.values()]
    for rivals in groups:
        tokens: Counter[Share] = Counter()
        for share, sequence in rivals:
            tokens[share] += given.get(sequence, 0)
        unsatisfied = {share for share, sequence in rivals if given.get(sequence, 0) < wanted[sequence]}
        equal_part = tokens.total() / len(tokens)
        for share, count in tokens.items():
            share.debt = max(-limit, min(limit, share.debt + count - equal_part)) if share in unsatisfied else 0


class Holdings:
    """How much of one resource each party and request holds, when `size` is what a sequence takes of it."""

    def __init__(self, running: Iterable["Sequence"], size: Callable[["Sequence"], int]) -> None:
        self._size = size
        self._held: Counter[Share] = Counter()
        self._parties: dict[Share, list[Sequence]] = defaultdict(list)
        for sequence in running:
            self._held[sequence.party] += size(sequence)
            self._held[sequence.request] += size(sequence)
            self._parties[sequence.party].append(sequence)
        self._richest = max(self._parties, key=self._held.__getitem__, default=None)

    def victim_for(self, newcomer: "Sequence") -> "Sequence | None":
        """A running sequence that should make way: of a party or a request that would still hold no less than it."""
        held, needed = self._held, self._size(newcomer)
        if self._richest and held[self._richest] > held[newcomer.party] + needed:
            rivals = self._parties[self._richest]
        else:
            rank = newcomer.priority, held[newcomer.request] + needed
            own = self._parties.get(newcomer.party, ())
            rivals = [each for each in own if (each.priority, held[each.request]) > rank]
        return max(rivals, key=lambda each: (each.priority, held[each.request], each.id), default=None)
