"""What must hold on this card, with this model, before the tuned path may serve.

Operations are compared one at a time on the same inputs. Over a whole model, 16-bit rounding grows by an amount that
depends on the weights, and no tolerance would both pass every sound model and catch a faulty kernel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels import reference
from tokenloom.kernels.comparing import TOLERANCES, check_sampling, require_close
from tokenloom.kernels.comparing import MismatchError as MismatchError
from tokenloom.kernels.cuda import graphs
from tokenloom.kernels.cuda.batch import DECODE_CHUNK, SPLIT, Batch
from tokenloom.kernels.cuda.tuned import Rows, Tuned
from tokenloom.kernels.ops import Attention
from tokenloom.kernels.packed import Matrix
from tokenloom.kernels.reference import RaggedBatch, ReferenceKernels
from tokenloom.kernels.sampling import SampledBatch, SamplingBatch, placeholder
from tokenloom.kernels.step import BLOCK, Chunk, Step

LENGTH = SPLIT + 8  # enough to need a second split
GRAPH_TOLERANCE = 0.1  # a replay should be exact, but cuBLAS is free to choose another algorithm in a capture
NAMES = {
    "embed": "the embedding",
    "overlay": "the spans' embeddings",
    "project": "a projection",
    "experts": "a layer of experts",
    "attend": "attention",
    "attend_latent": "latent attention",
    "convolve": "a convolution",
    "delta_rule": "the delta rule",
    "scan": "the selective scan",
    "normalize": "a norm",
    "add": "a residual sum",
    "multiply": "a gate",
    "clamp": "a clamp",
    "join": "a join of columns",
    "columns": "a choice of columns",
    "outputs": "the choice of output rows",
}


@dataclass(frozen=True)
class Probe:
    """A prompt that lives in the first blocks of the cache, and in its first state slot."""

    tokens: list[int]
    adapter: int

    def chunk(self, start: int, stop: int, saves: bool = True) -> Chunk:
        blocks = range(-(-len(self.tokens) // BLOCK))[::-1]
        state, saved = 0 if start else -1, [(stop, 0)] if saves else []
        return Chunk(0, self.tokens, start, stop, blocks, state=state, saves=saved, adapter=self.adapter)

    def steps(self) -> list[Step]:
        """Chunks that need each size of tile, within the first split and beyond it."""
        length = len(self.tokens)
        cuts = sorted({0, length // 8, length // 8 + 1, length - length // 128 - 1, length})
        return [Step([self.chunk(start, stop)]) for start, stop in pairwise(cuts)]


def _plain(x: Rows) -> Tensor:
    """As the reference would hold the rows. An addend stays where it is, so that the kernel that adds it is checked."""
    return x.values.float() if x.addend is None else x.values.float() + x.addend_scale * x.addend.float()


class Batches(NamedTuple):
    ours: Batch
    theirs: RaggedBatch


def _ours(argument: object) -> object:
    return argument.ours if isinstance(argument, Batches) else argument


def _theirs(argument: object) -> object:
    if isinstance(argument, Rows):
        return reference.Rows(_plain(argument), argument.adapters.numbers)
    return argument.theirs if isinstance(argument, Batches) else argument


def _poison(cache: Tensor, slots: Tensor) -> None:
    """Or an earlier run's keys could stand in. Four bytes of -1 are a scale of NaN."""
    cache[:, slots] = -1 if cache.dtype == torch.int8 else math.nan


