"""The thread that owns the device, and the bounded queue in front of it."""

import logging
import math
import queue
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

from tokenloom.engine.output import Output
from tokenloom.engine.sequence import Sequence, Share
from tokenloom.engine.turns import Turns
from tokenloom.errors import OverloadedError, RequestError, UnavailableError

if TYPE_CHECKING:
    from tokenloom.engine.engine import Engine

logger = logging.getLogger(__name__)

Sink = Callable[[list[Output]], None]  # called on the worker, once a step, with all outputs meant for it

_CLOSED = "The model has been closed."
_TURN_PATIENCE = 0.05  # seconds, after which a worker that waits for its turn looks for commands again


@dataclass(eq=False)
class _Tenant:
    key: object
    share: Share
    places: int = 0
    requests: int = 0


class Worker:
    def __init__(self, engine: "Engine", max_waiting: int) -> None:
        self._engine: Engine | None = engine
        self.capacity = engine.scheduler.policy.max_running + max_waiting
        self.admitted = 0
        self._tenants: dict[object, _Tenant] = {}  # those that hold places
        self.busy_since: float | None = None  # when the step or the command under way began
        self.on_step: Callable[[int], None] = lambda rows: None
        self.turns: Turns | None = None  # with the other models on its device; set before any work comes
        self.failure: str | None = None  # why it ended, if nobody asked it to
        self._ended: str | None = None  # why no more work is taken
        self._lock = threading.RLock()  # the garbage collector may close an admission on any thread, at any time
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._sinks: dict[int, Sink] = {}
        self._thread = threading.Thread(target=self._main, name="tokenloom-worker", daemon=True)
        self._thread.start()

    @property
    def engine(self) -> "Engine":
        if (engine := self._engine) is None:
            raise UnavailableError(_CLOSED)
        return engine

    @property
    def running_engine(self) -> "Engine | None":
        return self._engine if self.alive else None

    @property
    def alive(self) -> bool:
        return self._ended is None

    @property
    def waiting(self) -> int:
        """Sequences that are submitted and not in the batch, those that arrived during this step included."""
        return max(0, len(self._sinks) - len(engine.scheduler.running)) if (engine := self._engine) else 0

    def admit(self, count: int, tenant: str | None = None) -> "Admission":
        """Take places for one request's `count` sequences, before any work is spent on them.

        `tenant` stands for an API key. Without one, the request is a tenant of its own.
        """
        if count > self.capacity:
            raise RequestError("n", f"asks for {count:,} answers, and the server holds at most {self.capacity:,}.")
        with self._lock:
            if self._ended:
                raise UnavailableError(self._ended)
            holder = self._tenants.get(tenant) or _Tenant(tenant or object(), Share(keyless=tenant is None))
            # Requests without a key can be any number of tenants, so only those for one answer claim a share.
            claims_share = (tenant is not None or count == 1) and self._within_share(holder, count)
            if count and self.admitted + count > self.capacity and not claims_share:
                raise OverloadedError(f"The queue is full at {self.capacity:,} requests. Try again shortly.")
            self._count(holder, count)
        return Admission(self, holder, count)

    def _within_share(self, tenant: _Tenant, count: int) -> bool:
        """A queue that others have filled still takes what is within a fair share, and then runs over for a while.

        A tenant's own requests may not use up all of that margin, which is there for other tenants.
        """
        total, share = self.admitted + count, self.capacity // (len(self._tenants) + (not tenant.places))
        within_own = count <= share // (tenant.requests + 1) and 2 * total <= 3 * self.capacity
        return (tenant.places + count <= share and total <= 2 * self.capacity) or within_own

    def _count(self, tenant: _Tenant, places: int) -> None:
        """One request comes or, with a negative number, goes."""
        self.admitted += places
        tenant.places += places
        tenant.requests += (places > 0) - (places < 0)
        if tenant.places:
            self._tenants[tenant.key] = tenant
        elif places:
            del self._tenants[tenant.key]

    def overdue(self, seconds: float) -> float:
        """How long the step under way has run, if that is over `seconds`, and 0 otherwise."""
        busy = time.monotonic() - (self.busy_since or math.inf)
        return busy if busy > seconds * self._oversize() else 0.0

    def _oversize(self) -> float:
        """A step over the usual size, as an unsplit prompt is, gets more time in proportion."""
        return max(1, engine.step_rows / engine.scheduler.policy.step_tokens) if (engine := self._engine) else 1

    def end(self, reason: str) -> None:
        """Take no more work, and end every open request with an error. Safe even while a step hangs."""
        with self._lock:
            self._ended = self._ended or reason
            abandoned = [Output(sequence, error=UnavailableError(self._ended)) for sequence in list(self._sinks)]
            self._deliver(abandoned)
        self._inbox.put(lambda: None)

    def close(self) -> None:
        self.end(_CLOSED)
        self.join(0 if self.failure else None)

    def drop_engine(self) -> None:
        """After `close`. Commands that never ran refer to the engine too."""
        self._engine, self._inbox = None, queue.SimpleQueue()

    def join(self, timeout: float | None) -> bool:
        """Wait for the thread to stop, and say whether it has."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def watch(self, seconds: float) -> None:
        """End the worker if a step hangs."""

        def patrol() -> None:
            # Ticks are counted in place of reading the clock, so that a paused process is not taken for a hung one.
            tick, ticks, step = min(1.0, seconds / 10), 0, None
            while not self.join(tick):
                ticks, step = ticks + 1 if step and step == self.busy_since else 0, self.busy_since
                allowed = seconds * self._oversize()
                if ticks * tick >= allowed:
                    stack = traceback.format_stack(sys._current_frames().get(self._thread.ident or 0))
                    logger.error("A step has taken over %g s (see --step-timeout), at:\n%s", allowed, "".join(stack))
                    self._fail("The worker hung.")
                    return

        threading.Thread(target=patrol, name="tokenloom-watchdog", daemon=True).start()

    def _fail(self, reason: str) -> None:
        self.failure = reason
        self.end(reason)

    def _submit(self, sequences: list[Sequence], sink: Sink) -> None:
        with self._lock:
            if self._ended:
                raise UnavailableError(self._ended)
            self._sinks |= {sequence.id: sink for sequence in sequences}
        self._inbox.put(partial(self._add, sequences))

    def _add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.engine.add(sequence)

    def _leave(self, tenant: _Tenant, count: int, sequences: Iterable[int]) -> None:
        with self._lock:
            self._count(tenant, -count)
            for sequence in sequences:
                if self._sinks.pop(sequence, None):
                    self._inbox.put(partial(self.engine.abort, sequence))

    def _main(self) -> None:
        try:
            while not self._ended:
                if self.turns and self.engine.idle:
                    self.turns.leave(self)
                if self.engine.idle or not self._inbox.empty():
                    self._obey(self._inbox.get())
                    continue
                if self.turns and not self.turns.held_by(self):
                    self.turns.wait(self, _TURN_PATIENCE)
                    continue
                self.busy_since = time.monotonic()
                outputs = self.engine.step()
                self.busy_since = None
                if self.turns:
                    self.turns.pass_on()
                if self.engine.step_rows:
                    self.on_step(self.engine.step_rows)
                with self._lock:
                    self._deliver(outputs)
        except BaseException:
            logger.exception("The worker died")
            self._fail("The worker died.")
        finally:
            if self.turns:
                self.turns.leave(self)
            if engine := self._engine:
                engine.close()

    def _obey(self, command: Callable[[], None]) -> None:
        self.busy_since = time.monotonic()
        command()
        self.busy_since = None

    def _deliver(self, outputs: list[Output]) -> None:
        parcels: dict[Sink, list[Output]] = defaultdict(list)
        sinks = self._sinks
        for output in outputs:
            if sink := sinks.pop(output.id, None) if output.finish or output.error else sinks.get(output.id):
                parcels[sink].append(output)
        for sink, parcel in parcels.items():
            sink(parcel)


class Admission:
    """Places in the queue. Closing it gives them back and aborts whatever is unfinished."""

    def __init__(self, worker: Worker, tenant: _Tenant, count: int) -> None:
        self._worker = worker
        self._tenant = tenant
        self._share = Share()
        self._count = count
        self._sequences: list[int] = []

    def submit(self, sequences: list[Sequence], sink: Sink) -> None:
        for sequence in sequences:
            sequence.tenant_share, sequence.request_share = self._tenant.share, self._share
            self._sequences.append(sequence.id)
        self._worker._submit(sequences, sink)

    def abort(self) -> None:
        """Stop the work, and keep the places."""
        self._worker._leave(self._tenant, 0, self._sequences)

    def close(self) -> None:
        count, self._count = self._count, 0
        self._worker._leave(self._tenant, count, self._sequences)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
