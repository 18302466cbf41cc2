"""Threads for the disk, so that a slow or hung one never holds up a step, and the pace of the one that writes."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

logger = logging.getLogger(__name__)

PATIENCE = 10.0  # seconds without progress, after which a prompt no longer waits for the disk
CLOSING_SECONDS = 20.0  # for what is not yet written when a model is closed
_SHARE = 0.015  # of one core. The system's own writing adds to it, and a step may be 3% slower.
_SLICE = 0.00015  # seconds of work between rests
_LONGEST_NAP = 0.02


class AbandonedError(Exception):
    """Ends a job whose result nobody wants any more."""


class Background:
    """Runs jobs in order. An executor would not do, since Python waits for its threads when it exits."""

    def __init__(self, name: str, most_jobs: int | None = None) -> None:
        """With more than `most_jobs` waiting, the oldest is dropped."""
        self._jobs: deque[Callable[[], None]] = deque(maxlen=most_jobs)
        self._changed = threading.Condition()
        self._closed = False
        self._progressed: float | None = None  # when the job under way last did
        self._thread = threading.Thread(target=self._main, name=f"tokenloom-{name}", daemon=True)
        self._thread.start()

    @property
    def stuck(self) -> bool:
        return (then := self._progressed) is not None and time.monotonic() - then > PATIENCE

    def progress(self) -> None:
        self._progressed = time.monotonic()

    def submit(self, job: Callable[[], None]) -> None:
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()

    def close(self, deadline: float) -> bool:
        """Wait for the jobs that are left, until this time.monotonic(). Says whether they are done."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(max(0.0, deadline - time.monotonic()))
        return not self._thread.is_alive()

    def _main(self) -> None:
        while self._run_next():
            self._progressed = None

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            if not self._jobs:
                return False
            job = self._jobs.popleft()
        self.progress()
        try:
            job()
        except AbandonedError:
            pass
        except Exception:
            logger.exception("The prefix cache on disk failed, which costs only time")
        return True


class Pace:
    """While steps run, holds a thread to a small share of a core, since the kernels' threads need all of theirs.

    A low priority would not do: the thread could then be set aside while it holds the interpreter's lock.
    """

    _resting = threading.Lock()  # the writers of all models rest one after another, and so have one share among them

    def __init__(self, busy: Callable[[], bool]) -> None:
        self._busy = busy
        self._rested_at = 0.0  # in the thread's own time
        self.hurried = self.abandoned = False

    def rest(self) -> None:
        if self.abandoned:
            raise AbandonedError
        if (worked := time.thread_time() - self._rested_at) < _SLICE:
            return
        self._rested_at += worked
        if self._should_rest():
            with self._resting:
                until = time.monotonic() + worked / _SHARE
                while self._should_rest() and (left := until - time.monotonic()) > 0:
                    time.sleep(min(left, _LONGEST_NAP))

    def _should_rest(self) -> bool:
        return not self.hurried and self._busy()
