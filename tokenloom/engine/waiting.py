"""The sequences that wait for a running place, and the order in which they get one."""

from collections import deque
from itertools import chain, count, islice

from tokenloom.engine.fairness import fair_order
from tokenloom.engine.sequence import Sequence, Share

_Line = tuple[Share, int] | None  # a key and a priority, or None for all requests without a key


class WaitingQueue:
    """Requests that have yet to start stand in lines, first come first served.

    Only the front of a line can be next, so choosing takes no longer when the queue is long.
    """

    def __init__(self) -> None:
        self._lines: dict[_Line, dict[Share, deque[Sequence]]] = {}  # each request's sequences
        self._begun: dict[Share, deque[Sequence]] = {}  # those of requests that have had a place
        self._arrivals: dict[Sequence, int] = {}  # the turn at which each came; 0 if it was preempted
        self._turns = count(1)

    def __len__(self) -> int:
        return len(self._arrivals)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._arrivals

    def add(self, sequence: Sequence) -> None:
        self._group(sequence).setdefault(sequence.request_share, deque()).append(sequence)
        self._arrivals[sequence] = next(self._turns)

    def put_back(self, sequence: Sequence) -> None:
        self._begun.setdefault(sequence.request_share, deque()).appendleft(sequence)
        self._arrivals[sequence] = 0

    def remove(self, sequence: Sequence) -> None:
        del self._arrivals[sequence]
        siblings = self._group(sequence)[sequence.request_share]
        siblings.remove(sequence)
        if not siblings:
            self._take_request(sequence)

    def start(self, sequence: Sequence) -> None:
        self._begun[sequence.request_share] = self._take_request(sequence)
        sequence.tenant_share.last_start = sequence.request_share.last_start = next(self._turns)
        self.remove(sequence)

    def in_order(self, places: int) -> list[Sequence]:
        """Enough to fill this many places. Those whose tenant runs the fewest come first, and equals take turns."""

        def waiting_since(sequence: Sequence, share: Share) -> int:
            arrival = self._arrivals[sequence]
            return arrival and max(arrival, share.last_start)

        requests = chain(self._begun.values(), *(islice(line.values(), places) for line in self._lines.values()))
        heads = (sequence for request in requests for sequence in islice(request, places))
        return fair_order(heads, lambda sequence: 1, lambda share: share.running, waiting_since)

    def _group(self, sequence: Sequence) -> dict[Share, deque[Sequence]]:
        return self._begun if sequence.request_share.last_start else self._lines.setdefault(_line(sequence), {})

    def _take_request(self, sequence: Sequence) -> deque[Sequence]:
        group = self._group(sequence)
        siblings = group.pop(sequence.request_share)
        if not group and group is not self._begun:
            del self._lines[_line(sequence)]
        return siblings


def _line(sequence: Sequence) -> _Line:
    return None if sequence.tenant_share.keyless else (sequence.tenant_share, sequence.priority)
