# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Writing keys and values in eight bits, as ../cache_codes.py does in torch."""

import triton
import triton.language as tl

from tokenloom.kernels import cache_codes

TINY = tl.constexpr(cache_codes.TINY)


@triton.jit
def spread(x, STAGES: tl.constexpr):
    """The Hadamard transform of each row's groups of 2 ** STAGES columns. Each sum has two terms, and so one order."""
    GROUP: tl.constexpr = 2**STAGES
    for _ in tl.static_range(STAGES):
        even, odd = tl.split(tl.reshape(x, (x.shape[0] * x.shape[1] // GROUP, GROUP // 2, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (x.shape[0], x.shape[1]))
    return x * GROUP**-0.5


@triton.jit
def store_codes(codes, scales, x, rows, columns):
    """Of these rows and columns of `x`. A row that is not finite becomes zeros, with a scale of NaN."""
    magnitudes = tl.where(columns, tl.abs(x), 0.0)
    top = tl.max(tl.where(magnitudes < float("inf"), magnitudes, float("inf")), 1)[:, None]
    sound = top < float("inf")
    tl.store(codes, tl.where(sound & (top > TINY), tl.floor(x * (127 / top) + 0.5), 0.0).to(tl.int8), rows & columns)
    tl.store(scales, tl.where(sound, top / 127, float("nan")), rows)
