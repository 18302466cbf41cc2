"""The sequences that wait for a running place, and the order in which they get one."""

import itertools
from collections import deque

from tokenloom.engine.fairness import Share, fair_order
from tokenloom.engine.sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self._requests: dict[Share, deque[Sequence]] = {}
        self._arrivals: dict[Sequence, int] = {}  # the turn at which each came; 0 if it was preempted
        self._turns = itertools.count(1)

    def __len__(self) -> int:
        return len(self._arrivals)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._arrivals

    def add(self, sequence: Sequence) -> None:
        self._requests.setdefault(sequence.request, deque()).append(sequence)
        self._arrivals[sequence] = next(self._turns)

    def put_back(self, sequence: Sequence) -> None:
        self._requests.setdefault(sequence.request, deque()).appendleft(sequence)
        self._arrivals[sequence] = 0

    def remove(self, sequence: Sequence) -> None:
        del self._arrivals[sequence]
        self._requests[sequence.request].remove(sequence)
        if not self._requests[sequence.request]:
            del self._requests[sequence.request]

    def start(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.party.last_start = sequence.request.last_start = next(self._turns)

    def in_order(self, places: int) -> list[Sequence]:
        """Enough to fill this many places. Those whose party runs the fewest come first, and equals take turns."""

        def waiting_since(sequence: Sequence, share: Share) -> int:
            arrival = self._arrivals[sequence]
            return arrival and max(arrival, share.last_start)

        heads = (sequence for queue in self._requests.values() for sequence in itertools.islice(queue, places))
        return fair_order(heads, lambda sequence: 1, lambda share: share.running, waiting_since)
