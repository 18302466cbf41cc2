"""The answers of one HTTP request, on their way."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field

from tokenloom.engine.output import Finish, Output, join
from tokenloom.engine.sequence import Sequence
from tokenloom.engine.worker import Admission
from tokenloom.errors import TokenloomError
from tokenloom.server.metrics import Metrics


class Job:
    def __init__(self, sequences: list[Sequence], metrics: Metrics) -> None:
        self.prompts = [sequence.tokens[: sequence.prompt_length] for sequence in sequences]
        self.generated = 0
        self.finishes: list[Finish] = []
        self._metrics = metrics
        self._indices = {sequence.id: index for index, sequence in enumerate(sequences)}
        self._arrived = sequences[0].arrived
        self._latest: dict[int, float] = {}  # when each answer last grew
        self._queue: asyncio.Queue[Output] = asyncio.Queue()

    async def outputs(self) -> AsyncIterator[tuple[int, Output]]:
        """Each output with its request's index, as they come. A failed answer raises."""
        for _ in self._indices:
            while True:
                output = await self._queue.get()
                if output.error:
                    raise output.error
                yield self._indices[output.id], output
                if output.finish:
                    break

    async def answers(self) -> list[Output]:
        parts: list[list[Output]] = [[] for _ in self._indices]
        async for index, output in self.outputs():
            parts[index].append(output)
        return [join(outputs) for outputs in parts]

    def receive(self, output: Output, now: float) -> None:
        self._queue.put_nowait(output)
        if output.error:
            return
        if output.id in self._latest:
            self._metrics.inter_token.observe(now - self._latest[output.id])
        else:
            self._metrics.first_token.observe(now - self._arrived)
            self._metrics.prompt_tokens.inc(len(self.prompts[self._indices[output.id]]))
        self._latest[output.id] = now
        self.generated += len(output.token_ids)
        self._metrics.generation_tokens.inc(len(output.token_ids))
        if output.finish:
            self.finishes.append(output.finish)

    def fail(self, error: TokenloomError) -> None:
        """Whatever has not finished by now ends with this error."""
        self._queue.put_nowait(Output(-1, error=error))


@dataclass
class Ticket:
    """What an HTTP request holds. The gate closes it, so no route can leak a place in the queue."""

    arrived: float = field(default_factory=time.monotonic)
    job: Job | None = None
    admission: Admission | None = None
    held: ExitStack = field(default_factory=ExitStack)

    def abort(self) -> None:
        """Stop the work at once. The places stay taken for as long as the answers take up memory."""
        if self.admission:
            self.admission.abort()

    def close(self) -> None:
        self.held.close()


current_ticket: ContextVar[Ticket] = ContextVar("ticket")
