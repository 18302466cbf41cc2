"""What this process may use of the machine, container limits included."""

import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Physical cores, within the affinity mask and the CPU quota. A second thread on a core adds no speed."""
    import psutil  # not needed on a GPU, whose tests run without it

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quotas = [_numbers(group / "cpu.max") for group in _groups()]
    quotas.append(_numbers(CGROUPS / "cpu/cpu.cfs_quota_us") + _numbers(CGROUPS / "cpu/cpu.cfs_period_us"))
    # Rounded down: threads that spin past the quota are all paused together.
    return max(1, min([cores, *(quota[0] // quota[1] for quota in quotas if len(quota) == 2)]))


def free_memory() -> int:
    """Bytes that can still be had. A group's file cache counts as free, since it gives way."""
    import psutil

    free = psutil.virtual_memory().available
    groups = [(group, "memory.max", "anon") for group in _groups()]
    for group, limit_file, held in [*groups, (CGROUPS / "memory", "memory.limit_in_bytes", "total_rss")]:
        if limit := _numbers(group / limit_file):
            words = _words(group / "memory.stat")
            free = min(free, limit[0] - int(dict(zip(words[::2], words[1::2], strict=True)).get(held, 0)))
    return max(0, int(free))


def _groups() -> Iterator[Path]:
    """This process's version 2 control group and its ancestors, any of which may hold the limit."""
    own = next((Path(line[4:]) for line in _words(MEMBERSHIP) if line.startswith("0::/")), Path())
    return (CGROUPS / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _words(path) if word.isdigit()]
