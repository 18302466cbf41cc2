"""The step loop: schedule, run the model, sample, emit."""

import logging

import torch

from tokenloom.engine.output import Output
from tokenloom.engine.scheduler import Batch, Policy, Scheduler
from tokenloom.engine.sequence import Sequence
from tokenloom.errors import GenerationError
from tokenloom.kernels.cache import CacheSize
from tokenloom.models.model import Model

logger = logging.getLogger(__name__)


class Engine:
    """Not thread-safe: the worker alone calls it. Other threads may read its counts."""

    def __init__(self, model: Model, vocabulary_size: int, policy: Policy) -> None:
        self.model = model
        self.vocabulary_size = vocabulary_size
        self.scheduler = Scheduler(policy)
        self.sequences: dict[int, Sequence] = {}
        self.preemptions = 0
        self.step_rows = 0  # in the latest step
        self._outputs: list[Output] = []
        model.allocate(CacheSize(policy.blocks, policy.blocks))

    @property
    def idle(self) -> bool:
        return not (self.sequences or self._outputs)

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        self.scheduler.waiting.append(sequence)
        if sequence.done:
            self._emit(sequence)

    def abort(self, sequence_id: int) -> None:
        """Drop a sequence, if it is still here."""
        if sequence := self.sequences.pop(sequence_id, None):
            self.scheduler.remove(sequence)
            self.model.release(sequence_id)

    @torch.inference_mode()
    def step(self) -> list[Output]:
        """Advance the scheduled sequences by one forward pass."""
        batch = self.scheduler.next_batch()
        self.step_rows = sum(chunk.stop - chunk.start for _, chunk in batch)
        while self.scheduler.preempted:
            self.model.release(self.scheduler.preempted.pop().id)
            self.preemptions += 1
        self._run_or_split(batch)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _run(self, batch: Batch) -> None:
        logits = self.model.extend([chunk for _, chunk in batch])  # [output rows, logit width]
        # On a GPU the pass is still running, so masks are built meanwhile.
        draws = [draw for sequence, chunk in batch for draw in sequence.draws(chunk)]
        picks = iter(self.model.kernels.sample(logits, self.vocabulary_size, draws) if draws else ())
        for sequence, chunk in batch:
            try:
                sequence.advance(chunk, [next(picks) for _ in range(chunk.outputs)])
                self._emit(sequence)
            except Exception as error:
                self._fail(sequence, error)

    def _run_or_split(self, batch: Batch) -> None:
        """Halve a step that fails, first by sequences and then by rows, until it runs or one request is to blame."""
        batch = [(sequence, chunk) for sequence, chunk in batch if sequence.blocks]  # less any just retracted
        if not batch:
            return
        try:
            self._run(batch)
            return
        except Exception as error:
            if len(batch) == 1:
                sequence, chunk = batch[0]
                rows = chunk.stop - chunk.start
                self.scheduler.retract(sequence)
                if 1 < rows <= sequence.chunk_limit and not isinstance(error, GenerationError):
                    sequence.chunk_limit = rows // 2
                else:
                    self._fail(sequence, error)
                return
        # Outside the handler, whose traceback would keep the failed step's memory alive.
        if self.model.kernels.device.type == "cuda":
            torch.cuda.empty_cache()
        self._run_or_split(batch[: len(batch) // 2])
        self._run_or_split(batch[len(batch) // 2 :])

    def _emit(self, sequence: Sequence) -> None:
        if output := sequence.take_output():
            self._outputs.append(output)
        if sequence.done:
            self.abort(sequence.id)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, GenerationError):
            logger.error("A request failed", exc_info=error)
            if self.model.kernels.device.type == "cuda":
                torch.cuda.synchronize()  # raises if the device is lost to every request, which ends the worker
            error = GenerationError(f"The model failed on this request ({type(error).__name__}).")
        self._outputs.append(Output(sequence.id, error=error))
        self.abort(sequence.id)
