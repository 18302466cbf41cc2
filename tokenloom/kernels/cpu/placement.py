"""Which cores the threads run on, and which NUMA nodes hold their memory. Only what the process may use is counted."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tokenloom.host import usable_cores

CPUS = Path("/sys/devices/system/cpu")


class Core(NamedTuple):
    """Cores sort so that neighbours share a node and a cache. Neighbouring threads take each other's tasks first."""

    node: int
    last_cache: int  # the first CPU that shares it
    cpus: tuple[int, ...]  # its hardware threads


def allowed_cores() -> list[Core]:
    """Those of the affinity mask, which a container's cpuset bounds. None, where the system has no such mask."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()

    def core_of(cpu: int) -> Core:
        folder = CPUS / f"cpu{cpu}"
        node = next((int(each.name.removeprefix("node")) for each in folder.glob("node[0-9]*")), 0)
        siblings = _cpu_list(folder / "topology/thread_siblings_list") & allowed
        return Core(
            node, min(_cpu_list(folder / "cache/index3/shared_cpu_list"), default=0), (*sorted(siblings | {cpu}),)
        )

    return sorted({*map(core_of, allowed)})


def cores_to_pin(threads: int, pin: bool | None) -> list[Core]:
    """One for each thread, or none if the system is to place them.

    A pinned thread cannot leave a core that another process wants. So unless `pin` says otherwise, threads are pinned
    only if they fill their cores, and those were set aside for this process or lie on several nodes. A CPU quota sets
    no cores aside: containers that pinned under one would all choose the same.
    """
    cores = allowed_cores()
    cpus = {cpu for core in cores for cpu in core.cpus}
    if pin is None:
        its_own = cpus < _cpu_list(CPUS / "online") or len({core.node for core in cores}) > 1
        pin = its_own and max(2, len(cores)) <= threads <= usable_cores()
    return [cores[thread * len(cores) // threads] for thread in range(threads)] if pin and cores else []


def nodes_to_interleave() -> list[int]:
    """Any thread may read any weight, so each node should hold a share. There are none if one node can run them all."""
    sizes = Counter(core.node for core in allowed_cores())
    return sorted(sizes) if len(sizes) > 1 and usable_cores() > max(sizes.values()) else []


def _cpu_list(path: Path) -> set[int]:
    """From the form 0-3,8."""
    try:
        runs = [[*map(int, run.split("-"))] for run in path.read_text().split(",")]
    except (OSError, ValueError):
        return set()
    return {cpu for run in runs for cpu in range(run[0], run[-1] + 1)}
