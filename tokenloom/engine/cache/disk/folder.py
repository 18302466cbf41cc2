"""The folder of cached prefixes, which only its owner can open."""

import errno
import logging
import os
import stat
from collections.abc import Callable
from pathlib import Path

from tokenloom.disk.folder import BoundedFolder, cause
from tokenloom.engine.cache.disk.runs import NAMES
from tokenloom.errors import StartupError

logger = logging.getLogger(__name__)

_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)  # faults of the disk, and not of the setting


class PrefixFolder(BoundedFolder):
    """It lies inside the folder that the user names, which may be one that others share, such as /tmp."""

    def __init__(self, named: Path, limit: float, pause: Callable[[], None]) -> None:
        super().__init__(named / "prefixes", limit, "--prefix-cache-gb", NAMES, slack=0.1, pause=pause)
        try:
            self.create()
        except OSError as error:
            if error.errno not in _PASSING:
                raise StartupError(f"--prefix-cache-dir: cannot use {error.filename}: {cause(error)}.") from None
            logger.warning("Cannot keep prefixes in %s for now: %s.", self.path, cause(error))

    def create(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        super().create()
        status = self.path.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise PermissionError(errno.EACCES, "It is a link, or belongs to another user", str(self.path))
        if status.st_mode & 0o077:
            self.path.chmod(0o700)
