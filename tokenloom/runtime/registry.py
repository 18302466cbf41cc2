"""Lending out the models on offer: each is loaded when it is wanted, and unloaded when another needs its room."""

import asyncio
import gc
import logging
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from tokenloom.engine.turns import Turns
from tokenloom.engine.worker import Worker
from tokenloom.errors import LoadError, StartupError, UnavailableError
from tokenloom.host import return_freed_memory
from tokenloom.runtime.memory import CrowdedError
from tokenloom.runtime.offer import Offer
from tokenloom.runtime.plan import MemoryPlan, choose_victims

if TYPE_CHECKING:
    from tokenloom.runtime.runtime import Runtime

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 5.0  # with one busy model, before any other that could make room is drained too
RETRY_SECONDS = 5.0  # after a failed load, before another model is unloaded for a new try
_CLOSED = "The server is shutting down."
_COUNTED = ("preemptions", "cache_queries", "cache_hits", "disk_hits", "drafted", "accepted")  # of Stats


class Registry:
    """Thread-safe. One thread, the keeper, loads and unloads, for one model at a time in the order of asking.

    `prepare` is called with each runtime before it is lent out.
    """

    def __init__(
        self,
        offers: Iterable[Offer],
        *,
        max_loaded: int | None = None,
        idle_seconds: float | None = None,
        prepare: Callable[[Offer, "Runtime"], None] = lambda offer, runtime: None,
    ) -> None:
        self.offers = {offer.name: offer for offer in offers}
        self.several = len(self.offers) > 1
        self.started = False
        self._plan = MemoryPlan(list(self.offers.values()), max_loaded or len(self.offers))
        self._idle_seconds, self._prepare = idle_seconds, prepare
        self._turns: dict[str, Turns] = defaultdict(Turns)  # by device
        self._queue: dict[Offer, float] = {}  # those that have waiters, each with the time when the first came
        self._changed = threading.Condition()
        self._unloading: Worker | None = None  # it may still be in a step, and that may hang
        self._closed = self._left_garbage = False
        self._keeper = threading.Thread(target=self._keep, name="tokenloom-keeper", daemon=True)

    def start(self) -> None:
        """Load the only model, on this thread. Of several, which have been surveyed, none is loaded yet."""
        if self.several:
            self._plan_memory()
        else:
            (offer,) = self.offers.values()
            self._install(offer, self._load(offer))
        if self.several or self._idle_seconds:
            self._keeper.start()
        self.started = True

    @property
    def loaded(self) -> list["Runtime"]:
        """Any of them may be unloaded the next moment, unless the caller has borrowed it."""
        return [runtime for offer in self.offers.values() if (runtime := offer.runtime)]

    @property
    def workers(self) -> list[Worker]:
        return [*(runtime.worker for runtime in self.loaded), *filter(None, [self._unloading])]

    @property
    def healthy(self) -> bool:
        """No worker has stopped, except in being unloaded."""
        with self._changed:
            return all(each.alive or (each is self._unloading and not each.failure) for each in self.workers)

    def is_busy(self) -> bool:
        """Whether any model is in a step."""
        return any(runtime.worker.busy_since is not None for runtime in self.loaded)

    def idle_left(self, offer: Offer) -> float | None:
        """Seconds until a loaded model is unloaded for being idle, if it ever is."""
        if offer.dismissed and not offer.borrowers:
            return 0
        if self._idle_seconds is None:
            return None
        return self._idle_seconds - (0 if offer.borrowers else time.monotonic() - offer.last_used)

    def dismiss(self, offer: Offer) -> bool:
        """Unload the model once it is idle. False if nothing could load it again, so that it must stay."""
        with self._changed:
            offer.dismissed = self._keeper.is_alive()
            self._changed.notify()
            return offer.dismissed

    def counts(self, offer: Offer) -> Counter[str]:
        """Its loads, and the counts of all the engines that it has had, so that none goes back at an unload."""
        with self._changed:
            counts = offer.counts.copy()
            if offer.runtime:
                stats = offer.runtime.worker.engine.stats()
                counts.update({name: getattr(stats, name) for name in _COUNTED})
            return counts

    @asynccontextmanager
    async def acquire(self, name: str) -> AsyncIterator["Runtime"]:
        """The runtime stays loaded until the block ends. Those who wait for a load share it, and its failure."""
        offer, loan = self.offers[name], Future["Runtime"]()
        loan.set_running_or_notify_cancel()  # a waiter who leaves does so below, under the lock
        with self._changed:
            if self._closed:
                raise UnavailableError(_CLOSED)
            offer.waiters.append(loan)
            if offer.runtime and not offer.leaving:
                self._lend(offer)
            else:
                self._queue.setdefault(offer, time.monotonic())
                self._changed.notify()
        try:
            yield loan.result() if loan.done() else await asyncio.wrap_future(loan)
        finally:
            self._give_back(offer, loan)

    def close(self) -> None:
        """End all work, whoever holds a runtime. A load that is under way cannot be stopped."""
        self.end()
        for runtime in self.loaded:
            runtime.close()

    def end(self) -> None:
        """As `close`, without waiting for a step to end."""
        with self._changed:
            self._closed = True
            for offer in self.offers.values():
                self._refuse(offer, partial(UnavailableError, _CLOSED))
            for runtime in self.loaded:
                runtime.worker.end(_CLOSED)
            self._changed.notify()

    def join(self, timeout: float | None) -> bool:
        """After `end`, wait for all threads to stop, and say whether they have."""
        if self._keeper.is_alive():
            self._keeper.join(timeout)
        return not self._keeper.is_alive() and all(runtime.worker.join(timeout) for runtime in self.loaded)

    def _plan_memory(self) -> None:
        for offer in self.offers.values():
            try:
                if offer.surveyed:
                    self._plan.size(offer)
            except StartupError as error:
                offer.fault = str(error)
        broken = [offer for offer in self.offers.values() if offer.fault]
        if len(broken) == len(self.offers):
            raise StartupError(f"None of the models can be served. {broken[0].fault}")
        for offer in broken:
            logger.warning("Requests for %s will fail. %s", offer.name, offer.fault)

    # The rest of these hold the lock when they change an offer, and never while they load or unload.

    def _lend(self, offer: Offer) -> None:
        assert offer.runtime
        loans, offer.waiters = offer.waiters, []
        offer.borrowers += len(loans)
        offer.dismissed = False
        offer.last_used = time.monotonic()
        self._queue.pop(offer, None)
        for loan in loans:
            loan.set_result(offer.runtime)

    def _refuse(self, offer: Offer, error: Callable[[], Exception]) -> None:
        loans, offer.waiters = offer.waiters, []
        self._queue.pop(offer, None)
        for loan in loans:
            loan.set_exception(error())

    def _give_back(self, offer: Offer, loan: "Future[Runtime]") -> None:
        with self._changed:
            if not loan.done():
                offer.waiters.remove(loan)
                if not offer.waiters:
                    del self._queue[offer]
                    self._changed.notify()
            elif not loan.exception():
                offer.borrowers -= 1
                offer.last_used = time.monotonic()
                if not offer.borrowers and (self._queue or self._idle_seconds or offer.dismissed):
                    self._changed.notify()

    def _keep(self) -> None:
        while not self._closed:
            with self._changed:
                wanted = next(iter(self._queue), None)
            try:
                self._advance(wanted)
            except Exception as error:
                known = isinstance(error, StartupError)
                if not known:
                    logger.exception("Loading or unloading a model met a bug")
                if wanted:
                    self._fail(wanted, str(error) if known else "The server's log has the cause.")
            # Weights go at once. A tokenizer goes with its runtime, which a request's exception may hold in a cycle.
            if self._left_garbage:
                self._left_garbage = False
                gc.collect()
                return_freed_memory()

    def _advance(self, wanted: Offer | None) -> None:
        """Make one move towards lending out the model that was asked for first, or wait for a change."""
        free = 0
        if wanted and self.several and not wanted.runtime:
            if not wanted.room:  # its files may have been mended
                wanted.survey()
                self._plan.size(wanted)
            free = self._plan.free(wanted)
        with self._changed:
            if self._closed or wanted is not next(iter(self._queue), None):
                return
            move = self._next_move(wanted, free)
            if not callable(move):
                self._changed.wait(None if move == math.inf else move)
                return
        move()

    def _next_move(self, wanted: Offer | None, free: int) -> Callable[[], None] | float:
        """What to do once the lock is released, or else the seconds for which there is nothing to do."""
        now, loaded = time.monotonic(), [offer for offer in self.offers.values() if offer.runtime]
        if wanted is None or wanted.runtime:
            self._drain(())
            return self._expire(loaded) if wanted is None else 0
        enough = self._plan.enough(wanted, loaded, free) if self.several else lambda victims: True
        victims = choose_victims(loaded, enough)
        if not victims:
            self._drain(())
            return partial(self._serve, wanted)
        if wanted.failed_at and now < wanted.failed_at + RETRY_SECONDS:
            self._refuse(wanted, partial(LoadError, wanted.name, wanted.fault))
            return 0
        if idle := next((offer for offer in victims if not offer.borrowers), None):
            return partial(self._unload, idle, self._withdraw(idle), f"to make room for {wanted.name}")
        # A model that has just been loaded stays for as long as that took, so loads take half of the time at most.
        due = {offer: offer.stays_until for offer in victims}
        # Nobody knows whose answers will end first.
        impatient = self._queue[wanted] + PATIENCE_SECONDS
        due |= {offer: max(impatient, offer.stays_until) for offer in loaded if offer not in due and enough([offer])}
        self._drain([offer for offer in due if due[offer] <= now])
        expiry = self._expire(loaded)
        return expiry if callable(expiry) else min([expiry, *(each - now for each in due.values() if each > now)])

    def _drain(self, leaving: Sequence[Offer]) -> None:
        """Stop lending these models, and go on lending all others."""
        for offer in self.offers.values():
            offer.leaving = offer in leaving
            if offer.runtime and offer.waiters and not offer.leaving:
                self._lend(offer)

    def _expire(self, loaded: list[Offer]) -> Callable[[], None] | float:
        left = {offer: seconds for offer in loaded if (seconds := self.idle_left(offer)) is not None}
        for offer, seconds in left.items():
            if seconds <= 0:
                reason = "on request" if offer.dismissed else f"after {self._idle_seconds:g} s idle"
                return partial(self._unload, offer, self._withdraw(offer), reason)
        return min(left.values(), default=math.inf)

    def _withdraw(self, offer: Offer) -> "Runtime":
        runtime = offer.runtime
        assert runtime
        offer.counts = self.counts(offer)
        offer.counts["unloads"] += 1
        offer.runtime, offer.leaving, self._unloading = None, False, runtime.worker
        return runtime

    def _unload(self, offer: Offer, runtime: "Runtime", reason: str) -> None:
        runtime.unload()
        if not runtime.worker.failure:
            self._unloading = None
        self._left_garbage = True
        logger.info("Unloaded %s %s.", offer.name, reason)

    def _serve(self, offer: Offer) -> None:
        logger.info("Loading %s", offer.name)
        before, held = offer.load_seconds, 0
        if offer.room:
            held = self._plan.held_beside(offer)
            offer.room = offer.room._replace(crowded=held > 0)
        try:
            self._install(offer, self._load(offer))
        except CrowdedError:
            logger.info("%s needs more memory than was estimated, so another model must make room.", offer.name)
            offer.crowded_by = held
        else:
            logger.info("Loaded %s in %.2f s.", offer.name, offer.load_seconds - before)
        finally:
            self._left_garbage = not offer.runtime

    def _load(self, offer: Offer) -> "Runtime":
        turns = self._turns[offer.surveyed.device] if offer.surveyed and self.several else None
        # On a card, a load measures its own peak of memory and captures graphs. Another model's step would spoil both.
        with turns.alone() if turns is self._turns["cuda"] else nullcontext():
            began = time.monotonic()
            runtime = offer.load()
        try:
            runtime.worker.turns = turns
            self._prepare(offer, runtime)
            offer.about, offer.summary = runtime.info(), runtime.summary
            offer.about_adapters = {name: runtime.adapted(name).info() for name in offer.adapters}
        except BaseException:
            runtime.unload()
            raise
        if offer.surveyed:
            offer.footprint = offer.surveyed.weight_bytes + runtime.worker.engine.untouched_bytes
        seconds = time.monotonic() - began
        offer.load_seconds, offer.stays_until = offer.load_seconds + seconds, time.monotonic() + seconds
        return runtime

    def _install(self, offer: Offer, runtime: "Runtime") -> None:
        with self._changed:
            offer.runtime, offer.failed_at, offer.crowded_by, offer.fault = runtime, None, None, ""
            offer.counts["loads"] += 1
            self._lend(offer)
            if self._closed:
                runtime.worker.end(_CLOSED)

    def _fail(self, offer: Offer, fault: str) -> None:
        logger.error("Loading %s failed. %s", offer.name, fault)
        with self._changed:
            offer.failed_at, offer.fault = time.monotonic(), fault
            offer.counts["load_failures"] += 1
            self._refuse(offer, partial(LoadError, offer.name, fault))
