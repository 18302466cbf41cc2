"""How the models on offer divide a device's memory, and which of them make room for another."""

from collections.abc import Callable, Sequence

from tokenloom.config import EngineConfig
from tokenloom.engine.policy import CacheRoom, usual_max_running
from tokenloom.errors import StartupError
from tokenloom.kernels.ops import HOST_CACHE_SHARE
from tokenloom.runtime.memory import unpromised_memory
from tokenloom.runtime.offer import Offer

_USABLE = 0.9  # of a device's memory, for weights and caches. The rest is for activations, tokenizers and requests.
_CARD_CACHE_SHARE = 0.7
_MOST_SHARES = 4  # a folder of many models must not leave each a sliver


class MemoryPlan:
    """A model's cache is sized from the memory that was free at the start, and not from what is loaded beside it.

    Otherwise its context, and so where an answer ends, would depend on other traffic.
    """

    def __init__(self, offers: Sequence[Offer], max_loaded: int) -> None:
        self._offers, self._max_loaded = offers, max_loaded
        self._memory: dict[str, int] = {}  # by device

    def size(self, offer: Offer) -> None:
        """Give a surveyed model its room and its footprint, or refuse one that could not fit even alone."""
        survey = offer.surveyed
        assert survey
        config, device = offer.config, survey.device
        if device not in self._memory:
            self._memory[device] = unpromised_memory(config, device)
        stated = (config.cache_tokens or 0) * survey.token_bytes
        if (needed := survey.weight_bytes + stated) >= (memory := self._memory[device]):
            raise StartupError(_too_large(config, needed, memory, device))
        others = [each.surveyed for each in self._on(device, self._offers) if each is not offer and each.surveyed]
        beside = sorted((each.weight_bytes for each in others), reverse=True)[: self._max_loaded - 1]
        shares = min(1 + sum(each.task == "generate" for each in others), self._max_loaded, _MOST_SHARES)
        left, on_host = memory - survey.weight_bytes, device == "cpu"
        spare = max(left - sum(beside), left // 2) * (HOST_CACHE_SHARE if on_host else _CARD_CACHE_SHARE)
        offer.room = room = CacheRoom(int(spare / shares), int(left * HOST_CACHE_SHARE) if on_host else left)
        one, running = survey.sequence_bytes, config.max_running or usual_max_running(device)
        offer.footprint = survey.weight_bytes + (stated or max(min(room.share, running * one), min(room.alone, one)))

    def free(self, offer: Offer) -> int:
        """What this model's device has now. Other programs may have taken some since the start."""
        assert offer.surveyed
        return unpromised_memory(offer.config, offer.surveyed.device)

    def enough(self, offer: Offer, loaded: Sequence[Offer], free: int) -> Callable[[Sequence[Offer]], bool]:
        """A test of whether unloading some of the loaded models would make room for this one."""
        assert offer.surveyed
        device = offer.surveyed.device
        rivals = self._on(device, loaded)
        held = self.held_beside(offer)
        if offer.surveyed.weight_bytes > free + held:  # so that nothing is unloaded for a load that must fail
            raise StartupError(_too_large(offer.config, offer.surveyed.weight_bytes, free + held, device))
        lacking = offer.footprint - min(free, int(_USABLE * self._memory[device]) - held)
        if offer.crowded_by is not None:
            lacking = max(lacking, held - offer.crowded_by + 1)

        def test(victims: Sequence[Offer]) -> bool:
            freed = sum(each.footprint for each in victims if each in rivals)
            return len(loaded) - len(victims) < self._max_loaded and freed >= min(lacking, held)

        return test

    def held_beside(self, offer: Offer) -> int:
        """The footprints of the models that are loaded on this one's device."""
        assert offer.surveyed
        return sum(each.footprint for each in self._on(offer.surveyed.device, self._offers) if each.runtime)

    @staticmethod
    def _on(device: str, offers: Sequence[Offer]) -> list[Offer]:
        return [each for each in offers if each.surveyed and each.surveyed.device == device]


def choose_victims(loaded: Sequence[Offer], enough: Callable[[Sequence[Offer]], bool]) -> list[Offer]:
    """Idle models before busy ones, the least recently used first, and none that the rest can do without."""
    victims = sorted(loaded, key=lambda each: (each.borrowers > 0, not each.leaving, each.last_used))
    for spared in victims[::-1]:
        if enough(fewer := [each for each in victims if each is not spared]):
            victims = fewer
    return victims


def _too_large(config: EngineConfig, needed: int, memory: int, device: str) -> str:
    what = "weights and --cache-tokens" if config.cache_tokens else "weights"
    return (
        f"The {what} of {config.model} need {_size(needed)}, and the {device} has {_size(memory)} for all models. "
        "Try --quantize, a narrower --dtype, or a smaller model."
    )


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
