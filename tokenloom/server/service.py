"""The bridge between the event loop and the worker. Every route that generates goes through `Service.start`."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, TypeVar

import fastapi

from tokenloom.config import ServerConfig
from tokenloom.engine.intake import Intake
from tokenloom.engine.output import Output
from tokenloom.engine.request import Request
from tokenloom.engine.sequence import Sequence
from tokenloom.errors import DeadlineError, UnavailableError
from tokenloom.server.access import Keys
from tokenloom.server.job import Job, current_ticket
from tokenloom.server.metrics import Metrics

if TYPE_CHECKING:
    from tokenloom.runtime import Runtime

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Service:
    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.keys = Keys(config)
        self.metrics = Metrics()
        self.draining = False
        self.jobs: dict[int, Job] = {}  # by sequence
        self._runtime: Runtime | None = None
        self._pool = ThreadPoolExecutor(4, "tokenloom-intake")
        self._compilers = ThreadPoolExecutor(2, "tokenloom-compile")

    def attach(self, runtime: "Runtime") -> None:
        """Begin to serve a model. Until then, the routes that need one answer 503."""
        runtime.worker.on_step = self.metrics.iteration_tokens.observe
        runtime.worker.watch(self.config.step_timeout)
        self.metrics.worker = runtime.worker
        self._runtime = runtime

    @property
    def runtime(self) -> "Runtime":
        if self._runtime is None:
            raise UnavailableError("The model is still loading.")
        return self._runtime

    @property
    def healthy(self) -> bool:
        return self._runtime is None or self._runtime.worker.alive

    @property
    def model_name(self) -> str:
        return self.config.served_model_name or self.runtime.config.model

    def check_ready(self) -> None:
        self.runtime.worker.admit(0)
        if self.draining:
            raise UnavailableError("The server is shutting down.")

    async def offload(self, work: Callable[[], T]) -> T:
        """Run tokenizing or templating off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._pool, work)

    async def start(self, count: int, build: Callable[[], list[Request]], timeout: float | None = None) -> Job:
        """Queue the `count` requests that `build` makes, off the event loop. Every refusal is raised from here."""
        self.check_ready()
        self._loop = asyncio.get_running_loop()
        ticket, runtime = current_ticket.get(), self.runtime
        ticket.admission = ticket.held.enter_context(runtime.worker.admit(count))
        limit = min(timeout or self.config.request_timeout, self.config.request_timeout)
        late = f"The request passed its deadline of {limit:g} s."
        try:
            async with asyncio.timeout(ticket.arrived + limit - time.monotonic()):
                sequences = await self._prepare(runtime.intake, build, ticket.arrived)
        except TimeoutError:
            raise DeadlineError(late) from None
        ticket.job = job = Job(sequences, self.metrics)
        ids = [sequence.id for sequence in sequences]

        def expire() -> None:
            ticket.abort()
            job.fail(DeadlineError(late))

        def forget() -> None:
            timer.cancel()
            for each in ids:
                del self.jobs[each]

        timer = self._loop.call_later(ticket.arrived + limit - time.monotonic(), expire)
        self.jobs |= dict.fromkeys(ids, job)
        ticket.held.callback(forget)
        ticket.admission.submit(sequences, self._wake)
        return job

    async def drain(self) -> None:
        """Refuse new work, and give admitted requests the grace period. Those still open then end with an error."""
        self.draining = True
        if self._runtime is None:
            return
        worker, limit = self._runtime.worker, time.monotonic() + self.config.shutdown_grace
        while worker.admitted and worker.alive and time.monotonic() < limit:
            await asyncio.sleep(0.02)
        if worker.admitted and worker.alive:
            logger.warning("The grace period is over, with %d answers unfinished.", worker.admitted)
        worker.end("The server is shutting down.")

    async def _prepare(self, intake: Intake, build: Callable[[], list[Request]], arrived: float) -> list[Sequence]:
        """Constraints compile on threads of their own, so that plain requests never wait behind them."""

        def prepare_plain() -> list[Request | Sequence]:
            return [each if each.constraint else intake.prepare(each, arrived) for each in build()]

        # One at a time, so that a request for many answers takes turns with others, and stops if its client leaves.
        return [
            await self._loop.run_in_executor(self._compilers, intake.prepare, each, arrived)
            if isinstance(each, Request)
            else each
            for each in await self.offload(prepare_plain)
        ]

    def _wake(self, outputs: list[Output]) -> None:
        with suppress(RuntimeError):  # the loop has closed, and its clients are gone with it
            self._loop.call_soon_threadsafe(self._dispatch, outputs, time.monotonic())

    def _dispatch(self, outputs: list[Output], now: float) -> None:
        for output in outputs:
            if job := self.jobs.get(output.id):
                job.receive(output, now)


async def _service(request: fastapi.Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, fastapi.Depends(_service)]
