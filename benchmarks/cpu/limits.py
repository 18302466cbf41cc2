"""This machine's read bandwidth and arithmetic rate, on all usable cores."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from tokenloom.host import usable_cores
from tokenloom.kernels.cpu.memory import pages


@cache
def _probe() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
        subprocess.run(["cc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", built], check=True)
        probe = ctypes.CDLL(built)
    probe.read_memory.restype, probe.read_memory.argtypes = (
        ctypes.c_double,
        [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int],
    )
    probe.multiply.restype, probe.multiply.argtypes = ctypes.c_double, [ctypes.c_long]
    return probe


def _rate(work: Callable[[int], float]) -> float:
    rates, cores = [], usable_cores()
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(5):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(cores))) / (time.perf_counter() - start))
    return max(rates)


def read_bandwidth(size: int) -> float:
    """Bytes a second, over as much memory as a model's weights take, by the best of several ways to read it."""
    memory, share, read = pages((size,)), size // usable_cores() // 4096 * 4096, _probe().read_memory
    memory.fill(1)
    passes = 1 + 2**31 // size

    def rate(streams: int) -> float:
        return _rate(lambda core: sum(read(memory.ctypes.data + core * share, share, streams) for _ in range(passes)))

    return max(map(rate, (1, 2, 4, 8)))


def flops() -> float:
    multiply = _probe().multiply
    return _rate(lambda core: multiply(50_000_000))
