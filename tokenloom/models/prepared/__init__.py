"""The weight cache: a model as the C kernels run it, kept on disk, so that a later start needs no torch."""

import sys
from functools import partial
from glob import glob
from importlib.metadata import version

from tokenloom.config import EngineConfig
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.models.model import LoadedModel

# NVIDIA's, with those of Jetson and WSL, and AMD's.
_GPU_DEVICES = ("/dev/nvidia*", "/dev/nvgpu", "/dev/nvhost-gpu", "/dev/dxg", "/dev/kfd")


def open_model(config: EngineConfig) -> LoadedModel:
    """From the cache if it can be. No fault of the cache does more than make this slower."""
    if not (config.weight_cache and _runs_on_c_kernels(config)):
        return _load(config)
    from tokenloom.models.prepared.cache import WeightCache

    return WeightCache(config).open(partial(_load, config))


def _load(config: EngineConfig) -> LoadedModel:
    from tokenloom.models.loading import load_model

    return load_model(config)


def _runs_on_c_kernels(config: EngineConfig) -> bool:
    """Whether a model on the decoder would. torch is asked only on a machine that has a GPU's device file."""
    if config.device == "cuda" or not instruction_sets() or config.kernels not in ("auto", *instruction_sets()):
        return False
    may_find_a_gpu = "torch" in sys.modules or (any(map(glob, _GPU_DEVICES)) and not version("torch").endswith("+cpu"))
    if config.device == "cpu" or not may_find_a_gpu:
        return True
    from tokenloom.kernels.choose import choose_device

    return choose_device(config).type == "cpu"
