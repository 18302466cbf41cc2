"""Memory for weights, caches and activations, on huge pages where the system has them."""

import contextlib
import logging
import mmap
import os
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.kernels.cache import Bytes as Bytes
from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.native import GROUP
from tokenloom.kernels.cpu.placement import nodes_to_interleave

logger = logging.getLogger(__name__)

HUGE_PAGE = 2 << 20


def pages(shape: tuple[int, ...], dtype: type = np.uint8, huge: bool = True, sparse: int = 0) -> NDArray[Any]:
    """Zeros that cost nothing until they are touched.

    The last `sparse` entries along the second axis will be touched only here and there, so their pages are small.
    """
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(region, np.uint8)
    array: NDArray[Any] = memory[-memory.ctypes.data % HUGE_PAGE :][:size].view(dtype).reshape(shape)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NORMAL)
        for part in array[:, -sparse:] if sparse else ():
            start = part.ctypes.data - memory.ctypes.data
            region.madvise(mmap.MADV_NOHUGEPAGE, start - start % mmap.PAGESIZE, part.nbytes)
    if nodes := interleaved_nodes():
        _interleave(memory, nodes)
    return array


@cache
def interleaved_nodes() -> list[int]:
    """The NUMA nodes among which `pages` take turns. There are none if the system places them."""
    nodes = nodes_to_interleave() if native.library() else []
    if nodes and (error := _interleave(np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8), nodes)):
        notice = "Cannot spread memory over NUMA nodes %s, which may slow decoding: %s. A container needs CAP_SYS_NICE."
        logger.warning(notice, nodes, os.strerror(error))
        return []
    return nodes


def _interleave(memory: Bytes, nodes: list[int]) -> int:
    return int(native.library().tl_interleave(memory.ctypes.data, len(memory), *native.integers(nodes)))


def round_up(size: int, unit: int = GROUP) -> int:
    return -(-size // unit) * unit
