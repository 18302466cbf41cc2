"""The kernels that serve on a GPU: the tuned path once it has passed its checks, and the reference otherwise."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.kernels.cache import Bytes, CacheSize, CacheSpec, KeysAndValues, LayerCache
from tokenloom.kernels.cuda.card import Card, CardKernels
from tokenloom.kernels.ops import HOST_CACHE_SHARE
from tokenloom.kernels.packed import Matrix
from tokenloom.kernels.quantize import quantize_int4, quantize_int8
from tokenloom.kernels.sampling import PendingSamples, SamplingBatch, SamplingRow, placeholder
from tokenloom.kernels.step import BLOCK, Step
from tokenloom.kernels.weights import Linear

if TYPE_CHECKING:
    from tokenloom.kernels.cuda.graphs import Graphs

logger = logging.getLogger(__name__)

# What graphs are captured for, unless --max-running and --step-tokens say what a step may hold.
SEQUENCES, STEP_ROWS = 256, 4096
DRAFT_ROWS = 32  # a step of few sequences may still want logits for this many rows

Forward = Callable[[Any], Any]


class CudaKernels:
    """Both paths read the same weights and caches, so changing from one to the other moves nothing."""

    def __init__(self, card: Card, dtype: torch.dtype, config: EngineConfig, context: int) -> None:
        self._reference = CardKernels(card, dtype)
        self._ops: Any = self._reference
        self.name = "triton"
        self.repeatable = config.deterministic
        self.asynchronous = True  # also on the reference, since the engine may have asked before the check fails
        self.device = card.device
        self.dtype = dtype
        self.device_type, self.precision = self._reference.device_type, self._reference.precision
        self._card = card
        self._config = config
        self._context = context
        self._sequences = max(DRAFT_ROWS, config.max_running or SEQUENCES)
        self._rows = max(self._sequences, min(config.step_tokens or STEP_ROWS, self._sequences * context))
        self._graphs: Graphs | None = None
        self._latest_samples: PendingSamples
        self._table_rows = context  # lowered to the shortest table's, so that any number below it is a token
        self._adapters = self._slots = self._cache_bytes = 0
        with self._or_reference():
            from tokenloom.kernels.cuda.tuned import Tuned  # torch brings Triton on Linux only

            self._ops = Tuned(card, dtype, config.deterministic)

    def __getattr__(self, operation: str) -> Any:
        """The operations of a forward pass are those of the path that serves."""
        return getattr(self._ops, operation)

    def to_device(self, values: NDArray[Any]) -> Tensor:
        return self._reference.to_device(values)

    def to_host(self, values: Tensor) -> NDArray[Any]:
        return self._reference.to_host(values)

    def recover(self) -> None:
        self._reference.recover()

    def pack(
        self, parts: Sequence[Linear], *, gated: bool = False, table: bool = False, precise: bool = False
    ) -> Matrix:
        if table:
            self._table_rows = min(self._table_rows, parts[0].weight.shape[0])
        self._adapters = max([self._adapters, *(number for part in parts for number in part.adapters)])
        with self._fitting_weights():
            return self._reference.pack(parts if precise else self._quantized(parts, table), gated=gated)

    def pack_experts(self, experts: Iterable[Sequence[Linear]], count: int, *, gated: bool = False) -> Matrix:
        with self._fitting_weights():
            return self._reference.pack_experts(map(self._quantized, experts), count, gated=gated)

    def _quantized(self, parts: Sequence[Linear], table: bool = False) -> Sequence[Linear]:
        """As on a CPU, a table gets twice the bits of the other weights."""
        kinds = {"int4": quantize_int8} if table else {"int4": quantize_int4, "int8": quantize_int8}
        if not (quantize := kinds.get(self._config.quantize or "")):
            return parts
        return [
            replace(part, weight=quantize(part.weight.to(self.device))) if isinstance(part.weight, Tensor) else part
            for part in parts
        ]

    def allocate(self, specs: Sequence[CacheSpec], size: CacheSize) -> Sequence[Tensor]:
        self._graphs = None  # they point into the last cache
        self._card.memory()
        with self._fitting("The cache does not fit", "Lower --cache-tokens or --gpu-memory-fraction."):
            caches = self._reference.allocate(specs, size)
        pools = [size.count(spec) * BLOCK for spec in specs if isinstance(spec, KeysAndValues)]
        self._slots, self._cache_bytes = min(pools, default=self._context), sum(cache.nbytes for cache in caches)
        return caches

    def read_cache(self, layer: LayerCache, places: Sequence[int]) -> Bytes:
        return self._reference.read_cache(layer, places)

    def write_cache(self, layer: LayerCache, places: Sequence[int], data: Bytes) -> None:
        self._reference.write_cache(layer, places, data)

    def free_memory(self) -> int:
        return self._reference.free_memory()

    def cache_room(self, rehearse: Callable[[], Tensor]) -> int:
        with self._fitting("The largest step does not fit", "Lower --step-tokens, or try a narrower --dtype."):
            logits = rehearse()
            # Penalties need room of their own, and only a sequence's last rows have them.
            sampling = [SamplingRow(length=int(row < self._sequences)) for row in range(len(logits))]
            self.sample(logits, logits.shape[1], SamplingBatch.of(sampling, history=[0]))()
            del logits
        memory = self._card.memory()
        room = self._card.room(memory) - (memory.peak - memory.held) + self._cache_bytes
        # The reference's attention needs more memory as sequences grow, which no rehearsal shows.
        return max(0, int(room * HOST_CACHE_SHARE) if self.name == "reference" else room)

    def compile(self, forward: Forward) -> Callable[[Step], Tensor]:
        if self.name == "triton":
            advice = "Lower --cache-tokens, --max-running, --step-tokens or --gpu-memory-fraction."
            with self._or_reference(), self._fitting("The CUDA graphs do not fit", advice):
                self._capture_and_check(forward)
                return partial(self._run, forward)
        return partial(self._run_reference, self._reference.compile(forward))

    def compile_drafting(self, forward: Forward) -> Callable[[Step], Tensor]:
        """A wrong draft costs only time, so nothing here has to repeat."""
        on_reference, captured = self._reference.compile(forward), None
        if self.name == "triton":
            with self._or_reference(), self._fitting("The CUDA graphs do not fit", "Lower --gpu-memory-fraction."):
                captured = self._capture_drafting(forward)

        def run(step: Step) -> Tensor:
            if self.name != "triton" or not captured:
                return on_reference(step)
            if capacity := captured.capacity(step):
                return captured.replay(step, capacity)
            logits: Tensor = forward(self._ops.upload(step)).settled()
            return logits[: len(step.outputs)].float()

        return run

    def _capture_drafting(self, forward: Forward) -> "Graphs":
        from tokenloom.kernels.cuda import check, graphs

        capacities, tuned = graphs.capacities(DRAFT_ROWS // 2, DRAFT_ROWS // 2, self._context), self._ops
        # What is learned of a shape here stands for the model's own matrices too.
        sizes = sorted({each.rows for each in graphs.capacities(self._rows, self._sequences, self._context)})
        probe = check.Probe([1 % self._table_rows, 0], self._adapters)
        steps = [Step([probe.chunk(start, start + 1)]) for start in range(2)]
        self._ops = check.Comparison(tuned, self._reference, sizes)
        width = [forward(self._ops.upload(step)).settled().shape[1] for step in steps][-1]
        self._ops = tuned
        return graphs.Graphs(lambda batch: forward(batch).settled(), width, tuned, capacities)

    def compile_stage(self, forward: Callable[..., Any], widths: Sequence[int]) -> Callable[..., Tensor]:
        """A stage's rows are many, so its launches cost little beside its work, and it gets no graph."""
        on_reference = self._reference.compile_stage(forward, widths)

        def run(step: Step, *inputs: Tensor) -> Tensor:
            if self.name != "triton":
                return on_reference(step, *inputs)
            batch = self._ops.upload(step)
            result: Tensor = forward(batch, *(self._ops.rows(batch, values) for values in inputs)).settled()
            return result.float()

        return run

    def check_stages(self, rehearse: Callable[[], object]) -> None:
        if self.name == "triton":
            from tokenloom.kernels.cuda.check import Comparison

            with self._or_reference():
                tuned, self._ops = self._ops, Comparison(self._ops, self._reference, [self._rows])
                rehearse()
                self._ops = tuned

    def sample(self, logits: Tensor, size: int, sampling: SamplingBatch) -> PendingSamples:
        sampled: PendingSamples = self._ops.sample(logits, size, sampling)
        self._latest_samples = sampled
        return sampled

    def _run_reference(self, run: Callable[[Step], Tensor], step: Step) -> Tensor:
        """The reference's tokens are on the host at once, so placeholders are filled in there."""
        for row, token in enumerate(step.tokens):
            if token < 0:
                step.tokens[row] = max(0, self._latest_samples().tokens.item(placeholder(token)))
        return run(step)

    def _run(self, forward: Forward, step: Step) -> Tensor:
        if self._graphs and (capacity := self._graphs.capacity(step)):
            return self._graphs.replay(step, capacity)
        logits: Tensor = forward(self._ops.upload(step)).settled()
        return logits[: len(step.outputs)].float()

    def _capture_and_check(self, forward: Forward) -> None:
        from tokenloom.kernels.cuda import check, graphs
        from tokenloom.kernels.cuda.tuned import Tiling

        capacities, tuned = graphs.capacities(self._rows, self._sequences, self._context), self._ops
        length = min(check.LENGTH, self._context, self._slots)
        probe = check.Probe([(37 * i + 1) % self._table_rows for i in range(length)], self._adapters)
        self._ops = check.Comparison(tuned, self._reference, sorted({each.rows for each in capacities}))
        width = [self._run(forward, step).shape[1] for step in probe.steps()][-1]
        self._ops = tuned
        check.check_sampler(tuned, self._reference, width)

        def repeats() -> bool:
            crowd = probe.crowd(capacities[-1].rows, self._sequences)
            return check.repeats(partial(self._run, forward), probe.steps(), crowd)

        if self.repeatable:
            for one_product_tile, one_attention_tile in product((False, True), repeat=2):
                tuned.tiling = Tiling(one_attention_tile, one_product_tile)
                if repeats():
                    break
            if any(tuned.tiling):
                logger.warning("On this card, answers repeat only with one tile for every step: %s.", tuned.tiling)
        self._graphs = graphs.Graphs(lambda batch: forward(batch).settled(), width, tuned, capacities)
        check.check_graphs(self._graphs, probe)
        if self.repeatable and not repeats():
            raise check.MismatchError("logits depend on how a prompt is split into steps")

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

    def _fitting_weights(self) -> Any:
        return self._fitting("The weights do not fit", "Try --quantize int4, a narrower --dtype, or a smaller model.")

    @contextmanager
    def _fitting(self, problem: str, advice: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise StartupError(f"{problem} in the GPU's {self._card.memory().total / 1e9:.1f} GB. {advice}") from error
