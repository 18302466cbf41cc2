"""The weight cache's folder: bounded, and shared by any number of processes."""

import errno
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tokenloom.config import EngineConfig

logger = logging.getLogger(__name__)

_OURS = re.compile(
    r".*-[0-9a-f]{16}\.(weights|survey)(\.[0-9a-f]{8}\.part)?"
)  # nothing else in the folder is ever removed
_SPARE_SHARE, _MOST_SPARE = 0.1, 50e9  # of the disk, which is left free


class Folder:
    def __init__(self, config: EngineConfig) -> None:
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        self.path = Path(os.path.expanduser(config.weight_cache_dir or f"{caches}/tokenloom/weights"))
        self._limit = config.weight_cache_gb * 1e9

    def entry(self, model: str, digest: str, suffix: str) -> Path:
        return self.path / f"{re.sub(r'[^A-Za-z0-9._-]', '_', Path(model).name)[:80]}-{digest[:16]}.{suffix}"

    @contextmanager
    def reading(self, entry: Path) -> Iterator[BinaryIO]:
        """The kernels trust what an entry says of their memory, so another user's is not read."""
        with entry.open("rb") as file:
            if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0):
                raise PermissionError(errno.EACCES, "It belongs to another user")
            yield file
        with suppress(OSError):  # on a read-only disk, nothing is evicted either
            os.utime(entry)

    @contextmanager
    def writing(self, entry: Path, size: int) -> Iterator[BinaryIO]:
        """The entry appears whole when the block ends, or not at all. No file is ever changed once it has its name."""
        if size > self._limit:
            raise OSError(errno.EFBIG, f"They take {size / 1e9:.2f} GB, more than --weight-cache-gb")
        if str(self.path).startswith("~"):
            raise FileNotFoundError(errno.ENOENT, "This user has no home folder; give --weight-cache-dir")
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        part = entry.with_name(f"{entry.name}.{secrets.token_hex(4)}.part")
        try:
            with self._locked():
                self._make_room(entry, size)
                file = open(os.open(part, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b")  # noqa: SIM115
                _lock(file.fileno(), wait=True)  # for as long as its writer lives
                file.truncate(size)  # so that others count it
            with file:
                yield file
                with self._locked():
                    part.replace(entry)
        finally:
            with suppress(OSError):
                part.unlink()

    def _make_room(self, replaced: Path, size: int) -> None:
        """Remove the least recently used entries, unless even all of them would not be enough."""
        files = {path: path.stat() for path in self.path.iterdir() if _OURS.fullmatch(path.name)}
        for path in list(files):
            if path == replaced or (path.suffix == ".part" and _is_abandoned(path)):
                path.unlink(missing_ok=True)
                del files[path]
        disk = shutil.disk_usage(self.path)
        unwritten = sum(
            max(0, each.st_size - 512 * each.st_blocks) for path, each in files.items() if path.suffix == ".part"
        )
        over_limit = sum(each.st_size for each in files.values()) + size - self._limit
        excess = max(over_limit, size + unwritten + min(_SPARE_SHARE * disk.total, _MOST_SPARE) - disk.free)
        oldest = sorted(
            (each.st_mtime_ns, each.st_size, path) for path, each in files.items() if path.suffix != ".part"
        )
        if excess > sum(freed for _, freed, _ in oldest):
            cause = "Other entries are being written" if excess == over_limit else "The disk would be nearly full"
            raise OSError(errno.ENOSPC, cause)
        for _, freed, path in oldest:
            if excess > 0:
                path.unlink(missing_ok=True)  # a server that has it mapped keeps it until it ends
                logger.info("Removed %s (%.2f GB) from the weight cache to make room.", path.name, freed / 1e9)
            excess -= freed

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with open(self.path / "lock", "ab") as lock:
            _lock(lock.fileno(), wait=True)
            yield


def _is_abandoned(part: Path) -> bool:
    try:
        with part.open("r+b") as file:
            _lock(file.fileno(), wait=False)
    except OSError:
        return False
    return True


def _lock(descriptor: int, *, wait: bool) -> None:
    import fcntl  # Windows has neither this nor the C kernels

    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
