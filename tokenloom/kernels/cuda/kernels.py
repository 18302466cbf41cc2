"""The kernels that serve on a GPU: the tuned path once it has passed its checks, and the reference otherwise."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.kernels.cache import Bytes, CacheSize, CacheSpec, KeysAndValues, LayerCache
from tokenloom.kernels.cuda.batch import Capacity
from tokenloom.kernels.cuda.card import Card, CardKernels
from tokenloom.kernels.ops import HOST_CACHE_SHARE
from tokenloom.kernels.packed import Matrix
from tokenloom.kernels.quantize import quantize_int4, quantize_int8
from tokenloom.kernels.sampling import PendingSamples, SamplingBatch, SamplingRow, placeholder
from tokenloom.kernels.step import BLOCK, Step
from tokenloom.kernels.weights import Linear

if TYPE_CHECKING:
    from tokenloom.kernels.cuda.check import Probe
    from tokenloom.kernels.cuda.graphs import Graphs

logger = logging.getLogger(__name__)

# What graphs are captured for, unless --max-running and --step-tokens say what a step may hold.
SEQUENCES, STEP_ROWS = 256, 4096
DRAFT_ROWS = 32  # a step of few sequences may still want logits for this many rows
_SMALLER_WEIGHTS = "Try --quantize int4, a narrower --dtype, or a smaller model."

Forward = Callable[[Any], Any]


@dataclass
class Findings:
    """What a start has learned of the tuned path on this card."""

    errors: dict[str, float] = field(default_factory=dict)  # the largest of each operation, against the reference
    failures: list[str] = field(default_factory=list)  # of each way that did not repeat
    way: str = ""  # the one that did
    positions: int = 0  # how far the proof reached
    graphs: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        worst = max(self.errors, key=self.errors.__getitem__)
        proof = f"Answers repeat with {self.way}, proved up to position {self.positions:,}. " if self.way else ""
        return (
            f"{proof}The largest error against the reference is {self.errors[worst]:.2%}, in {worst}. "
            f"{self.graphs} graphs. {', '.join(f'{phase} {took:.1f} s' for phase, took in self.seconds.items())}."
        )


class CudaKernels:
    """Both paths read the same weights and caches, so changing from one to the other moves nothing."""

    def __init__(self, card: Card, dtype: torch.dtype, config: EngineConfig, context: int) -> None:
        self._reference = CardKernels(card, dtype)
        self._ops: Any = self._reference
        self.name = "triton"
        self.repeatable = config.deterministic is not False
        self.findings = Findings()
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
        self._adapters = self._slots = self._cache_bytes = self._checked_length = self._width = 0
        self._rehearsing = False
        self.weight_bytes = 0
        self._room: int | None = None  # for the weights
        with self._or_reference():
            from tokenloom.kernels.cuda.tuned import Tuned  # torch brings Triton on Linux only

            self._ops = Tuned(card, dtype, self.repeatable)

    def __getattr__(self, operation: str) -> Any:
        """The operations of a forward pass are those of the path that serves."""
        return getattr(self._ops, operation)

    @property
    def arithmetic(self) -> str:
        """All that decides the bits in a cache, beside the model and its settings. It is known after `compile`."""
        libraries = f"{self.name} on {self._card.name()}, torch {torch.__version__}"
        if self.name != "triton":
            return libraries
        import triton

        order = f"{self._ops.way} {sorted(self._ops.cublas_trials.items())}" if self.repeatable else "any order"
        return f"{libraries}, Triton {triton.__version__}, {order}"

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
            return self._counted(self._reference.pack(parts if precise else self._quantized(parts, table), gated=gated))

    def pack_experts(self, experts: Iterable[Sequence[Linear]], count: int, *, gated: bool = False) -> Matrix:
        with self._fitting_weights():
            return self._counted(self._reference.pack_experts(map(self._quantized, experts), count, gated=gated))

    def _counted(self, matrix: Matrix) -> Matrix:
        """The check before a load goes by shapes and types. This one goes by what is really stored."""
        if self._room is None:
            self._room = self.free_memory() + matrix.nbytes
        self.weight_bytes += matrix.nbytes
        if self.weight_bytes > self._room:
            raise StartupError(
                f"The weights need more than the {self._room / 1e9:.1f} GB that the GPU has free within "
                f"--gpu-memory-fraction. {_SMALLER_WEIGHTS}"
            )
        return matrix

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
            self._rehearsing = True
            try:
                logits = rehearse()
            finally:
                self._rehearsing = False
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
        probe = check.Probe([1 % self._table_rows, 0], self._adapters)
        steps = [Step([probe.chunk(start, start + 1)]) for start in range(2)]
        self._ops = check.Comparison(tuned, self._reference)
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
                tuned, self._ops = self._ops, Comparison(self._ops, self._reference)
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
        return self._launch(forward, step)

    def _launch(self, forward: Forward, step: Step) -> Tensor:
        logits: Tensor = forward(self._ops.upload(step)).settled()
        return logits[: len(step.outputs)].float()

    def _capture_and_check(self, forward: Forward) -> None:
        from tokenloom.kernels.cuda import check, graphs

        capacities = graphs.capacities(self._rows, self._sequences, self._context)
        length = min(check.LENGTH, self._context, self._slots)
        probe = check.Probe([(37 * i + 1) % self._table_rows for i in range(length)], self._adapters)
        if length > self._checked_length:  # a rehearsal's cache may have held only a shorter probe
            with self._timed("Checking"):
                self._check(forward, probe)
        if self._rehearsing:  # which only measures memory, and the smaller graphs use that of the largest
            self._capture(forward, sorted({capacities[-1], max(capacities[::-1], key=lambda each: each.outputs)}))
            return
        if self.repeatable:
            self._prove(forward, probe, capacities)
        else:
            captured = self._capture(forward, capacities)
            with self._timed("Checking"):
                check.check_graphs(captured, probe)
        self.findings.graphs = len(capacities)
        logger.info("The GPU kernels passed their start-up check. %s", self.findings)

    def _check(self, forward: Forward, probe: "Probe") -> None:
        from tokenloom.kernels.cuda import check

        tuned, comparison = self._ops, check.Comparison(self._ops, self._reference)
        self._ops, self.findings.errors = comparison, comparison.errors
        try:
            self._width = [self._launch(forward, step).shape[1] for step in probe.steps()][-1]
        finally:
            self._ops = tuned
        check.check_sampler(tuned, self._reference, self._width)
        self._checked_length = len(probe.tokens)

    def _capture(self, forward: Forward, capacities: list[Capacity]) -> "Graphs":
        from tokenloom.kernels.cuda.graphs import Graphs

        with self._timed("Capturing"):
            self._graphs = Graphs(lambda batch: forward(batch).settled(), self._width, self._ops, capacities)
        return self._graphs

    def _prove(self, forward: Forward, probe: "Probe", capacities: list[Capacity]) -> None:
        """Settle on the fastest way in which answers repeat. Direct launches go first, since a capture is slow."""
        from tokenloom.kernels.cuda.check import check_graphs
        from tokenloom.kernels.cuda.proof import Proof, UnrepeatableError
        from tokenloom.kernels.cuda.tuned import WAYS

        launch, failures = partial(self._launch, forward), self.findings.failures
        try_cublas = any(trial.sizes for trial in self._ops.cublas_trials.values())
        ways = [way for way in WAYS if way.no_cublas or try_cublas]
        while ways:
            self._ops.way, self._graphs, captured = ways.pop(0), None, None
            try:
                with self._timed("Proving"):
                    proof = Proof(launch, probe, self._context, self._slots)
                    proof.check(launch, capacities[-1], "in a large step")
                captured = self._capture(forward, capacities)
                with self._timed("Proving"):
                    for each in capacities:
                        proof.check(partial(captured.trial, capacity=each), each, f"in the graph for {each.rows} rows")
            except UnrepeatableError as error:
                failures.append(f"With {self._ops.way}, {error}.")
                if captured and proof.holds(partial(captured.launch, capacity=each), each):
                    check_graphs(captured, probe)  # no other way would mend a graph that is plainly wrong
                    ways = [way for way in ways if way.no_cublas]  # only it can sum otherwise in a capture
                continue
            self.findings.way, self.findings.positions = str(self._ops.way), proof.positions
            if failures:
                logger.warning(
                    "On this card, answers repeat only with %s, which is slower. %s", self._ops.way, " ".join(failures)
                )
            return
        raise UnrepeatableError(f"no way repeats, which only --no-deterministic accepts. {failures[-1]}")

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began, seconds = time.monotonic(), self.findings.seconds
        try:
            yield
        finally:
            seconds[phase] = seconds.get(phase, 0) + time.monotonic() - began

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
            self.repeatable = False

    def _fitting_weights(self) -> Any:
        return self._fitting("The weights do not fit", _SMALLER_WEIGHTS)

    @contextmanager
    def _fitting(self, problem: str, advice: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise StartupError(f"{problem} in the GPU's {self._card.memory().total / 1e9:.1f} GB. {advice}") from error
