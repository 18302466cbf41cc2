"""One operation at a time, on the kernels that would serve, against the reference in float32 on the CPU."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tokenloom.cli.selftest.cases import CASES, CONTEXT, HIDDEN, TABLE_ROWS, Case, Maker
from tokenloom.cli.selftest.report import Finding
from tokenloom.config import EngineConfig
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.choose import choose_kernels
from tokenloom.kernels.comparing import TOLERANCES, MismatchError, check_sampling, require_close
from tokenloom.kernels.ops import AnyKernels
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.kernels.sampling import SampledBatch, SamplingBatch
from tokenloom.kernels.step import BLOCK, Chunk, Span, Step

# Where a sequence is cut into steps: a two-way span, a decode, a long chunk, then a draft and a decode.
CUTS = (0, 40, 41, 595, 599, 600)
_NEIGHBOUR = 21  # rows of another sequence, ahead of the whole one
_VOCABULARY = 128_256


def check_case(name: str, config: EngineConfig) -> Iterator[Finding]:
    case = CASES[name]
    config = replace(replace(config, dtype="bfloat16"), **case.settings)
    dtype = getattr(torch, config.dtype)
    cut, whole = _results(case, choose_kernels(config, dtype, CONTEXT), CUTS, (0, CUTS[-1]))
    (expected,) = _results(case, ReferenceKernels(torch.device("cpu"), torch.float32), (0, CUTS[-1]))
    ways = {"a sequence in chunks": cut, "a whole sequence": whole}
    error = max(_worst_row(how, rows, expected, TOLERANCES[dtype]) for how, rows in ways.items())
    summary = f"at most {error:.2%} off the reference"
    if not (differing := (cut != whole).any(1).sum().item()):
        yield Finding(name, "passed", f"{summary}, and bit-equal however it is cut")
        return
    summary += f", but {differing} of {len(cut)} rows have other bits in other steps"
    if config.device != "cuda":
        raise MismatchError(summary)
    yield Finding(name, "warning", f"{summary}, so a server must step down to slower kernels")


def _worst_row(how: str, rows: Tensor, expected: Tensor, tolerance: float) -> float:
    """One wrong row would be lost in the norm of all. To torch, NaN is the largest error."""
    index = int(((rows - expected).norm(dim=1) / expected.norm(dim=1)).argmax())
    return require_close(f"row {index} of {how}", rows[index], expected[index], tolerance)


def _results(case: Case, kernels: AnyKernels, *all_cuts: tuple[int, ...]) -> list[Tensor]:
    """The rows of one sequence, for each way to cut it. Each way has blocks and a state slot of its own."""
    length = all_cuts[0][-1]
    count = -(-length // BLOCK)
    make = Maker(kernels, CacheSize(3 * count, 3 * count, len(all_cuts)))
    forward, widths = case.build(make)
    run = kernels.compile_stage(forward, widths)
    inputs = [make.noise(length, width).numpy() for width in widths]
    tokens = [(37 * index + 1) % TABLE_ROWS for index in range(length)]
    blocks = np.random.default_rng(0).permutation(3 * count).reshape(3, count).tolist()
    embeddings = make.noise(CUTS[1] - 1, 2 * HIDDEN).numpy() if case.embedded else None
    spans = [Span(1, CUTS[1], two_way=True, embeddings=embeddings, digest=b"random")]

    def chunk_rows(slot: int, start: int, stop: int) -> Tensor:
        state, saves = slot if start else -1, [(stop, slot)]
        chunks = [Chunk(0, tokens, start, stop, blocks[slot], spans, state=state, saves=saves, adapter=1)]
        if stop - start == length:
            chunks.insert(0, Chunk(1, tokens, 0, min(_NEIGHBOUR, length), blocks[-1]))
        rows = [np.concatenate([each[chunk.start : chunk.stop] for chunk in chunks]) for each in inputs]
        step = Step(chunks)
        result = kernels.to_host(run(step, *map(kernels.to_device, rows)))
        return torch.tensor(result[len(step.tokens) - (stop - start) : len(step.tokens)])

    return [torch.cat([chunk_rows(slot, *each) for each in pairwise(cuts)]) for slot, cuts in enumerate(all_cuts)]


def check_sampler(config: EngineConfig) -> Iterator[Finding]:
    kernels = choose_kernels(config, torch.bfloat16, CONTEXT)

    def sample(logits: Tensor, size: int, sampling: SamplingBatch) -> SampledBatch:
        return kernels.sample(kernels.to_device(logits.numpy()), size, sampling)()

    draws = len(check_sampling(sample, _VOCABULARY))
    yield Finding("sampler", "passed", f"the reference's tokens in {draws} kinds of draw")
