"""The models that a process offers, and which of them are loaded and in use."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenloom.config import EngineConfig

if TYPE_CHECKING:  # the server opens its port before it imports the engine
    from tokenloom.runtime.runtime import Runtime


def load_runtime(config: EngineConfig) -> "Runtime":
    from tokenloom.runtime.runtime import Runtime

    return Runtime(config)


@dataclass(eq=False)
class _Offer:
    load: Callable[[], "Runtime"]
    outcome: "Future[Runtime] | None" = None  # of the load that is under way, or that succeeded
    borrowers: int = 0


class Registry:
    """Lends out runtimes by name. Thread-safe."""

    def __init__(self) -> None:
        self.loaded: Mapping[str, Runtime] = {}  # replaced at each change, so that any thread may walk it
        self.loads = 0  # that have succeeded
        self._offers: dict[str, _Offer] = {}
        self._lock = threading.Lock()
        self._one_load = threading.Lock()  # each sizes its cache by the memory that those before it left

    @property
    def names(self) -> list[str]:
        """In the order in which they were offered."""
        return list(self._offers)

    def offer(self, name: str, load: Callable[[], "Runtime"]) -> None:
        """`load` is called whenever the model is wanted and is not loaded."""
        if name in self._offers:
            raise ValueError(f"Two models are named {name!r}.")
        self._offers[name] = _Offer(load)

    def load(self, name: str) -> "Runtime":
        """Load a model on this thread, unless it is loaded or loading."""
        outcome, is_new = self._outcome(name)
        if is_new:
            self._load(name, outcome)
        return outcome.result()

    @asynccontextmanager
    async def acquire(self, name: str) -> AsyncIterator["Runtime"]:
        """The runtime stays loaded until the block ends. Those who wait for a load share it, and its failure."""
        offer = self._offers[name]
        with self._lock:
            offer.borrowers += 1
        try:
            if (runtime := self.loaded.get(name)) is None:
                outcome, is_new = self._outcome(name)
                if is_new:
                    # A daemon, since a download cannot be stopped and must not hold up an exit.
                    threading.Thread(
                        target=self._load, args=(name, outcome), name="tokenloom-load", daemon=True
                    ).start()
                runtime = await asyncio.wrap_future(outcome)
            yield runtime
        finally:
            with self._lock:
                offer.borrowers -= 1

    def unload(self, name: str) -> bool:
        """Give a model's memory back at once, unless it is lent out or not loaded. It stays on offer."""
        offer = self._offers[name]
        with self._lock:
            if offer.borrowers or (runtime := self.loaded.get(name)) is None:
                return False
            offer.outcome = None
            self.loaded = {other: each for other, each in self.loaded.items() if other != name}
        runtime.unload()
        return True

    def close(self) -> None:
        """End all work, whoever holds a runtime."""
        for runtime in self.loaded.values():
            runtime.close()

    def is_busy(self) -> bool:
        """Whether any model is in a step."""
        return any(runtime.worker.busy_since is not None for runtime in self.loaded.values())

    def _outcome(self, name: str) -> tuple["Future[Runtime]", bool]:
        """That of the model's load, and whether the caller is the one to carry it out."""
        offer = self._offers[name]
        with self._lock:
            if offer.outcome:
                return offer.outcome, False
            offer.outcome = Future()
            offer.outcome.set_running_or_notify_cancel()  # so that a waiter who leaves cannot cancel it for the rest
            return offer.outcome, True

    def _load(self, name: str, outcome: "Future[Runtime]") -> None:
        offer = self._offers[name]
        try:
            with self._one_load:
                runtime = offer.load()
        except BaseException as error:
            offer.outcome = None
            outcome.set_exception(error)
            return
        with self._lock:
            self.loaded = {**self.loaded, name: runtime}
            self.loads += 1
        outcome.set_result(runtime)
