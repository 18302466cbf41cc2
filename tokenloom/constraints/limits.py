"""The bounds on what a constraint may cost."""

import gc
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from tokenloom.errors import RequestError
from tokenloom.host import Activity

MAX_REGEX_LENGTH = 20_000
MAX_GRAMMAR_LENGTH = 50_000
MAX_DOCUMENT_LENGTH = 500_000  # a schema or a list of choices, as JSON
MAX_NESTING = 64
MAX_COUNT = 100_000  # of a repeat, multiplied by the counts of the repeats around it
MAX_COUNT_DIGITS = 1_000
MAX_NODES = 60_000
MAX_UNORDERED = 500  # members of one object, all of which the automaton follows at the start of each key
MAX_DEPTH = 1_000  # of a grammar: llguidance recurses, and from about 3,000 overflows the stack and kills the process
MAX_OPTIONALS = 300  # side by side in a terminal, where llguidance's time is cubic and no fuel bounds it
MAX_TERMINAL = 5_000  # pieces of a Lark terminal, with its repeats and the terminals that it names written out
MAX_LARK_LENGTH = 2_000_000  # of the grammar that we write
MAX_SHORTEST_MATCH = 10_000  # bytes, of the whole or of any part
COMPILE_SECONDS = 0.4  # for each stage of compiling
COMPILE_SECONDS_PER_CHARACTER = 4e-5  # more for a long schema
MAX_COMPILE_SECONDS = 3.0
JOINED_SCALE = 8  # schemas that are joined, as tools are, may together be this many times as large as one
JOINED_SECONDS = 10.0
STEP_SECONDS = 0.01  # a step's share of the worker, on average
BURST_SECONDS = 0.25  # what an answer may take beyond its steps' shares


class ConstraintError(Exception):
    """Why a constraint cannot be served. It reaches callers as a RequestError."""


class OutOfTimeError(ConstraintError):
    """A clock ran out, which is the fault of no one part of a constraint."""


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Turn a constraint's faults into errors that name the request's field."""
    try:
        yield
    except ConstraintError as error:
        raise RequestError(field, str(error)) from None
    except RecursionError:
        raise RequestError(field, f"is nested more than {MAX_NESTING} levels deep.") from None


class _ThreadTime(threading.local):
    """A thread's processor time less full garbage collections, which with torch loaded can outlast an allowance.

    Python counts those and does not time them, so a long stretch between two readings is left out if it had one.
    """

    _LONG = 0.01
    excluded = _read_at = _counted_at = 0.0
    _collections = 0

    def now(self) -> float:
        now = time.thread_time()
        if now - self._counted_at > self._LONG:
            collections = gc.get_stats()[-1]["collections"]
            if collections != self._collections and now - self._read_at > self._LONG:
                self.excluded += now - self._read_at
            self._collections, self._counted_at = collections, now
        self._read_at = now
        return now - self.excluded


_TIME = _ThreadTime()


@contextmanager
def off_the_clock() -> Iterator[None]:
    """For a table that the process builds once, so that the first request to need it is not refused for that."""
    start = _TIME.now()
    yield
    spent = _TIME.now() - start
    _TIME.excluded += spent


class Clock:
    """An allowance of this thread's processor time, so that a busy machine refuses no more than an idle one."""

    def __init__(self, seconds: float) -> None:
        self._deadline = _TIME.now() + seconds

    @property
    def left(self) -> float:
        return self._deadline - _TIME.now()

    def check(self) -> None:
        if self.left < 0:
            raise OutOfTimeError("is too complex: it takes longer than a constraint may. Simplify it.")


class CompileClock(Clock):
    """The clock of work off the worker. Long work goes on in short turns, one thread at a time.

    The worker needs the GIL several times a step, and its kernels need every core. So all long compiles sleep between
    two turns: for a moment, or for several times the turn's length while a model is generating.
    """

    _GRACE = 0.05  # in which most schemas are done
    _TURN, _LONGEST_TURN, _PAUSE, _REST = 0.0005, 0.01, 0.00005, 4
    _next_turn = 0.0  # shared by all threads; a lost update only lets two turns overlap

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self._pause_at = seconds - self._GRACE

    @classmethod
    def for_text(cls, text: str) -> Self:
        return cls(min(COMPILE_SECONDS + COMPILE_SECONDS_PER_CHARACTER * len(text), MAX_COMPILE_SECONDS))

    def check(self) -> None:
        if (overrun := self._pause_at - self.left) > 0:
            super().check()
            length, now = min(self._TURN + overrun, self._LONGEST_TURN), time.monotonic()
            pause = self._REST * length if Activity.is_generating() else self._PAUSE
            turn = max(now, CompileClock._next_turn) + pause
            CompileClock._next_turn = turn + length
            time.sleep(turn - now)
            self._pause_at = self.left - self._TURN


def check_counts(counts: Iterable[int], scale: int = 1) -> None:
    """llguidance writes a counted repeat outside a terminal as a few dozen rules for each digit of its count."""
    digits = sum(len(str(count)) for count in counts if count > 1)
    at_most(digits, MAX_COUNT_DIGITS * scale, "digits in all the counts of its repetitions")


def at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ConstraintError(f"has {count:,} {what}, and at most {limit:,} are allowed.")
