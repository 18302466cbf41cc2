"""A cache's folder: bounded, and shared by any number of processes."""

import errno
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_SPARE_SHARE, _MOST_SPARE = 0.1, 50e9  # of the disk, which is left free
_PAGE = 4096  # a file takes whole ones
_DIGITS = 20


class BoundedFolder:
    """Entries are files whose names match `names`. Nothing else in the folder is counted, or ever removed.

    The lock's file holds an upper bound on their bytes, so that the folder is listed only when it may be full.
    """

    def __init__(
        self,
        path: Path,
        limit: float,
        flag: str,
        names: str,
        *,
        slack: float = 0.0,
        pause: Callable[[], None] = lambda: None,
    ) -> None:
        """Making room frees a share of `slack` more than is needed, and calls `pause` between files."""
        self.path, self.limit = path, limit
        self._flag, self._slack, self._pause = flag, slack, pause
        self._ours = re.compile(rf"(?:{names})(\.[0-9a-f]{{8}}\.part)?")
        self._listed = False

    @contextmanager
    def reading(self, entry: Path) -> Iterator[BinaryIO]:
        """The kernels trust what an entry holds, so another user's is not read."""
        with entry.open("rb") as file:
            if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0):
                raise PermissionError(errno.EACCES, "It belongs to another user")
            yield file

    def renew(self, entry: Path, used: int | None = None) -> None:
        """Count it as used now, or at this time.time_ns()."""
        used = used or time.time_ns()
        with suppress(OSError):  # on a read-only disk, nothing is evicted either
            os.utime(entry, ns=(used, used))

    @contextmanager
    def writing(self, entry: Path, size: int) -> Iterator[BinaryIO]:
        """The entry appears whole when the block ends, or not at all. No file is ever changed once it has its name."""
        if size > self.limit:
            raise OSError(errno.EFBIG, f"They take {size / 1e9:.2f} GB, more than {self._flag}")
        self.create()
        part = entry.with_name(f"{entry.name}.{secrets.token_hex(4)}.part")
        try:
            with self._locked() as ledger:
                self._count(ledger, entry, on_disk(size))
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

    def trim(self) -> None:
        """Bring it within its bound, which may have been lowered, and remove what killed processes have left."""
        with suppress(OSError), self._locked() as ledger:
            self._count(ledger, self.path, 0)

    def create(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)

    def evict(self, entry: Path, size: int) -> None:
        entry.unlink(missing_ok=True)  # a process that has it open or mapped keeps it until it is done

    def _count(self, ledger: int, entry: Path, size: int) -> None:
        """Before the file exists, so that a crash can only leave the count too high."""
        noted = os.pread(ledger, _DIGITS, 0)
        taken = int(noted) if self._listed and len(noted) == _DIGITS and noted.isdigit() else None
        if taken is None or taken + size > self.limit or size > self._disk_room():
            taken, self._listed = self._make_room(entry, size), True
        os.pwrite(ledger, b"%0*d" % (_DIGITS, taken + size), 0)

    def _disk_room(self) -> float:
        disk = shutil.disk_usage(self.path)
        return disk.free - min(_SPARE_SHARE * disk.total, _MOST_SPARE)

    def _make_room(self, replaced: Path, size: int) -> int:
        """Remove the least recently used entries, unless even all would not be enough. Returns the bytes left."""
        entries, taken, unwritten = [], _PAGE, 0
        for name, status in self._listing():
            is_part = name.endswith(".part")
            if name == replaced.name or (is_part and _is_abandoned(self.path / name)):
                (self.path / name).unlink(missing_ok=True)
                continue
            taken += on_disk(status.st_size)
            if is_part:
                unwritten += max(0, status.st_size - 512 * status.st_blocks)
            else:
                entries.append((status.st_mtime_ns, on_disk(status.st_size), name))
        over_limit, evictable = taken + size - self.limit, sum(freed for _, freed, _ in entries)
        excess = max(over_limit, size + unwritten - self._disk_room())
        if size and excess > evictable:
            cause = "Other entries are being written" if excess == over_limit else "The disk would be nearly full"
            raise OSError(errno.ENOSPC, cause)
        excess += self._slack * evictable
        for _, freed, name in sorted(entries):
            if excess <= 0:
                break
            self.evict(self.path / name, freed)
            excess, taken = excess - freed, taken - freed
            self._pause()
        return taken

    def _listing(self) -> Iterator[tuple[str, os.stat_result]]:
        with os.scandir(self.path) as files:
            for file in files:
                with suppress(FileNotFoundError):  # a damaged or useless entry is removed without the lock
                    if self._ours.fullmatch(file.name):
                        yield file.name, file.stat()
                self._pause()

    @contextmanager
    def _locked(self) -> Iterator[int]:
        descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _lock(descriptor, wait=True)
            yield descriptor
        finally:
            os.close(descriptor)


def cause(error: Exception) -> str:
    """For the middle of a sentence."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return text[0].lower() + text[1:].rstrip(".")


def on_disk(size: int) -> int:
    """The bytes that a file of this size counts as."""
    return -(-size // _PAGE) * _PAGE


def _is_abandoned(part: Path) -> bool:
    try:
        with part.open("r+b") as file:
            _lock(file.fileno(), wait=False)
    except OSError:
        return False
    return True


def _lock(descriptor: int, *, wait: bool) -> None:
    import fcntl  # Windows has none

    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
