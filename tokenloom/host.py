"""What this process may use of the machine, container limits included."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
MAPPINGS: weakref.WeakSet[mmap.mmap] = (
    weakref.WeakSet()
)  # files whose pages must stay, though the system calls them free


class Activity:
    """A server says here how to tell whether a model is in a step, so that long compiles can rest meanwhile."""

    is_generating: Callable[[], bool] = staticmethod(lambda: False)


def usable_cores() -> int:
    """Physical cores, within the affinity mask and the CPU quota. A second thread on a core adds no speed."""
    import psutil  # not needed on a GPU, whose tests run without it

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quotas = [_numbers(group / "cpu.max") for group in _groups("")]
    quotas += [_numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us") for group in _groups("cpu")]
    # Rounded down: threads that spin past the quota are all paused together.
    return max(1, min([cores, *(quota[0] // quota[1] for quota in quotas if len(quota) == 2)]))


def free_memory() -> int:
    """Bytes that can still be had. A group's file cache counts as free, since it gives way, but for MAPPINGS."""
    import psutil

    free = psutil.virtual_memory().available
    # Past memory.high a process is not killed, but slowed to a crawl.
    limits = [(group / name, "anon") for group in _groups("") for name in ("memory.max", "memory.high")]
    limits += [(group / "memory.limit_in_bytes", "total_rss") for group in _groups("memory")]
    for path, held in limits:
        words = _words(path.with_name("memory.stat"))
        stat = {name: int(value) for name, value in zip(words[::2], words[1::2], strict=True)}
        # In version 1 this is the least limit of all ancestors, even of those that a container cannot see.
        inherited = [stat["hierarchical_memory_limit"]] if "hierarchical_memory_limit" in stat else []
        free = min([free, *(limit - stat.get(held, 0) for limit in _numbers(path) + inherited)])
    return max(0, int(free) - sum(map(len, list(MAPPINGS))))


def return_freed_memory() -> None:
    """glibc keeps the freed pages in the middle of its heaps until it is asked for them."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, any of which may hold the limit. Version 2 has no controller.

    A container may see its own group as the root, or a group between, so every tail of the path is tried.
    """
    lines = (line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()) if MEMBERSHIP.is_file() else ()
    own = next(
        (Path(path.lstrip("/")) for _, controllers, path in lines if controller in controllers.split(",")), Path()
    )
    root = CGROUPS / controller
    tails = (Path(*own.parts[start:]) for start in range(len(own.parts) + 1))
    visible = next((tail for tail in tails if (root / tail).is_dir()), Path())
    return (root / group for group in (visible, *visible.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _words(path) if word.isdigit()]
