"""A decoder on the C kernels, reduced to its programs: all that serving it takes, and nothing that needs torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.kernels.cache import CacheLayout, CacheSize, CacheSpec, LayerCache
from tokenloom.kernels.cpu import CpuKernels
from tokenloom.kernels.cpu.image import Image
from tokenloom.kernels.ops import Floats
from tokenloom.kernels.step import Chunk, Step
from tokenloom.models.model import Task


@dataclass(eq=False, kw_only=True)
class TracedDecoder:
    kernels: CpuKernels
    image: Image
    cache_specs: Sequence[CacheSpec]
    cache_layout: CacheLayout
    token_bytes: int
    width: int
    context: int
    rotary_switch: int | None
    sparsity: int
    bidirectional: bool
    task: Task = "generate"
    paged: bool = True
    chunkable: bool = True

    def cache_room(self, rows: int, outputs: int) -> int:
        return self.kernels.cache_room()

    def allocate(self, size: CacheSize) -> Sequence[LayerCache]:
        caches = self.kernels.allocate(self.cache_specs, size)
        self._run, *self._drafting = self.kernels.link(self.image, caches)
        return list(map(LayerCache, self.cache_specs, caches))

    def extend(self, chunks: Sequence[Chunk]) -> Floats:
        return self._run(Step(chunks))

    def predict(self, chunks: Sequence[Chunk]) -> Floats:
        return self._drafting[0](Step(chunks))

    def release(self, sequence: int) -> None:
        """Nothing to free: the cache manager owns this model's blocks and states."""
