"""The answers of one HTTP request, on their way."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from tokenloom.engine.output import Finish, Output, join
from tokenloom.engine.sequence import Sequence
from tokenloom.engine.worker import Admission
from tokenloom.errors import DeadlineError, RequestError, TokenloomError
from tokenloom.runtime.offer import Offer
from tokenloom.server.access import Key
from tokenloom.server.lanes import Lane
from tokenloom.server.metrics import ModelMetrics

T = TypeVar("T")

# Writing out more than this on the event loop would hold up other streams.
_FEW_TOKENS, _FEW_SCORES, _FEW_VECTOR_VALUES = 2048, 256, 16_384


class Job:
    """Collects outputs as the worker makes them. Its task sleeps until the last, so a token costs no task switch.

    Each prompt has `n` answers in a row. `on_output`, if set, is called when there are new outputs to `take`.
    """

    def __init__(self, sequences: list[Sequence], n: int, metrics: ModelMetrics, key: Key | None, lane: Lane) -> None:
        self.prompts = [sequence.tokens[: sequence.prompt_length] for sequence in sequences]
        self.prompt_tokens = sum(map(len, self.prompts[::n]))
        self.generated = 0
        self.finishes: list[Finish] = []
        self.names: Mapping[str, str] = {}  # the caller's names for the engine's fields
        self.error: BaseException | None = None
        self.over = False
        self.on_output: Callable[[], None] | None = None
        self.metrics, self._key, self._lane = metrics, key, lane
        self._indices = {sequence.id: index for index, sequence in enumerate(sequences)}
        self._arrived = sequences[0].stats.arrived
        self._latest = [0.0] * len(sequences)  # when each answer last grew
        self._stats = [sequence.stats for sequence in sequences]
        self._outputs: list[tuple[int, Output]] = []
        self._awake = asyncio.Event()

    def receive(self, output: Output, now: float) -> float:
        """Returns when this answer last grew, or 0 if this is its first output."""
        if output.error:
            self.fail(output.error)
        if self.over:
            return 0
        index, count = self._indices[output.id], len(output.token_ids)
        self._outputs.append((index, output))
        before, self._latest[index] = self._latest[index], now
        if not before:
            self.metrics.first_token.observe(now - self._arrived)
            self.metrics.prompt_tokens.inc(len(self.prompts[index]))
        self.generated += count
        if self._key:
            self._key.charge(now, 0, count)
        if output.finish:
            self.finishes.append(output.finish)
            if len(self.finishes) == len(self.prompts):
                self.over = True
                self.wake()
        return before

    def fail(self, error: BaseException) -> None:
        """Whatever has not finished by now ends with this error."""
        if not self.over:
            self.over, self.error = True, error.renamed(self.names) if isinstance(error, RequestError) else error
            self.wake()

    def take(self) -> list[tuple[int, Output]]:
        """The outputs since the last call, each with its answer's index."""
        outputs, self._outputs = self._outputs, []
        return outputs

    def summary(self) -> dict[str, int | str]:
        """For the log, summed over the answers. A job that was cut short has no finish reason."""
        fields: dict[str, int | str] = {
            "prompt_tokens": sum(map(len, self.prompts)),
            "cached_tokens": sum(each.cached_tokens for each in self._stats),
            "completion_tokens": self.generated,
        }
        if parted := [each.parted_at for each in self._stats if each.parted_at is not None]:
            fields["parted_at"] = min(parted)
        if self.finishes:
            fields["finish_reason"] = ",".join(sorted({finish.finish_reason for finish in self.finishes}))
        return fields

    def wake(self) -> None:
        self._awake.set()

    async def wait(self) -> None:
        """Until the job is over, or is woken."""
        await self._awake.wait()
        self._awake.clear()

    async def render(self, write: Callable[[list[Output]], T]) -> T:
        """What `write` makes of the finished answers, off the event loop if they are large."""
        while not self.over:
            await self.wait()
        if self.error:
            raise self.error
        outputs = self.take()

        def work() -> T:
            parts: list[list[Output]] = [[] for _ in self.prompts]
            for index, output in outputs:
                parts[index].append(output)
            return write([join(each) for each in parts])

        large = (
            self.generated > _FEW_TOKENS
            or sum(len(each.scores or ()) + len(each.prompt_scores or ()) for _, each in outputs) > _FEW_SCORES
            or sum(each.vector.size for _, each in outputs if each.vector is not None) > _FEW_VECTOR_VALUES
        )
        return await self._lane.run(self._key, work) if large else work()


@dataclass
class Ticket:
    """What an HTTP request holds. The gate closes it, so no route can leak a place in the queue."""

    last_events: Callable[[TokenloomError], bytes]  # how a stream that has begun ends with an error
    arrived: float = field(default_factory=time.monotonic)
    key: Key | None = None
    body_bytes: int = 0
    picture_bytes: int = 0  # that it holds of the server's memory for pictures
    offer: Offer | None = None  # the model that it is for
    adapter: str | None = None  # of that model
    waited: bool = False  # for the model to load
    time_limit: float = math.inf  # seconds from arrival
    job: Job | None = None
    admission: Admission | None = None
    held: AsyncExitStack = field(default_factory=AsyncExitStack)

    @property
    def time_left(self) -> float:
        return self.arrived + self.time_limit - time.monotonic()

    def late(self) -> DeadlineError:
        return DeadlineError(f"The request passed its deadline of {self.time_limit:g} s.")

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.time_left):
                yield
        except TimeoutError:
            raise self.late() from None

    def abort(self) -> None:
        """Stop the work at once. The places stay taken for as long as the answers take up memory."""
        if self.admission:
            self.admission.abort()

    async def close(self) -> None:
        await self.held.aclose()


current_ticket: ContextVar[Ticket] = ContextVar("ticket")
