"""Where cuBLASLt may serve repeatable answers: at the sizes where it gives the very bits of our own product."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels.cuda import products
from tokenloom.kernels.cuda.card import Card


def exact_sizes(card: Card, like: Tensor, biased: bool, sizes: Sequence[int]) -> list[int]:
    """The numbers of rows at which it does so for a weight of this shape, when it may not split a sum.

    Rounding to 16 bits hides most differences between two orders of summing. So the second half of each sum here
    cancels the first, which leaves nothing but the rounding errors of its order.
    """
    (outputs, inputs), random = like.shape, torch.Generator(like.device).manual_seed(0)

    def mirrored(rows: int, sign: int) -> Tensor:
        half = like.new_empty(rows, inputs // 2).normal_(generator=random)
        return torch.cat([half, half.new_zeros(rows, inputs % 2), sign * half.flip(1)], 1)

    exact = []
    try:
        weight, x = mirrored(outputs, -1), mirrored(max(sizes), 1)
        bias = like.new_empty(outputs).normal_(std=1e-5, generator=random) if biased else None
        ours = like.new_empty(len(x), outputs)
        products.multiply(x, weight, bias, ours, products.choose_tile(weight, x.dtype, len(x)))
    except torch.OutOfMemoryError:
        return []
    for size in sizes:
        try:
            with card.unsplit_sums():
                if functional.linear(x[:size], weight, bias).equal(ours[:size]):
                    exact.append(size)
        except RuntimeError:  # cuBLASLt has no such algorithm for this shape, or there is no room to try it
            continue
    return exact
