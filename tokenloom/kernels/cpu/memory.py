"""Memory for weights, caches and activations, on huge pages where the system has them."""

import contextlib
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.kernels.cpu.native import GROUP

Bytes = NDArray[np.uint8]

HUGE_PAGE = 2 << 20


def pages(shape: tuple[int, ...], dtype: type = np.uint8, huge: bool = True) -> NDArray[Any]:
    """Zeros that cost nothing until they are touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NORMAL)
    memory = np.frombuffer(region, np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][:size].view(dtype).reshape(shape)


def round_up(size: int, unit: int = GROUP) -> int:
    return -(-size // unit) * unit
