"""The step loop: schedule, launch, collect."""

import logging
import time
from typing import TYPE_CHECKING, NamedTuple, cast

from tokenloom.engine.output import Output
from tokenloom.engine.policy import Policy
from tokenloom.engine.proposers.drafts import Drafter
from tokenloom.engine.proposers.network import NetworkProposer
from tokenloom.engine.proposers.prediction import MultiTokenPrediction
from tokenloom.engine.runner import GenerationRunner, Launched, PoolingRunner, Runner
from tokenloom.engine.scheduler import Batch, Scheduler
from tokenloom.engine.sequence import NO_LIMIT, Sequence
from tokenloom.errors import GenerationError, RequestError
from tokenloom.host import Activity
from tokenloom.kernels.step import Encoding
from tokenloom.models.model import EngineModel, PredictingModel
from tokenloom.weak import weakly

if TYPE_CHECKING:
    from tokenloom.engine.cache.disk.tier import DiskSettings

logger = logging.getLogger(__name__)

_STEPS_TO_REGROW = 8  # after this many steps with no failure, each halved chunk limit doubles


class Stats(NamedTuple):
    running: int
    cache_usage: float
    preemptions: int
    cache_queries: int  # in tokens, as are the rest
    cache_hits: int
    disk_hits: int
    drafted: int
    accepted: int


