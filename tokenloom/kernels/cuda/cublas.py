"""Where cuBLASLt may serve repeatable answers. It is forbidden to split a sum, and must still show that it repeats."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.kernels.codes import SLAB
from tokenloom.kernels.cuda import products
from tokenloom.kernels.cuda.card import Card

MOST_RESULTS = 2**27  # of a product that is tried
PERIOD = 7  # rows repeat after this many, which brings each to every place in a tile


class Trial(NamedTuple):
    """What cuBLASLt did with weights of one shape."""

    sizes: Sequence[int] = ()  # the numbers of rows that it may take
    # It gave the same bits at every size, so it takes all steps. Otherwise it gave our kernel's bits at those sizes.
    alone: bool = False

    def takes(self, rows: int) -> bool:
        return self.alone or rows in self.sizes


def try_shape(card: Card, like: Tensor, biased: bool, sizes: Sequence[int]) -> Trial:
    """Rounding to 16 bits hides most differences between two orders of summing.

    So the second half of each sum here cancels the first, which leaves nothing but the rounding errors of its order.
    """
    (outputs, inputs), random = like.shape, torch.Generator(like.device).manual_seed(0)
    if products.pieces_of(like)[0] > 1:  # a sum left whole would leave most of the card idle
        return Trial()

    def mirrored(rows: int, sign: int) -> Tensor:
        values = like.new_zeros(rows, inputs)
        for slab in values.split(1 + SLAB // inputs):
            half = slab[:, : inputs // 2].normal_(generator=random)
            slab[:, inputs - inputs // 2 :] = sign * half.flip(1)
        return values

    sizes = [size for size in sizes if size * outputs <= MOST_RESULTS]
    weight, x = mirrored(outputs, -1), mirrored(PERIOD, 1)
    bias = like.new_empty(outputs).normal_(std=1e-5, generator=random) if biased else None
    ours = like.new_empty(PERIOD, outputs)
    products.multiply(x, weight, bias, ours, products.choose_tile(weight, x.dtype, PERIOD))
    own, like_own, like_ours = None, [], []
    for size in sizes[::-1]:
        rows = torch.arange(size, device=like.device) % PERIOD
        try:
            got = card.linear(x[rows], weight, bias, split=False)
            own = got[:PERIOD].clone() if own is None else own
            like_own += [size] * got.equal(own[rows])
            like_ours += [size] * got.equal(ours[rows])
        except torch.OutOfMemoryError:
            raise  # or the bits of an answer would depend on what else was on the card at its start
        except RuntimeError:  # cuBLASLt has no such algorithm for this shape
            continue
    return Trial(sizes, alone=True) if sizes and len(like_own) == len(sizes) else Trial(like_ours[::-1])


def multiply(card: Card, x: Tensor, weight: Tensor, bias: Tensor | None, sizes: Sequence[int]) -> Tensor:
    """Only at sizes that were tried. A step outside the graphs may have any, and is cut and padded to those."""
    if len(x) in sizes and not x.storage_offset():  # the algorithm may also follow from a pointer's alignment
        return card.linear(x, weight, bias, split=False)
    results = []
    for slab in x.split(sizes[-1]):
        missing = next(size for size in sizes if size >= len(slab)) - len(slab)
        results.append(card.linear(functional.pad(slab, (0, 0, 0, missing)), weight, bias, split=False)[: len(slab)])
    return torch.cat(results) if len(results) > 1 else results[0]