class Comparison:
    """Operations that run on both paths, and go on with the tuned path's result."""

    def __init__(self, tuned: Tuned, reference: ReferenceKernels) -> None:
        self.tuned = tuned
        self.reference = reference
        self.tolerance = TOLERANCES[tuned.dtype]
        self.errors: dict[str, float] = {}  # the largest of each operation, as a share of its result

    def upload(self, step: Step) -> Batches:
        return Batches(self.tuned.upload(step), RaggedBatch(step, self.reference.device))

    def rows(self, batch: Batches, values: Tensor) -> Rows:
        return self.tuned.rows(batch.ours, values)

    def __getattr__(self, operation: str) -> Callable[..., Rows]:
        return partial(self._compare, operation)

    def _compare(self, operation: str, *arguments: Any, states: Tensor | None = None, **options: Any) -> Rows:
        theirs, their_options = [*map(_theirs, arguments)], {name: _theirs(value) for name, value in options.items()}
        if states is not None:
            theirs[-1] = states
        got: Rows = getattr(self.tuned, operation)(*map(_ours, arguments), **options)
        expected = getattr(self.reference, operation)(*theirs, **their_options)
        error = require_close(NAMES[operation], _plain(got), expected.values, self.tolerance)
        self.errors[operation] = max(error, self.errors.get(operation, 0))
        return got

    def project(self, x: Rows, matrix: Matrix, **options: Any) -> Rows:
        if self.tuned.repeatable:
            self.tuned.try_cublas(matrix, graphs.BUCKETS)  # all of them, so that no setting changes an answer
        return self._compare("project", x, matrix, **options)

    def attend(self, batch: Batches, qkv: Rows, attention: Attention, cache: Tensor) -> Rows:
        if not attention.shares_cache:
            _poison(cache, batch.theirs.slots(attention.window))
        return self._compare("attend", batch, qkv, attention, cache)

    def attend_latent(self, batch: Batches, *arguments: Any) -> Rows:
        _poison(arguments[-1], batch.theirs.slots(0))
        return self._compare("attend_latent", batch, *arguments)

    def store(self, batch: Batches, kv: Rows, attention: Attention, cache: Tensor) -> Rows:
        slots = batch.theirs.slots(attention.window)
        self.reference.store(batch.theirs, reference.Rows(_plain(kv), kv.adapters.numbers), attention, cache)
        expected = reference.stored(cache, slots, attention)
        _poison(cache, slots)
        self.tuned.store(batch.ours, kv, attention, cache)
        require_close(
            "what is stored in the cache", reference.stored(cache, slots, attention), expected, self.tolerance
        )
        return kv

    def convolve(self, *arguments: Any) -> Rows:
        return self._compare_states("convolve", *arguments)

    def delta_rule(self, *arguments: Any) -> Rows:
        return self._compare_states("delta_rule", *arguments)

    def scan(self, *arguments: Any) -> Rows:
        return self._compare_states("scan", *arguments)

    def _compare_states(self, operation: str, *arguments: Any) -> Rows:
        states = arguments[-1][:1].clone()
        got = self._compare(operation, *arguments, states=states)
        require_close(f"the state of {NAMES[operation]}", arguments[-1][:1], states, self.tolerance)
        return got


def check_sampler(tuned: Tuned, reference: ReferenceKernels, width: int) -> None:
    def sample(logits: Tensor, size: int, sampling: SamplingBatch) -> SampledBatch:
        return tuned.sample(logits.to(reference.device), size, sampling)()

    picked = check_sampling(sample, width)
    following = tuned.upload(Step([Chunk(0, [placeholder(row)], 0, 1, [0]) for row in range(len(picked))]))
    if following.tokens.tolist() != picked:
        raise MismatchError("the next step does not get the tokens that the sampler picked")


def check_graphs(captured: graphs.Graphs, probe: Probe) -> None:
    """Each graph was captured with one row, and now gets a mixed step, which gives each of its kernels work."""
    # The probe ends in block 0. A second sequence gets that block, so that no two rows race to write one slot.
    before = (len(probe.tokens) - 1) // BLOCK * BLOCK
    for capacity in captured.capacities:
        decodes = [Chunk(1, probe.tokens, 0, 1, [0])] if before and capacity.sequences > 1 else []
        length = min(capacity.rows - len(decodes), before or len(probe.tokens), DECODE_CHUNK + 1)
        step = Step([*decodes, probe.chunk(0, length)])
        got = captured.trial(step, capacity)
        require_close(f"the graph for {capacity.rows} rows", got, captured.launch(step, capacity), GRAPH_TOLERANCE)
