"""The thread that owns the device, and the bounded queue in front of it."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Self

from tokenloom.engine.engine import Engine
from tokenloom.engine.output import Output
from tokenloom.engine.sequence import Sequence
from tokenloom.errors import OverloadedError, RequestError, UnavailableError

logger = logging.getLogger(__name__)

Sink = Callable[[list[Output]], None]  # called on the worker, once a step, with all outputs meant for it


class Worker:
    def __init__(self, engine: Engine, max_waiting: int) -> None:
        self.engine = engine
        self.capacity = engine.scheduler.policy.max_running + max_waiting
        self.admitted = 0
        self.busy_since: float | None = None  # when the step under way began
        self.on_step: Callable[[int], None] = lambda rows: None
        self._ended: str | None = None  # why no more work is taken
        self._lock = threading.Lock()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._sinks: dict[int, Sink] = {}
        self._thread = threading.Thread(target=self._main, name="tokenloom-worker", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._ended is None

    def admit(self, count: int) -> "Admission":
        """Take places for `count` sequences, before any work is spent on them."""
        if count > self.capacity:
            raise RequestError("n", f"asks for {count:,} answers, and the server holds at most {self.capacity:,}.")
        with self._lock:
            if self._ended:
                raise UnavailableError(self._ended)
            if self.admitted + count > self.capacity:
                raise OverloadedError(f"The queue is full at {self.capacity:,} requests. Try again shortly.")
            self.admitted += count
        return Admission(self, count)

    def end(self, reason: str) -> None:
        """Take no more work, and end every open request with an error. Safe even while a step hangs."""
        with self._lock:
            self._ended = self._ended or reason
            abandoned = [Output(sequence, error=UnavailableError(self._ended)) for sequence in self._sinks]
            self._deliver(abandoned)
        self._inbox.put(lambda: None)

    def close(self) -> None:
        self.end("The model has been closed.")
        self._thread.join()

    def _submit(self, sequences: list[Sequence], sink: Sink) -> None:
        with self._lock:
            if self._ended:
                raise UnavailableError(self._ended)
            self._sinks |= {sequence.id: sink for sequence in sequences}
        for sequence in sequences:
            self._inbox.put(partial(self.engine.add, sequence))

    def _leave(self, count: int, sequences: Iterable[int]) -> None:
        with self._lock:
            self.admitted -= count
            for sequence in sequences:
                if self._sinks.pop(sequence, None):
                    self._inbox.put(partial(self.engine.abort, sequence))

    def _main(self) -> None:
        try:
            while not self._ended:
                if self.engine.idle or not self._inbox.empty():
                    self._inbox.get()()
                    continue
                self.busy_since = time.monotonic()
                outputs = self.engine.step()
                self.busy_since = None
                self.on_step(self.engine.step_rows)
                with self._lock:
                    self._deliver(outputs)
        except BaseException:
            logger.exception("The worker died")
            self.end("The worker died.")

    def _deliver(self, outputs: list[Output]) -> None:
        parcels: dict[Sink, list[Output]] = {}
        for output in outputs:
            if sink := self._sinks.pop(output.id, None) if output.last else self._sinks.get(output.id):
                parcels.setdefault(sink, []).append(output)
        for sink, parcel in parcels.items():
            sink(parcel)


class Admission:
    """Places in the queue. Closing it gives them back and aborts whatever is unfinished."""

    def __init__(self, worker: Worker, count: int) -> None:
        self._worker = worker
        self._count = count
        self._sequences: list[int] = []

    def submit(self, sequences: list[Sequence], sink: Sink) -> None:
        self._sequences += [sequence.id for sequence in sequences]
        self._worker._submit(sequences, sink)

    def close(self) -> None:
        count, self._count = self._count, 0
        self._worker._leave(count, self._sequences)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
