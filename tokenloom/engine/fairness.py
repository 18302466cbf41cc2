"""Fair shares: among tenants, and within a tenant among its requests.

Each API key is a tenant. Without keys, each HTTP request is its own tenant.
A request may have many sequences, as with `n`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from tokenloom.engine.sequence import Sequence, Share


def fair_order(
    sequences: Iterable[Sequence],
    cost: Callable[[Sequence], float],
    used: Callable[[Share], float],
    tie: Callable[[Sequence, Share], object] = lambda sequence, share: 0,
) -> list[Sequence]:
    """Weighted fair queueing: first comes the sequence after which its tenant will have used the least.

    Within a tenant, priority decides, and then the same rule among its requests. A request's own keep their order.
    """
    ordered = list(sequences)
    for by_tenant in (False, True):
        totals: dict[Share, float] = {}
        ranks = {}
        for sequence in ordered:
            share = sequence.tenant_share if by_tenant else sequence.request_share
            totals[share] = total = (totals[share] if share in totals else used(share)) + cost(sequence)
            ranks[sequence] = (0 if by_tenant else sequence.priority, total, tie(sequence, share))
        ordered.sort(key=ranks.__getitem__)
    return ordered


def charge(wanted: Mapping[Sequence, int], given: Mapping[Sequence, int], limit: int) -> None:
    """Note who got more or less than an equal part of a step's prefill tokens. No debt passes `limit` either way."""
    tenants: dict[Share, list[Sequence]] = defaultdict(list)
    for sequence in wanted:
        tenants[sequence.tenant_share].append(sequence)
    groups = [[(sequence.tenant_share, sequence) for sequence in wanted]]
    groups += [[(sequence.request_share, sequence) for sequence in own] for own in tenants.values()]
    for rivals in groups:
        tokens: Counter[Share] = Counter()
        for share, sequence in rivals:
            tokens[share] += given.get(sequence, 0)
        unsatisfied = {share for share, sequence in rivals if given.get(sequence, 0) < wanted[sequence]}
        equal_part = tokens.total() / len(tokens)
        for share, count in tokens.items():
            share.debt = max(-limit, min(limit, share.debt + count - equal_part)) if share in unsatisfied else 0


class Holdings:
    """How much of one resource each tenant and request holds, when `size` is what a sequence takes of it."""

    def __init__(self, running: Iterable[Sequence], size: Callable[[Sequence], int]) -> None:
        self._size = size
        self._held: Counter[Share] = Counter()
        self._tenants: dict[Share, list[Sequence]] = defaultdict(list)
        for sequence in running:
            self._held[sequence.tenant_share] += size(sequence)
            self._held[sequence.request_share] += size(sequence)
            self._tenants[sequence.tenant_share].append(sequence)
        self._richest = max(self._tenants, key=self._held.__getitem__, default=None)

    def victim_for(self, newcomer: Sequence) -> Sequence | None:
        """A running sequence that should make way: of a tenant or a request that would still hold no less than it."""
        held, needed = self._held, self._size(newcomer)
        if self._richest and held[self._richest] > held[newcomer.tenant_share] + needed:
            rivals = self._tenants[self._richest]
        else:
            rank = newcomer.priority, held[newcomer.request_share] + needed
            own = self._tenants.get(newcomer.tenant_share, ())
            rivals = [each for each in own if (each.priority, held[each.request_share]) > rank]
        return max(rivals, key=lambda each: (each.priority, held[each.request_share], each.id), default=None)
