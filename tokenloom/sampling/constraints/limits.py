"""The bounds on what a constraint may cost."""

import gc
import threading
import time

MAX_REGEX_LENGTH = 20_000
MAX_GRAMMAR_LENGTH = 50_000
MAX_DOCUMENT_LENGTH = 200_000  # a schema or a list of choices, as JSON
MAX_NESTING = 64
MAX_COUNT = 100_000  # of a repeat, multiplied by the counts of the repeats around it
MAX_NODES = 30_000
MAX_DEPTH = 1_000  # of a grammar: llguidance recurses, and from about 3,000 overflows the stack and kills the process
MAX_OPTIONALS = 300  # side by side in a terminal, where llguidance's time is cubic and no fuel bounds it
MAX_TERMINAL = 5_000  # pieces of a Lark terminal, with its repeats and the terminals that it names written out
MAX_LARK_LENGTH = 1_000_000  # of the grammar that we write
MAX_SHORTEST_MATCH = 10_000  # bytes, of the whole or of any part: llguidance holds the GIL while it forces them
COMPILE_SECONDS = 0.4
STEP_SECONDS = 0.01  # a step's share of the worker, on average
BURST_SECONDS = 0.25  # what an answer may take beyond its steps' shares


class ConstraintError(Exception):
    """Why a constraint cannot be served. It reaches callers as a RequestError or a GenerationError."""


class _ThreadTime(threading.local):
    """A thread's processor time less garbage collection, which with torch loaded can outlast a whole allowance."""

    collecting = 0.0

    def now(self) -> float:
        return time.thread_time() - self.collecting

    def on_collection(self, phase: str, _: object) -> None:
        self.collecting += time.thread_time() if phase == "stop" else -time.thread_time()


_TIME = _ThreadTime()
gc.callbacks.append(_TIME.on_collection)


class Clock:
    """An allowance of this thread's processor time, so that a busy machine refuses no more than an idle one."""

    def __init__(self, seconds: float) -> None:
        self._deadline = _TIME.now() + seconds

    @property
    def left(self) -> float:
        return self._deadline - _TIME.now()

    def check(self) -> None:
        if self.left < 0:
            raise ConstraintError("is too complex: it takes longer than a constraint may. Simplify it.")


def at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ConstraintError(f"has {count:,} {what}, and at most {limit:,} are allowed.")
