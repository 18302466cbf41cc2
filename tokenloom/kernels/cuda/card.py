"""Every call into CUDA itself, so that the rest can run on a CPU in Triton's interpreter."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels.reference import ReferenceKernels

MARGIN = 512 * 2**20  # left free whatever the fraction: the driver and cuBLAS allocate outside torch

# Models of one program may load and step on several threads. A wait for the whole card would spoil another's capture,
# and cuBLAS's settings are the whole process's.
_ALONE = threading.RLock()


class Memory(NamedTuple):
    free: int
    total: int
    held: int  # by torch, in this process
    peak: int  # the most held since the last reading


class Card:
    def __init__(self, device: torch.device, fraction: float) -> None:
        self.device = device
        self.fraction = fraction

    def name(self) -> str:
        return f"{torch.cuda.get_device_name(self.device)}, CUDA {torch.version.cuda}"

    def is_hopper(self) -> bool:
        return torch.cuda.get_device_capability(self.device)[0] == 9

    def memory(self) -> Memory:
        """Wait for the card, and hand back what torch keeps unused. Raises if the card is lost."""
        with _ALONE:
            torch.cuda.synchronize(self.device)
            peak = torch.cuda.max_memory_reserved(self.device)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
            return Memory(*torch.cuda.mem_get_info(self.device), torch.cuda.memory_reserved(self.device), peak)

    def room(self, memory: Memory) -> int:
        return min(memory.free - MARGIN, int(self.fraction * memory.total) - memory.held)

    def capture(self, passes: Iterable[Callable[[], object]]) -> list[Callable[[], object]]:
        """A graph of each pass. They share their working memory, so the largest should come first."""
        pool, stream = torch.cuda.graph_pool_handle(), _capture_stream()
        replays: list[Callable[[], object]] = []
        gc.collect()  # a capture fails if a dead model's graphs are collected in the middle of it
        # When a capture fails, torch.cuda.graph leaves its stream current. This puts the old one back.
        with _ALONE, torch.cuda.stream(stream):
            torch.cuda.synchronize()
            for run in passes:
                run()  # kernels load, and cuBLAS makes its workspace, neither of which may happen in a capture
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    run()
                replays.append(graph.replay)
            torch.cuda.synchronize()
        return replays

    def upload(self, arrays: Sequence[NDArray[Any]], into: Tensor | None = None) -> list[Tensor]:
        """Send arrays in one transfer that the host does not wait for. Each arrives as flat int32 words."""
        # An empty tensor would reach a kernel as a null pointer.
        words = [array.reshape(-1).view(np.int32) if array.size else np.zeros(1, np.int32) for array in arrays]
        # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
        *starts, size = accumulate((-(-len(each) // 4) * 4 for each in words), initial=0)
        # torch pools pinned buffers, and lends one again only when its transfer is over.
        host = torch.empty(size, dtype=torch.int32, pin_memory=self.device.type == "cuda")
        staged = host.numpy()
        for start, each in zip(starts, words, strict=True):
            staged[start : start + len(each)] = each
        sent = torch.empty(size, dtype=torch.int32, device=self.device) if into is None else into[:size]
        sent.copy_(host, non_blocking=True)
        return [sent[start : start + len(each)] for start, each in zip(starts, words, strict=True)]

    def download(self, words: Tensor) -> Callable[[], NDArray[np.int32]]:
        """Start a transfer to the host. The function waits for it, and for nothing that was launched after it."""
        host = torch.empty(words.shape, dtype=words.dtype, pin_memory=self.device.type == "cuda")
        host.copy_(words, non_blocking=True)
        arrived = torch.cuda.Event()
        arrived.record()

        def wait() -> NDArray[np.int32]:
            arrived.synchronize()
            return host.numpy().copy()  # so that the pinned buffer goes back to its pool

        return wait

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, split: bool) -> Tensor:
        """On cuBLAS, which may `split` sums as it likes."""
        with _ALONE, nullcontext() if split else self.unsplit_sums():
            return functional.linear(x, weight, bias)

    @contextmanager
    def unsplit_sums(self) -> Iterator[None]:
        """Have torch multiply with cuBLASLt, and forbid that to split a sum. Both settings are the whole process's."""
        matmul, library = torch.backends.cuda.matmul, torch.backends.cuda.preferred_blas_library()
        names = [f"allow_{kind}_reduced_precision_reduction" for kind in ("bf16", "fp16")]
        before = {name: (getattr(matmul, name), getattr(matmul, f"{name}_split_k")) for name in names}
        torch.backends.cuda.preferred_blas_library("cublaslt")
        try:
            for name in names:
                setattr(matmul, name, (False, False))
            yield
        finally:
            for name, allowed in before.items():
                setattr(matmul, name, allowed)
            torch.backends.cuda.preferred_blas_library(library)


@cache
def _capture_stream() -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has met, so a new stream for each load would leak."""
    return torch.cuda.Stream()


class CardKernels(ReferenceKernels):
    """The reference, kept within its share of a card."""

    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        super().__init__(card.device, dtype)
        self.card = card

    def free_memory(self) -> int:
        return max(0, self.card.room(self.card.memory()))
