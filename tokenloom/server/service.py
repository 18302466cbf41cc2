"""The bridge between the event loop and the worker. Every route that generates goes through `Service.start`."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypeVar

import fastapi

from tokenloom.config import ServerConfig
from tokenloom.engine.output import Output, join
from tokenloom.engine.request import Request
from tokenloom.engine.runtime import Runtime
from tokenloom.engine.sequence import Sequence
from tokenloom.engine.worker import Admission
from tokenloom.errors import UnavailableError
from tokenloom.server.metrics import Metrics

T = TypeVar("T")


class Job:
    """The answers of one HTTP request, on their way. Whoever starts one must close it."""

    def __init__(self, service: "Service", admission: Admission, sequences: list[Sequence]) -> None:
        self.prompts = [sequence.tokens[: sequence.prompt_length] for sequence in sequences]
        self._service = service
        self._admission = admission
        self._indices = {sequence.id: index for index, sequence in enumerate(sequences)}
        self._arrived = sequences[0].arrived
        self._latest: dict[int, float] = {}  # when each answer last grew
        self._open = len(sequences)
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

    def close(self) -> None:
        self._admission.close()
        for sequence in self._indices:
            self._service.jobs.pop(sequence, None)
        if self._open:
            self._service.metrics.failure.labels("aborted").inc(self._open)
            self._open = 0

    def receive(self, output: Output, now: float) -> None:
        metrics = self._service.metrics
        self._queue.put_nowait(output)
        self._open -= output.last
        if output.error:
            metrics.failure.labels(output.error.code).inc()
            return
        if output.id in self._latest:
            metrics.inter_token.observe(now - self._latest[output.id])
        else:
            metrics.first_token.observe(now - self._arrived)
            metrics.prompt_tokens.inc(len(self.prompts[self._indices[output.id]]))
        self._latest[output.id] = now
        metrics.generation_tokens.inc(len(output.token_ids))
        if output.finish:
            metrics.finished(output.finish)


class Service:
    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.metrics = Metrics()
        self.jobs: dict[int, Job] = {}  # by sequence
        self._runtime: Runtime | None = None
        self._pool = ThreadPoolExecutor(4, "tokenloom-intake")

    def attach(self, runtime: Runtime) -> None:
        """Begin to serve a model. Until then, the routes that need one answer 503."""
        runtime.worker.on_step = self.metrics.iteration_tokens.observe
        self.metrics.engine = runtime.worker.engine
        self._runtime = runtime

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            raise UnavailableError("The model is still loading.")
        return self._runtime

    @property
    def healthy(self) -> bool:
        return self._runtime is None or self._runtime.worker.alive

    @property
    def model_name(self) -> str:
        return self.config.served_model_name or self.runtime.config.model

    async def offload(self, work: Callable[[], T]) -> T:
        """Run tokenizing, templating or compiling off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._pool, work)

    async def start(self, count: int, build: Callable[[], list[Request]], timeout: float | None = None) -> Job:
        """Queue the `count` requests that `build` makes, off the event loop. Every refusal is raised from here."""
        arrived, runtime = time.monotonic(), self.runtime
        self._loop = asyncio.get_running_loop()
        admission = runtime.worker.admit(count)
        try:
            sequences = await self.offload(lambda: [runtime.intake.prepare(request, arrived) for request in build()])
            job = Job(self, admission, sequences)
            admission.submit(sequences, self._wake)
        except BaseException:
            admission.close()
            raise
        self.jobs |= {sequence.id: job for sequence in sequences}
        return job

    def _wake(self, outputs: list[Output]) -> None:
        self._loop.call_soon_threadsafe(self._dispatch, outputs, time.monotonic())

    def _dispatch(self, outputs: list[Output], now: float) -> None:
        for output in outputs:
            if job := self.jobs.get(output.id):
                job.receive(output, now)


async def _service(request: fastapi.Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, fastapi.Depends(_service)]
