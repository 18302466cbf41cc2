"""The bridge between the event loop and the worker. Every route that generates goes through `Service.submit`."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, TypeVar

import fastapi

from tokenloom.config import ServerConfig
from tokenloom.engine.intake import Intake
from tokenloom.engine.output import Output
from tokenloom.engine.pooling import PoolingRequest
from tokenloom.engine.request import Request
from tokenloom.engine.sequence import Sequence
from tokenloom.engine.worker import Worker
from tokenloom.errors import StartupError, UnavailableError
from tokenloom.runtime.offer import Offer
from tokenloom.runtime.registry import Registry
from tokenloom.server.access import Keys
from tokenloom.server.borrowing import WaitingRoom, find_offer
from tokenloom.server.job import Job, Ticket, current_ticket
from tokenloom.server.lanes import Lanes
from tokenloom.server.metrics import Metrics
from tokenloom.server.picture_memory import PictureMemory
from tokenloom.server.sites import Sites
from tokenloom.server.store import Store

if TYPE_CHECKING:
    from tokenloom.runtime.runtime import Runtime

logger = logging.getLogger(__name__)

T = TypeVar("T")
Requests = list[Request] | list[PoolingRequest]

TINY_BODY = 1024  # bytes that are quicker to tokenize than to hand to a thread
_WRITE_REST, _LONGEST_WRITE_REST = 3, 0.025  # times the cost of the last round of writes; seconds
_STALL_SHARE = 0.1  # of --step-timeout
_LOADING = "The model is still loading."


class Service:
    def __init__(self, config: ServerConfig, offers: Iterable[Offer]) -> None:
        self.config = config
        self.keys = Keys(config)
        self.sites = Sites(config, bool(self.keys))
        self.registry = Registry(
            offers, max_loaded=config.max_loaded_models, idle_seconds=config.idle_unload, prepare=self._prepare_runtime
        )
        self.metrics = Metrics(self.keys, self.registry)
        self.lanes = Lanes()
        self.store = Store()
        self.picture_memory = PictureMemory(config)
        self.draining = False
        self.jobs: dict[int, Job] = {}  # by sequence
        self._waiting = WaitingRoom()
        self._steps: deque[tuple[list[Output], float]] = deque()  # from the workers, with the time of each
        self._dispatch_due = False
        self._rested = 0.0  # when the next round of writes may begin

    @property
    def names(self) -> list[str]:
        """All that a request may ask for: each model, with its adapters after it."""
        return [name for offer in self.registry.offers.values() for name in (offer.name, *offer.adapters)]

    def spelt(self, model: str | None) -> str | None:
        """As the operator spells it. Ollama's clients add a tag to a name that has none, on any protocol's routes."""
        untagged = model and model.removesuffix(":latest")
        return model if untagged == model or model in self.names else untagged

    def find(self, model: str | None, task: str | None = None) -> Offer:
        """The model that has this name or this adapter or, with no name, the first that can do the task."""
        self._check_started()
        return find_offer(self.registry.offers, self.spelt(model), task)

    async def borrow(self, model: str | None, task: str | None = None, timeout: float | None = None) -> None:
        """Hold the runtime that `find` names until the current request has ended. It may have to be loaded first."""
        ticket = current_ticket.get()
        ticket.offer = offer = self.find(model, task)
        ticket.adapter = self.adapter_for(model)
        ticket.time_limit = min(timeout or self.config.request_timeout, self.config.request_timeout)
        with ExitStack() as waiting:
            if offer.leaving or not offer.runtime:
                self.check_ready()
                if ticket.key:
                    ticket.key.check_tokens()  # a request that would be refused must not unload a model
                waiting.enter_context(self._waiting.place(offer, ticket))
            async with ticket.deadline():
                await ticket.held.enter_async_context(self.registry.acquire(offer.name))

    @property
    def offer(self) -> Offer:
        """The model that the current request has borrowed, or else the first."""
        ticket = current_ticket.get(None)
        return (ticket and ticket.offer) or next(iter(self.registry.offers.values()))

    @property
    def model_name(self) -> str:
        return self.offer.name

    @property
    def runtime(self) -> "Runtime":
        """Of that model, as the request's adapter sees it."""
        if (runtime := self.offer.runtime) is None:
            raise UnavailableError(_LOADING)
        return runtime.adapted((ticket := current_ticket.get(None)) and ticket.adapter)

    @property
    def workers(self) -> list[Worker]:
        return self.registry.workers

    @property
    def healthy(self) -> bool:
        return self.registry.healthy

    def check_health(self) -> None:
        """A stall shows here long before the watchdog gives the worker up, and clears if the step ends."""
        if not self.healthy:
            raise UnavailableError("The worker has stopped.")
        for worker in self.workers:
            if busy := worker.overdue(_STALL_SHARE * self.config.step_timeout):
                raise UnavailableError(f"Generation has stalled: one step has been running for {busy:.1f} s.")

    @property
    def tenant(self) -> str:
        """The current request's `Request.tenant`."""
        key = current_ticket.get().key
        return key.tenant if key else ""

    def adapter_for(self, model: str | None) -> str | None:
        """The adapter that the borrowed model has of this name, or None for the model itself."""
        return name if (name := self.spelt(model)) in self.offer.adapters else None

    def check_ready(self) -> None:
        """A request that began to wait for its model before the shutdown still has the grace period."""
        self._check_started()
        if not self.healthy:
            for worker in self.workers:
                worker.admit(0)  # which says why
        if self.draining and not ((ticket := current_ticket.get(None)) and ticket.waited):
            raise UnavailableError("The server is shutting down.")

    async def offload(self, work: Callable[[], T], inline_bytes: int = -1) -> T:
        """Parse, render or tokenize for the current request: on a thread, unless its body is within `inline_bytes`."""
        ticket = current_ticket.get()
        if ticket.body_bytes <= inline_bytes:
            return work()
        return await self.lanes.pick(ticket.body_bytes).run(ticket.key, work)

    @asynccontextmanager
    async def admitted(self, places: int, timeout: float | None = None) -> AsyncIterator[None]:
        """Take places in the queue. The block makes its requests and submits them, within the request's deadline."""
        self.check_ready()
        self._loop = asyncio.get_running_loop()
        ticket = current_ticket.get()
        if key := ticket.key:
            key.check_tokens()
        ticket.admission = ticket.held.enter_context(self.runtime.worker.admit(places, key.label if key else None))
        ticket.time_limit = min(timeout or self.config.request_timeout, self.config.request_timeout)
        async with ticket.deadline():
            yield

    async def submit(self, requests: Requests, n: int = 1) -> Job:
        """Hand admitted requests to the worker, `n` in a row for each prompt. The last refusals come from here."""
        ticket = current_ticket.get()
        assert ticket.admission
        key, sequences = ticket.key, await self._prepare(self.runtime.intake, requests, ticket)
        job = Job(sequences, n, self.metrics.of(ticket.offer), key, self.lanes.answers)
        if key:
            key.check_tokens()  # again, since the key's other requests may have been charged meanwhile
            key.charge(time.monotonic(), job.prompt_tokens, 0)
        ticket.job = job
        ids = [sequence.id for sequence in sequences]

        def expire() -> None:
            ticket.abort()
            job.fail(ticket.late())

        def forget() -> None:
            timer.cancel()
            for each in ids:
                del self.jobs[each]

        timer = self._loop.call_later(ticket.time_left, expire)
        self.jobs |= dict.fromkeys(ids, job)
        ticket.held.callback(forget)
        ticket.admission.submit(sequences, self._wake)
        return job

    async def drain(self) -> None:
        """Refuse new work, and give admitted requests the grace period. Those still open then end with an error."""
        self.draining = True
        limit = time.monotonic() + self.config.shutdown_grace
        while self._unfinished() and time.monotonic() < limit:
            await asyncio.sleep(0.02)
        if unfinished := self._unfinished():
            logger.warning("The grace period is over, with %d answers unfinished.", unfinished)
        self.registry.end()
        self.lanes.close()

    def _unfinished(self) -> int:
        admitted = sum(worker.admitted for worker in self.workers if worker.alive)
        return admitted + (self._waiting.unadmitted if self.healthy else 0)

    def _prepare_runtime(self, offer: Offer, runtime: "Runtime") -> None:
        if offer.name in runtime.intake.adapters:
            raise StartupError(
                f"--lora names an adapter {offer.name!r}, which would hide the model of that name. Rename it."
            )
        # The first constraint would pay for these tables. They would double a load that a request waits for.
        if runtime.task == "generate" and not self.registry.started:
            runtime.intake.compiler()
        runtime.worker.on_step = self.metrics.of(offer).iteration_tokens.observe
        runtime.worker.watch(self.config.step_timeout)

    def _check_started(self) -> None:
        """Until its only model has loaded, or its several have been surveyed, a server refuses requests."""
        if not self.registry.started:
            raise UnavailableError(_LOADING)

    async def _prepare(self, intake: Intake, requests: Requests, ticket: Ticket) -> list[Sequence]:
        def prepare_plain() -> list[Request | Sequence]:
            return [
                each
                if isinstance(each, Request) and (each.constrained or each.token_healing)
                else intake.prepare(each, ticket.arrived)
                for each in requests
            ]

        # One at a time, so that a request for many answers takes turns with others, and stops if its client leaves.
        compiler = self.lanes.pick(ticket.body_bytes, compiles=True)
        return [
            await compiler.run(ticket.key, partial(intake.prepare, each, ticket.arrived))
            if isinstance(each, Request)
            else each
            for each in await self.offload(prepare_plain, TINY_BODY if len(requests) == 1 else -1)
        ]

    def _wake(self, outputs: list[Output]) -> None:
        """Called on the worker, once a step."""
        self._steps.append((outputs, time.monotonic()))
        if not self._dispatch_due:
            self._dispatch_due = True
            with suppress(RuntimeError):  # the loop has closed, and its clients are gone with it
                self._loop.call_soon_threadsafe(self._dispatch)

    def _dispatch(self) -> None:
        """Hand out the outputs of the steps since the last call. A stream gets one write, however many there were.

        Writes take the interpreter from the worker, so a round of them is followed by a rest of three times its cost.
        Only steps that are quicker than that, as with many streams on a fast device, share a round.
        """
        if (rest := self._rested - time.monotonic()) >= 0.001:  # the event loop's timers are no finer
            self._loop.call_later(rest, self._dispatch)
            return
        self._dispatch_due = False
        grown: dict[Job, None] = {}
        for _ in range(len(self._steps)):
            outputs, now = self._steps.popleft()
            tokens, previous, metrics = 0, [], None  # a step is one model's
            for output in outputs:
                if job := self.jobs.get(output.id):
                    previous.append(job.receive(output, now))
                    tokens += len(output.token_ids)
                    grown[job], metrics = None, job.metrics
            if metrics:
                metrics.stepped(now, tokens, previous)
        began = time.thread_time()
        for job in grown:
            if job.on_output and not job.over:
                job.on_output()
        self._rested = time.monotonic() + min(_WRITE_REST * (time.thread_time() - began), _LONGEST_WRITE_REST)


async def _service(request: fastapi.Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, fastapi.Depends(_service)]
