"""The weight cache's folder."""

import errno
import logging
import os
import re
from pathlib import Path

from tokenloom.config import EngineConfig
from tokenloom.disk.folder import BoundedFolder

logger = logging.getLogger(__name__)


class Folder(BoundedFolder):
    def __init__(self, config: EngineConfig) -> None:
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        path = Path(os.path.expanduser(config.weight_cache_dir or f"{caches}/tokenloom/weights"))
        super().__init__(path, config.weight_cache_gb * 1e9, "--weight-cache-gb", r".*-[0-9a-f]{16}\.(weights|survey)")

    def entry(self, model: str, digest: str, suffix: str) -> Path:
        return self.path / f"{re.sub(r'[^A-Za-z0-9._-]', '_', Path(model).name)[:80]}-{digest[:16]}.{suffix}"

    def create(self) -> None:
        if str(self.path).startswith("~"):
            raise FileNotFoundError(errno.ENOENT, "This user has no home folder; give --weight-cache-dir")
        super().create()

    def evict(self, entry: Path, size: int) -> None:
        super().evict(entry, size)
        logger.info("Removed %s (%.2f GB) from the weight cache to make room.", entry.name, size / 1e9)