class Engine:
    """Not thread-safe: the worker alone calls it. Other threads may read its counts."""

    def __init__(
        self,
        model: EngineModel,
        vocabulary_size: int,
        policy: Policy,
        draft: NetworkProposer | None = None,
        predicts: bool = False,
    ) -> None:
        """A model that `predicts` drafts with its own head, in place of `draft`."""
        self.model = model
        self.scheduler = Scheduler(policy)
        self.sequences: dict[int, Sequence] = {}
        self.preemptions = 0
        self.step_rows = 0  # in the latest step
        self._runner: Runner = (
            GenerationRunner(self.scheduler, weakly(self._fail), model.kernels, vocabulary_size)
            if model.task == "generate"
            else PoolingRunner(self.scheduler, weakly(self._fail))
        )
        if predicts:
            draft = MultiTokenPrediction(cast(PredictingModel, model), self.scheduler.cache, vocabulary_size)
        self._drafter = Drafter(self.scheduler, draft) if policy.can_verify_drafts else None
        self._draft_model = draft
        self._in_flight: Launched | None = None
        self._outputs: list[Output] = []
        self._limited: dict[Sequence, int] = {}  # those with a chunk limit, and the steps until it doubles
        self._caches = model.allocate(policy.cache)

    def keep_on_disk(self, settings: "DiskSettings") -> None:
        """Before any work comes."""
        from tokenloom.engine.cache.disk.tier import DiskTier

        scheduler, running = self.scheduler, self.scheduler.running
        scheduler.disk = DiskTier(
            settings,
            scheduler.cache,
            self.model.kernels,
            self._caches,
            lambda: bool(running) or Activity.is_generating(),
        )

    def close(self) -> None:
        """After the last step."""
        if disk := self.scheduler.disk:
            disk.close()

    @property
    def idle(self) -> bool:
        disk = self.scheduler.disk
        return not (self.sequences or self._outputs or self._in_flight or (disk and not disk.settled))

    @property
    def untouched_bytes(self) -> int:
        """Of its caches, that have never been used."""
        own = self.model.cache_layout.bytes_of(self.scheduler.cache.untouched)
        return own + (self._draft_model.untouched_bytes if self._draft_model else 0)

    def stats(self) -> Stats:
        scheduler, runner = self.scheduler, self._runner
        lookups = scheduler.cache_queries, scheduler.cache_hits, scheduler.disk_hits
        counts = self.preemptions, *lookups, runner.drafted, runner.accepted
        return Stats(len(scheduler.running), scheduler.cache.usage, *counts)

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        self.scheduler.add(sequence)
        if sequence.done and (output := sequence.take_output()):
            self._emit([output])

    def abort(self, sequence_id: int) -> None:
        """Drop a sequence, if it is still here."""
        if sequence := self.sequences.pop(sequence_id, None):
            self.scheduler.remove(sequence)
            self._limited.pop(sequence, None)
            self._release(sequence)

    def step(self) -> list[Output]:
        """Launch the next forward pass, collect the step before it, and launch the new step's sampling.

        So the device has work while the host reads tokens, and the sampler knows every token before them.
        """
        previous, self._in_flight = self._in_flight, None
        batch = self._schedule(previous is None) if previous is None or self._can_follow(previous) else []
        encoding, self.scheduler.encoding = self.scheduler.encoding, None
        self.step_rows = self.scheduler.step_rows if batch or encoding else 0
        if self._draft_model and (batch or encoding):
            self._begin_timing(self._draft_model, batch)
        began = time.perf_counter()
        self._in_flight = self._launch(batch, previous)
        if self._in_flight and not self.scheduler.policy.overlap:
            self._emit(self._in_flight.collect())
            self._in_flight = None
        if encoding:
            self._encode(*encoding)
        if self._draft_model:
            self._draft_model.costs.note_step(time.perf_counter() - began)
        if disk := self.scheduler.disk:
            disk.after_step(idle=not (self.step_rows or previous or self._outputs))
        outputs, self._outputs = self._outputs, []
        return outputs

    def _begin_timing(self, network: NetworkProposer, batch: Batch) -> None:
        """Only a step that a network could have drafted for says what its drafts cost."""
        light = self.step_rows <= self.scheduler.policy.draft_rows
        drafted = sum(chunk.drafted for _, chunk in batch) if light else 0
        network.costs.begin_step(len(batch) if light and self.step_rows == len(batch) + drafted else 0, drafted)

    def _encode(self, sequence: Sequence, encoding: Encoding, tokens: int) -> None:
        try:
            encoding.advance(tokens)
        except Exception as error:
            if sequence.id in self.sequences:
                self._fail(sequence, error)

    def _can_follow(self, previous: Launched) -> bool:
        """A network drafts from the latest tokens, and where its drafts pay, they gain more than overlap does."""
        if not (previous.predictable and self._draft_model):
            return previous.predictable
        light = 2 * len(previous.batch) <= self.scheduler.policy.draft_rows
        return not (light and self._draft_model.would_draft([sequence for sequence, _ in previous.batch]))

    def _schedule(self, collected: bool) -> Batch:
        scheduler = self.scheduler
        if self._limited:
            self._regrow_limits()
        batch = scheduler.next_batch()
        while scheduler.preempted:
            self._release(scheduler.preempted.pop())
            self.preemptions += 1
        if self._drafter:
            scheduler.step_rows += self._drafter.add_drafts(batch, collected)
        return batch

    def _launch(self, batch: Batch, previous: Launched | None = None) -> Launched | None:
        """A step that fails is halved, first by sequences and then by rows, until it runs or one is to blame."""
        result = failure = None
        try:
            result = self.model.extend([chunk for _, chunk in batch]) if batch else None
        except Exception as error:
            failure = self._blame(batch, error)
        if previous:
            self._emit(previous.collect())
        if result is not None:
            try:
                return self._runner.launch(batch, result)
            except Exception as error:
                failure = self._blame(batch, error)
        # Outside the handlers, whose tracebacks would keep the failed step's memory alive.
        del result
        if batch:
            self._recover(batch, failure)
        return None

    @staticmethod
    def _blame(batch: Batch, error: Exception) -> Exception | None:
        return error if len(batch) == 1 else None

    def _recover(self, batch: Batch, failure: Exception | None) -> None:
        self.model.kernels.recover()
        if failure is None:
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                for sequence, chunk in half:
                    if chunk.cancelled:
                        self.scheduler.retract(sequence, chunk)
                if launched := self._launch([(sequence, chunk) for sequence, chunk in half if not chunk.cancelled]):
                    self._emit(launched.collect())
            return
        ((sequence, chunk),) = batch
        rows, wanted = chunk.stop - chunk.start, not chunk.cancelled
        self.scheduler.retract(sequence, chunk)
        if wanted and 1 < rows <= sequence.chunk_limit and not isinstance(failure, GenerationError):
            sequence.chunk_limit, self._limited[sequence] = rows // 2, _STEPS_TO_REGROW
        elif wanted:
            self._fail(sequence, failure)

    def _regrow_limits(self) -> None:
        policy = self.scheduler.policy
        for sequence in list(self._limited):
            self._limited[sequence] -= sequence in self.scheduler.running
            if not self._limited[sequence]:
                sequence.chunk_limit, self._limited[sequence] = 2 * sequence.chunk_limit, _STEPS_TO_REGROW
            if sequence.chunk_limit >= max(policy.step_tokens, policy.lone_tokens):
                sequence.chunk_limit = NO_LIMIT
                del self._limited[sequence]

    def _emit(self, outputs: list[Output]) -> None:
        self._outputs += outputs
        for output in outputs:
            if output.finish:
                self.abort(output.id)

    def _release(self, sequence: Sequence) -> None:
        self.model.release(sequence.id)
        if self._drafter:
            self._drafter.release(sequence)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, GenerationError | RequestError):
            logger.error("A request failed", exc_info=error)
            self.model.kernels.recover()  # raises if the device is lost, which ends the worker
            error = GenerationError(f"The model failed on this request ({type(error).__name__}).")
        self._outputs.append(Output(sequence.id, error=error))
        self.abort(sequence.id)
