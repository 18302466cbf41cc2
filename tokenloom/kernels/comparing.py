"""How close any kernels must come to the reference, for a GPU's start-up check and for `tokenloom selftest`."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels import reference_sampler
from tokenloom.kernels.sampling import SampledBatch, SamplingBatch, SamplingRow

# Of an error's norm to the result's. Pythia's scores are so large that even float32 attention is off by 0.1%.
TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class MismatchError(Exception):
    """The tuned path computes something else than it should."""


def require_close(what: str, got: Tensor, expected: Tensor, tolerance: float) -> float:
    """Returns the error, as a share of the result."""
    # What overflows in the reference too is the model's doing.
    finite = expected.isfinite().all(-1)
    got, expected = got[finite].double(), expected[finite].double()
    error, size = (got - expected).norm().item(), expected.norm().item()
    if not error <= tolerance * size:
        raise MismatchError(f"{what} is off by {error / (size or math.ulp(1)):.2%}, where {tolerance:.1%} is allowed")
    return float(error / (size or 1))


def check_sampling(sample: Callable[[Tensor, int, SamplingBatch], SampledBatch], width: int) -> list[int]:
    """Compare eight kinds of draw, from logits that `sample` is given on the host. Returns the tokens picked."""
    random = np.random.default_rng(0)
    mask = random.integers(-(2**31), 2**31, -(-width // 32), np.int32)
    # A few tokens hold nearly all the weight, so that rounding cannot move a cut from one to the next.
    row = random.normal(size=width)
    row[random.permutation(width)[:12]] = np.linspace(24, 20, 12)[:width]
    best = int(row.argmax())
    rows = [SamplingRow(logprobs=3), SamplingRow(0, logprobs=0), SamplingRow(mask=0), SamplingRow(bias_count=1)]
    rows += [SamplingRow(length=2, prompt_length=1, repetition_penalty=1.01, frequency_penalty=0.3)]
    rows += [SamplingRow(temperature=0.8, top_k=k, top_p=p, uniform=0.77) for k, p in ((0, 1), (4, 0.9), (0, 0.7))]
    sampling = SamplingBatch.of(rows, history=[0, best], bias_ids=[best], bias_values=[-2], masks=[mask])
    logits = torch.tensor(row, dtype=torch.float32).repeat(len(rows), 1)
    ours, theirs = sample(logits, width, sampling), reference_sampler.sample(logits, width, sampling)
    for index, draw in enumerate(rows):
        got, expected = (sampled.token(index, max(0, draw.logprobs)) for sampled in (ours, theirs))
        tokens = [[pick.token, *(token for token, _ in pick.top)] for pick in (got, expected)]
        if tokens[0] != tokens[1] or (draw.logprobs >= 0 and not abs(got.logprob - expected.logprob) < 1e-3):
            raise MismatchError(f"the sampler gives {got} for {expected}")
    return [int(token) for token in ours.tokens]
