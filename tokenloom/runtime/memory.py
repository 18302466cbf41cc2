"""The host's memory, as the models of one process divide it."""

import threading
import weakref

from tokenloom.config import EngineConfig
from tokenloom.engine.policy import CacheRoom, PictureNeeds, Policy, choose_policies
from tokenloom.engine.worker import Worker
from tokenloom.errors import StartupError
from tokenloom.host import free_memory
from tokenloom.models.model import EngineModel


class CrowdedError(StartupError):
    """A model's cache does not fit beside the models that are loaded."""


class MemoryBudget:
    """A cache's pages cost nothing until they are used, so the system counts as free what a model has been promised.

    A GPU's caches are allocated whole, and need no such account.
    """

    def __init__(self) -> None:
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._lock = threading.Lock()

    @property
    def promised(self) -> int:
        """Bytes that the open models' caches have yet to use."""
        with self._lock:
            engines = [engine for worker in self._workers if (engine := worker.running_engine)]
        return sum(engine.untouched_bytes for engine in engines if engine.model.kernels.device_type == "cpu")

    def policies(
        self,
        config: EngineConfig,
        model: EngineModel,
        draft: EngineModel | None,
        pictures: PictureNeeds,
        room: CacheRoom | None,
    ) -> list[Policy]:
        """Size a new model's caches from what is neither used nor promised."""
        promised = self.promised if model.kernels.device_type == "cpu" else 0
        try:
            return choose_policies(config, model, draft, promised, pictures, room)
        except StartupError as error:
            if room and room.crowded:
                raise CrowdedError(str(error)) from None
            if not promised:
                raise
            others = f"Other models have {promised / 1e9:.1f} GB set aside for their caches"
            raise StartupError(f"{error} {others}: close one, or give it fewer --cache-tokens.") from None

    def count(self, worker: Worker) -> None:
        """Hold this worker's caches against the budget for as long as it runs."""
        with self._lock:
            self._workers.add(worker)


BUDGET = MemoryBudget()  # one for the process, since a program may load models from anywhere


def unpromised_memory(config: EngineConfig, device: str) -> int:
    """Bytes that a model with these settings could take on the device now."""
    if device == "cpu":
        return max(0, free_memory() - BUDGET.promised)
    from tokenloom.kernels.choose import card_memory

    return card_memory(config)
