"""The real server over a device that is only a clock: python -m benchmarks.serving.stand_in_device MODEL PORT

Like a GPU, it runs what was launched in order, and does not hold the interpreter meanwhile. MODEL lends its tokenizer.
"""

import sys
import time
from collections.abc import Sequence

import numpy as np
from transformers import AutoTokenizer

from tokenloom.config import EngineConfig, ServerConfig
from tokenloom.kernels.cache import CacheLayout, CacheSize
from tokenloom.kernels.precision import Precision
from tokenloom.kernels.sampling import PendingSamples, SampledBatch, SamplingBatch
from tokenloom.kernels.step import Chunk, Step
from tokenloom.models.model import LoadedModel
from tokenloom.runtime.offer import Offer
from tokenloom.runtime.runtime import Runtime
from tokenloom.server.logs import configure_logging
from tokenloom.server.run import run_server
from tokenloom.tokenizer.foreign import adopt

STEP_SECONDS = 0.008


class StandInDevice:
    """Both the model and its kernels. Every step takes the same time, and picks tokens at random."""

    task, name, device_type, precision = "generate", "stand-in", "cpu", Precision("bfloat16", 2)
    context, token_bytes, cache_layout, rotary_switch, sparsity = 4096, 1, CacheLayout(token_bytes=1), None, 1
    paged = chunkable = asynchronous = True
    bidirectional = repeatable = False

    def __init__(self, width: int) -> None:
        self.kernels, self.width = self, width
        self._busy_until = 0.0
        self._random = np.random.default_rng(0)

    def cache_room(self, rows: int, outputs: int) -> int:
        return 2**20

    def allocate(self, size: CacheSize) -> None:
        pass

    def release(self, sequence: int) -> None:
        pass

    def extend(self, chunks: Sequence[Chunk]) -> Sequence[int]:
        step = Step(chunks)  # a real device needs this packing too
        self._busy_until = max(self._busy_until, time.perf_counter()) + STEP_SECONDS
        return step.outputs

    def sample(self, logits: Sequence[int], size: int, sampling: SamplingBatch) -> PendingSamples:
        rows, ready = len(logits), self._busy_until
        no_alternatives = np.zeros((rows, 0))
        sampled = SampledBatch(self._random.integers(size, size=rows), np.zeros(rows), no_alternatives, no_alternatives)

        def wait() -> SampledBatch:
            time.sleep(max(0, ready - time.perf_counter()))
            return sampled

        return wait


def main(model: str, port: str) -> None:
    def load() -> Runtime:
        tokenizer = AutoTokenizer.from_pretrained(model)
        loaded = LoadedModel(StandInDevice(len(tokenizer)), adopt(tokenizer), [tokenizer.eos_token_id])
        return Runtime(EngineConfig(model=model, max_running=256, step_tokens=4096), loaded)  # a GPU's defaults

    configure_logging("json")
    run_server(ServerConfig(port=int(port)), [Offer(model, EngineConfig(model=model), load)])


if __name__ == "__main__":
    main(*sys.argv[1:])
