"""Where a model keeps its prefixes on disk, and under what name."""

import logging
import os
from pathlib import Path

from tokenloom.config import EngineConfig
from tokenloom.engine.cache.disk.tier import DiskSettings
from tokenloom.errors import StartupError
from tokenloom.models.model import LoadedModel
from tokenloom.models.prepared import validity

logger = logging.getLogger(__name__)

_SOFTWARE = validity.software()  # now, since an upgrade may replace the files of a process that is running


def disk_settings(config: EngineConfig, loaded: LoadedModel) -> DiskSettings | None:
    """None for a model that has no use for the disk. Call it once the cache is allocated, which settles the kernels."""
    model, kernels = loaded.model, loaded.model.kernels
    if os.name != "posix":
        raise StartupError("--prefix-cache-dir needs Linux or macOS.")
    if not model.paged or model.task != "generate":
        logger.warning("--prefix-cache-dir is for models that generate on the decoder, so %s ignores it.", config.model)
        return None
    # A block's hash has only a sample of the weights' bytes. That will do within a process, which reads them once.
    arithmetic = kernels.name, kernels.device_type, kernels.repeatable, getattr(kernels, "arithmetic", "")
    identity = repr((loaded.stamps, validity.digest_of(config), _SOFTWARE, arithmetic))
    return DiskSettings(
        Path(config.prefix_cache_dir or "").expanduser().absolute(), config.prefix_cache_gb * 1e9, identity
    )
