"""What each kind of work adds to a step: what it does with the forward pass, and how it reads the result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from tokenloom.engine.cache.allocation import ScheduledChunk
from tokenloom.engine.generation import Generation, GenerationBatch
from tokenloom.engine.output import Output
from tokenloom.engine.pooling import Pooling
from tokenloom.engine.scheduler import Batch, Scheduler
from tokenloom.engine.sequence import Sequence
from tokenloom.errors import GenerationError
from tokenloom.kernels.ops import AnyKernels, DeviceArray, Floats
from tokenloom.kernels.sampling import PendingSamples
from tokenloom.sampling.sampler import SamplingBuilder

Fail = Callable[[Sequence, Exception], None]  # ends one sequence with an error


@dataclass(slots=True)
class Launched:
    batch: Batch
    collect: Callable[[], list[Output]]  # waits for the device, and gives what is new
    predictable: bool = True  # each chunk will be kept whole, so the next step can be planned before it is collected


class Runner(ABC):
    """A model has one task, so all of a runner's sequences are of its own kind."""

    def __init__(self, scheduler: Scheduler, fail: Fail) -> None:
        self._scheduler = scheduler
        self._fail = fail
        self.drafted = self.accepted = 0  # speculative tokens

    @abstractmethod
    def launch(self, batch: Batch, result: DeviceArray) -> Launched:
        """Go on from the result of the batch's forward pass, which on a GPU is still running."""


class PoolingRunner(Runner):
    def launch(self, batch: Batch, result: DeviceArray) -> Launched:
        return Launched(batch, partial(self._collect, batch, result))

    def _collect(self, batch: Batch, vectors: Floats) -> list[Output]:
        """There is a vector for each chunk that has outputs."""
        cache, rows, outputs = self._scheduler.cache, iter(vectors), []
        for sequence, chunk in cast("list[tuple[Pooling, ScheduledChunk]]", batch):
            cache.commit(sequence.allocation, chunk, chunk.stop)
            try:
                if chunk.outputs:
                    sequence.finish(next(rows))
            except GenerationError as error:
                cache.invalidate_from(sequence.allocation, 0)
                self._fail(sequence, error)
            if output := sequence.take_output():
                outputs.append(output)
        return outputs


class GenerationRunner(Runner):
    def __init__(self, scheduler: Scheduler, fail: Fail, kernels: AnyKernels, vocabulary_size: int) -> None:
        super().__init__(scheduler, fail)
        self._kernels = kernels
        self._vocabulary_size = vocabulary_size

    def launch(self, batch: Batch, result: DeviceArray) -> Launched:
        """Constraints build their masks here, while the device works."""
        sampling, rows, predictable = SamplingBuilder(), 0, True
        for sequence, chunk in cast("GenerationBatch", batch):
            rows += chunk.outputs
            chunk.last_row = rows - 1
            if chunk.drafted or sequence.rewinds:
                predictable = False
            if chunk.outputs and not chunk.cancelled:
                try:
                    sequence.add_sampling_rows(chunk, sampling)
                    continue
                except Exception as error:
                    self._fail(sequence, error)
            sampling.skip(rows - sampling.rows)
        pending = self._kernels.sample(result, self._vocabulary_size, sampling.build()) if rows else None
        return Launched(batch, partial(self._collect, batch, pending), predictable)

    def _collect(self, batch: Batch, pending: PendingSamples | None) -> list[Output]:
        sampled = pending() if pending else None
        sampled_ids = sampled.tokens.tolist() if sampled else []
        scheduler, commit, outputs = self._scheduler, self._scheduler.cache.commit, []
        for sequence, chunk in cast("GenerationBatch", batch):
            if chunk.cancelled:
                continue
            allocation = sequence.allocation
            try:
                computed = sequence.advance(chunk, sampled_ids, sampled)
            except Exception as error:
                if isinstance(error, GenerationError):
                    scheduler.cache.invalidate_from(allocation, 0)  # the fault may lie in any of its blocks
                commit(allocation, chunk, allocation.computed)
                self._fail(sequence, error)
                continue
            commit(allocation, chunk, computed)
            if chunk.drafted:
                self.drafted += chunk.drafted
                self.accepted += max(0, computed - (chunk.stop - chunk.drafted))
            if (after := allocation.launched) and after.speculative_tokens and after.speculative_tokens[0] < 0:
                self._resolve(sequence, after, sampled_ids[chunk.last_row])
            if output := sequence.take_output():
                outputs.append(output)
            if scheduler.policy.rotary_switch and not sequence.done:
                scheduler.restart_if_rotated(sequence)
        return outputs

    def _resolve(self, sequence: Generation, chunk: ScheduledChunk, token: int) -> None:
        """Fill in the placeholder of a chunk in flight. A guide may have replaced the token that was sampled."""
        chunk.speculative_tokens = [token, *chunk.speculative_tokens[1:]] if chunk.drafted else (token,)
        if sequence.guide and sequence.tokens[chunk.start : chunk.start + 1] != [token]:
            self._scheduler.cache.cancel(sequence.allocation)
