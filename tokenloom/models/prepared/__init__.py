"""The weight cache: a model as the C kernels run it, kept on disk, so that a later start needs no torch."""

import sys
import threading
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from glob import glob
from importlib.metadata import version

from tokenloom.config import EngineConfig
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.models.model import LoadedModel
from tokenloom.models.survey import Survey

# NVIDIA's, with those of Jetson and WSL, and AMD's.
_GPU_DEVICES = ("/dev/nvidia*", "/dev/nvgpu", "/dev/nvhost-gpu", "/dev/dxg", "/dev/kfd")


def open_model(config: EngineConfig) -> LoadedModel:
    """From the cache if it can be. No fault of the cache does more than make this slower."""
    if not _is_cached(config):
        return _load(config)
    from tokenloom.models.prepared.cache import WeightCache

    return WeightCache(config).open(partial(_load, config))


def open_survey(config: EngineConfig) -> Survey:
    """It is kept as well, so that a server of several models starts without torch too."""
    if not _is_cached(config):
        return _survey(config)
    from tokenloom.models.prepared.cache import SurveyCache

    return SurveyCache(config).open(partial(_survey, config))


def fetch_ahead(config: EngineConfig) -> Future[LoadedModel | None] | None:
    """Read a model's entry on a thread, which mostly waits for the Hub and the disk. With none, the result is None."""
    if _may_find_a_gpu(config) or not _is_cached(config):
        return None
    from tokenloom.models.prepared.cache import WeightCache

    cache, outcome = WeightCache(config), Future[LoadedModel | None]()

    def fetch() -> None:
        outcome.set_result(cache.find(quietly=True))

    threading.Thread(target=copy_context().run, args=(fetch,), name="tokenloom-fetch", daemon=True).start()
    return outcome


def _load(config: EngineConfig) -> LoadedModel:
    from tokenloom.models.loading import load_model

    return load_model(config)


def _survey(config: EngineConfig) -> Survey:
    from tokenloom.models.surveying import survey_model

    return survey_model(config)


def _is_cached(config: EngineConfig) -> bool:
    """Whether the cache is on, and a model on the decoder would run on the C kernels."""
    if not (config.weight_cache and config.device != "cuda" and (available := instruction_sets())):
        return False
    if config.kernels not in ("auto", *available):
        return False
    if not _may_find_a_gpu(config):
        return True
    from tokenloom.kernels.choose import choose_device

    return choose_device(config).type == "cpu"


def _may_find_a_gpu(config: EngineConfig) -> bool:
    """If not, torch need not be imported to ask it."""
    if config.device == "cpu":
        return False
    return "torch" in sys.modules or (any(map(glob, _GPU_DEVICES)) and not version("torch").endswith("+cpu"))
