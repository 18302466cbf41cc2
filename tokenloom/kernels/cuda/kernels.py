"""The kernels that serve on a GPU: the tuned path once it has passed its checks, and the reference otherwise."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.kernels.cuda.card import Card, CardKernels
from tokenloom.kernels.ops import HOST_CACHE_SHARE, Attention, Batch, Rows
from tokenloom.kernels.packed import Matrix as Dense
from tokenloom.kernels.step import BLOCK, Draw, Pick, Step

logger = logging.getLogger(__name__)

GRAPH_ROWS = 256  # unless --max-running says how many sequences a step may hold
DRAFT_ROWS = 32  # a step of few sequences may still have this many rows


class CudaKernels:
    """Both paths read the same weights and cache, so changing from one to the other moves nothing."""

    def __init__(self, card: Card, dtype: torch.dtype, config: EngineConfig, context: int) -> None:
        self.name = "triton"
        self.repeatable = config.deterministic
        self.device = card.device
        self.dtype = dtype
        self._card = card
        self._config = config
        self._context = context
        self._rows = max(DRAFT_ROWS, config.max_running or GRAPH_ROWS)
        self._reference = CardKernels(card, dtype)
        self._ops: Any = self._reference
        self._graphs: Any = None
        self._table_rows = context  # lowered to the shortest table's, so that any number below it is a token
        self._slots = self._cache_bytes = 0
        with self._or_reference():
            from tokenloom.kernels.cuda.tuned import Tuned  # torch brings Triton on Linux only

            self._ops = Tuned(card, dtype, config.deterministic)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, table: bool = False) -> Dense:
        if table:
            self._table_rows = min(self._table_rows, len(weight))
        with self._fitting("The weights do not fit", "Try a narrower --dtype, or a smaller model."):
            return self._reference.pack(weight, bias, gated=gated)

    def allocate(self, layers: int, kv_heads: int, head_size: int, blocks: int) -> Sequence[Tensor]:
        self._graphs = None  # they point into the last cache
        self._card.memory()
        with self._fitting("The cache does not fit", "Lower --cache-tokens or --gpu-memory-fraction."):
            caches = self._reference.allocate(layers, kv_heads, head_size, blocks)
        self._slots, self._cache_bytes = blocks * BLOCK, sum(cache.nbytes for cache in caches)
        return caches

    def free_memory(self) -> int:
        return self._reference.free_memory()

    def cache_room(self, rehearse: Callable[[], Any]) -> int:
        with self._fitting("The largest step does not fit", "Lower --step-tokens, or try a narrower --dtype."):
            logits = rehearse()[: self._rows]
            self.sample(logits, logits.shape[1], [Draw()] * len(logits))
            del logits
        memory = self._card.memory()
        room = self._card.room(memory) - (memory.peak - memory.held) + self._cache_bytes
        # The reference's attention needs more memory as sequences grow, which no rehearsal shows.
        return max(0, int(room * HOST_CACHE_SHARE) if self.name == "reference" else room)

    def compile(self, forward: Callable[[Batch], Rows]) -> Callable[[Step], Tensor]:
        def run(step: Step) -> Tensor:
            size = self._graphs.bucket(step)
            logits: Tensor = self._graphs.replay(step, size) if size else forward(self._ops.batch(step)).float()
            return logits

        if self.name == "triton":
            advice = "Lower --cache-tokens, --max-running or --gpu-memory-fraction."
            with self._or_reference(), self._fitting("The CUDA graphs do not fit", advice):
                self._capture_and_check(forward, run)
                return run
        return self._reference.compile(forward)

    def _capture_and_check(self, forward: Callable[[Batch], Rows], run: Callable[[Step], Tensor]) -> None:
        from tokenloom.kernels.cuda import check
        from tokenloom.kernels.cuda.graphs import Graphs

        length = min(check.LENGTH, self._context, self._slots)
        tokens = [(37 * i + 1) % self._table_rows for i in range(length)]
        tuned, self._ops = self._ops, check.Comparison(self._ops, self._reference)
        # Long chunks and single rows, within the first split and beyond it.
        for step in check.probe(tokens, (length // 4, length // 4 + 1, length - 1)):
            width = forward(self._ops.batch(step)).shape[1]
        self._ops = tuned
        check.check_sampler(tuned, self._reference, width)
        self._graphs = Graphs(forward, self._card, tuned.heights[0], self._rows, self._context)
        check.check_graphs(self._graphs, tokens)
        if self.repeatable:
            check.check_repeatable(run, tokens)

    @contextmanager
    def _or_reference(self) -> Iterator[None]:
        try:
            yield
        except StartupError:
            raise
        except Exception as error:  # Triton's compiler, its launcher and CUDA each raise their own kinds
            lines = str(error).strip().splitlines() or [""]
            cause = f"{type(error).__name__}: {lines[0][:300].rstrip('.')}"
            problem = f"The tuned GPU kernels failed their start-up check ({cause})"
            if self._config.deterministic or self._config.kernels == "triton":
                option = "--deterministic" if self._config.deterministic else "--kernels triton"
                raise StartupError(f"{problem}, and {option} needs them.") from error
            try:
                self._card.memory()
            except RuntimeError:
                raise StartupError(f"{problem} and left the GPU unusable. Give --kernels reference.") from error
            logger.error("%s. SERVING ON THE TORCH REFERENCE, WHICH IS MUCH SLOWER.", problem, exc_info=error)
            self.name, self._ops, self._graphs = self._reference.name, self._reference, None

    @contextmanager
    def _fitting(self, problem: str, advice: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise StartupError(f"{problem} in the GPU's {self._card.memory().total / 1e9:.1f} GB. {advice}") from error

    def embed(self, batch: Batch, tokens: Dense, positions: Dense | None) -> Rows:
        return self._ops.embed(batch, tokens, positions)

    def project(self, x: Rows, matrix: Dense, **options: Any) -> Rows:
        return self._ops.project(x, matrix, **options)

    def attend(self, batch: Batch, qkv: Rows, attention: Attention, cache: Tensor) -> Rows:
        return self._ops.attend(batch, qkv, attention, cache)

    def outputs(self, batch: Batch, x: Rows) -> Rows:
        return self._ops.outputs(batch, x)

    def sample(self, logits: Tensor, size: int, draws: Sequence[Draw]) -> list[Pick]:
        picks: list[Pick] = self._ops.sample(logits, size, draws)
        return picks
