"""What must hold on this card, with this model, before the tuned path may serve.

Operations are compared one at a time on the same inputs. Over a whole model, 16-bit rounding grows by an amount that
depends on the weights, and no tolerance would both pass every sound model and catch a faulty kernel.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.cuda.attention import SPLIT
from tokenloom.kernels.cuda.batch import Batch
from tokenloom.kernels.cuda.graphs import Graphs
from tokenloom.kernels.cuda.tuned import Residual, Tuned
from tokenloom.kernels.ops import Attention
from tokenloom.kernels.reference import Dense, RaggedBatch, ReferenceKernels
from tokenloom.kernels.step import BLOCK, Chunk, Draw, Step

LENGTH = SPLIT + 8  # enough to need a second split
# Of an error's norm to the result's. Pythia's scores are so large that even float32 attention is off by 0.1%.
TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 4e-2}
GRAPH_TOLERANCE = 0.1  # a replay should be exact, but cuBLAS is free to choose another algorithm in a capture


class MismatchError(Exception):
    """The tuned path computes something else than it should."""


def probe(tokens: list[int], cuts: Sequence[int]) -> list[Step]:
    """The tokens as steps that end at the cuts, in the first blocks of the cache."""
    blocks = range(-(-len(tokens) // BLOCK))[::-1]
    bounds = sorted({0, *cuts, len(tokens)})
    return [Step([Chunk(0, tokens, start, stop, blocks)]) for start, stop in pairwise(bounds)]


def _require(what: str, got: Tensor, expected: Tensor, tolerance: float) -> None:
    # What overflows in the reference too is the model's doing.
    finite = expected.isfinite().all(-1)
    got, expected = got[finite].double(), expected[finite].double()
    error, size = (got - expected).norm().item(), expected.norm().item()
    if not error <= tolerance * size:
        raise MismatchError(f"{what} is off by {error / (size or math.ulp(1)):.2%}, where {tolerance:.1%} is allowed")


def _plain(x: Any) -> Any:
    """A float32 copy, as the reference would hold the rows."""
    if isinstance(x, Residual):
        return x.total + (0 if x.addend is None else x.addend)
    return None if x is None else x.to(torch.float32, copy=True)


class Comparison:
    """Operations that run on both paths, and go on with the tuned path's result."""

    def __init__(self, tuned: Tuned, reference: ReferenceKernels) -> None:
        self.tuned = tuned
        self.reference = reference

    def _same(self, what: str, got: Any, expected: Tensor) -> Any:
        _require(what, _plain(got), expected, TOLERANCES[self.tuned.dtype])
        return got

    def batch(self, step: Step) -> tuple[Batch, RaggedBatch]:
        return self.tuned.batch(step), RaggedBatch(step, self.reference.device)

    def embed(self, batch: tuple[Batch, RaggedBatch], *tables: Any) -> Any:
        return self._same("the embedding", self.tuned.embed(batch[0], *tables), self.reference.embed(batch[1], *tables))

    def project(self, x: Any, matrix: Dense, *, residual: Any = None, **options: Any) -> Any:
        expected = self.reference.project(_plain(x), matrix, residual=_plain(residual), **options)
        return self._same("a projection", self.tuned.project(x, matrix, residual=residual, **options), expected)

    def attend(self, batch: tuple[Batch, RaggedBatch], qkv: Tensor, attention: Attention, cache: Tensor) -> Any:
        cache[:, batch[1].write] = math.nan  # or an earlier run's keys could stand in for missing ones
        got = self.tuned.attend(batch[0], qkv, attention, cache)
        return self._same("attention", got, self.reference.attend(batch[1], _plain(qkv), attention, cache))

    def outputs(self, batch: tuple[Batch, RaggedBatch], x: Any) -> Any:
        expected = self.reference.outputs(batch[1], _plain(x))
        return self._same("the choice of output rows", self.tuned.outputs(batch[0], x), expected)


def check_sampler(tuned: Tuned, reference: ReferenceKernels, width: int) -> None:
    random = np.random.default_rng(0)
    mask = random.integers(-(2**31), 2**31, -(-width // 32), np.int32)
    # A few tokens hold nearly all the weight, so that rounding cannot move a cut from one to the next.
    row = random.normal(size=width)
    row[random.permutation(width)[:12]] = np.linspace(24, 20, 12)[:width]
    edit = {"edit_ids": np.array([row.argmax()], np.int32), "edits": np.array([[1, 2, -1]], np.float32)}
    draws = [Draw(logprobs=3), Draw(0, logprobs=0), Draw(mask=mask), Draw(**edit)]  # type: ignore[arg-type]
    draws += [Draw(temperature=0.8, top_k=k, top_p=p, uniform=0.77) for k, p in ((0, 1), (4, 1), (0, 0.7))]
    logits = torch.tensor(row, dtype=torch.float32, device=reference.device).repeat(len(draws), 1)
    for got, expected in zip(tuned.sample(logits, width, draws), reference.sample(logits, width, draws), strict=True):
        tokens = [[pick.token, *(token for token, _ in pick.top)] for pick in (got, expected)]
        if tokens[0] != tokens[1] or not abs(got.logprob - expected.logprob) < 1e-3:
            raise MismatchError(f"the sampler gives {got} for {expected}")


def check_graphs(graphs: Graphs, tokens: list[int]) -> None:
    for size in graphs.sizes:
        (step,) = probe(tokens[-min(size, 3) :], ())
        got = graphs.replay(step, size)
        _require(f"the graph for {size} rows", got, graphs.launch(step, size), GRAPH_TOLERANCE)


def check_repeatable(run: Callable[[Step], Tensor], tokens: list[int]) -> None:
    whole, cut = (
        [run(step).clone() for step in probe(tokens, cuts)][-1] for cuts in ((), (len(tokens) // 4, len(tokens) - 1))
    )
    if not whole.view(torch.int32).equal(cut.view(torch.int32)):
        raise MismatchError("logits depend on how a prompt is split into steps")
