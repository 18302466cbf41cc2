"""The card that the tests use: the real one, or a stand-in on the CPU."""

import weakref

import torch

from tests.gpu.tape import Tape
from tokenloom.kernels.cuda.card import MARGIN, Card, Memory

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


class StandIn(Card):
    def name(self):
        return "a stand-in"

    def is_hopper(self):
        return True

    def memory(self):
        return Memory(free=2**33, total=2**34, held=0, peak=0)

    def capture(self, passes):
        return [Tape(self.device).record(run) for run in passes]

    def download(self, words):
        return words.numpy().copy

    def linear(self, x, weight, bias, *, split):
        """Unsplit, each row is summed in the same order."""
        if split:
            return torch.nn.functional.linear(x, weight, bias)
        return ((x.float()[:, None] * weight).sum(-1) + (0 if bias is None else bias)).to(x.dtype)


class Small(StandIn):
    """A card of `total` bytes, which holds the weights and the caches of the kernels that are alive on it."""

    def __init__(self, total):
        super().__init__(DEVICE, 1)
        self.total, self.users = total, weakref.WeakSet()

    def memory(self):
        held = sum(each.weight_bytes + each._cache_bytes for each in self.users)
        assert held <= self.total
        return Memory(MARGIN + self.total - held, self.total, held, held)


def make_card(fraction=0.9):
    return (Card if ON_GPU else StandIn)(DEVICE, fraction)


TOLERANCES = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(got, expected, dtype):
    torch.testing.assert_close(got.float(), expected.float(), atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
