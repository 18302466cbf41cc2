"""A step on the device: its forward pass and its sampling are launched, and its tokens are collected later."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenloom.engine.scheduler import Batch
from tokenloom.engine.sequence import Sequence
from tokenloom.kernels.ops import DeviceArray, Floats
from tokenloom.kernels.sampling import PendingSamples
from tokenloom.models.model import EngineModel
from tokenloom.sampling.sampler import SamplingBuilder


@dataclass(slots=True)
class Launched:
    batch: Batch
    sampled: PendingSamples | None  # None if no row needs logits
    vectors: Floats | None = None  # of a model that pools: one for each chunk with outputs
    predictable: bool = True  # each chunk will be kept whole, so the next step can be planned before it is collected


class Runner:
    def __init__(self, model: EngineModel, vocabulary_size: int, fail: Callable[[Sequence, Exception], None]) -> None:
        self._model = model
        self._vocabulary_size = vocabulary_size
        self._fail = fail

    def forward(self, batch: Batch) -> DeviceArray:
        return self._model.extend([chunk for _, chunk in batch])  # [output rows, logit width]

    def sample(self, batch: Batch, logits: DeviceArray) -> Launched:
        """On a GPU the forward pass is still running, so constraints build their masks meanwhile."""
        if self._model.task != "generate":
            return Launched(batch, None, logits)
        sampling, rows, predictable = SamplingBuilder(), 0, True
        for sequence, chunk in batch:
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
        sampled = self._model.kernels.sample(logits, self._vocabulary_size, sampling.build()) if rows else None
        return Launched(batch, sampled, None, predictable)
