"""Compile the kernels for a card that is not here: python -m tests.gpu.ahead 90

The real launch code runs on tensors without data, so each kernel is specialized just as it would be on a card.
Prints a line of JSON for each distinct kernel.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tokenloom.kernels.cuda import dense
from tokenloom.kernels.cuda.card import Card
from tokenloom.kernels.cuda.tuned import Residual, Tuned
from tokenloom.kernels.ops import Attention, Norm
from tokenloom.kernels.reference import ACTIVATIONS, Dense
from tokenloom.kernels.step import Chunk, Draw, Step

HEAD_SIZES = (64, 80, 96, 128, 256)
# The sizes that the tests compile. Sizes are padded to a power of 2, and the largest needs the most shared memory.
TESTED = {torch.bfloat16: (64, 80, 128, 256), torch.float16: (80,), torch.float32: (256,)}
CARD = Card(torch.device("meta"), 1)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def attend(dtype, size, fixed, group=4, rotated=0, normed=False, counts=(1, 200)):
    norm = Norm(empty(size), None, 1e-6, False) if normed else None
    attention = Attention(8 * group, 8, size, 0.1, 0, empty(512, 2, rotated // 2) if rotated else None, norm, norm)
    tuned = Tuned(CARD, dtype, fixed)
    step = Step([Chunk(0, [0] * 512, 300, 300 + count, range(32)) for count in counts])
    qkv = empty(sum(counts), (8 * group + 16) * size, dtype=dtype)
    tuned.attend(tuned.batch(step), qkv, attention, empty(2, 512, 8, size, dtype=dtype))


def project(dtype, rows):
    for biased in (False, True):
        bias = empty(4096, dtype=dtype) if biased else None
        norm = Norm(empty(4096), empty(4096) if biased else None, 1e-5, biased)
        x = Residual(empty(rows, 4096), empty(rows, 4096, dtype=dtype) if biased else None)
        Tuned(CARD, dtype, True).project(x, Dense(empty(4096, 4096, dtype=dtype), bias, False), norm=norm)
    for activation in ACTIVATIONS:
        dense.activate(empty(rows, 2 * 14336, dtype=dtype), activation, activation == "silu")


def sample(draws):
    try:
        Tuned(CARD, torch.float32, False).sample(empty(len(draws), 128256), 128000, draws)
    except NotImplementedError as error:  # the transfer of the results, which have no data
        assert "meta" in str(error)


def main(capability, everything):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    launch, seen, case = JITFunction.run, set(), {}

    def compile_only(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            facts = {"kernel": kernel.name, "shared": kernel.metadata.shared, "cubin": len(kernel.asm["cubin"])}
            print(json.dumps(facts | case), flush=True)

    JITFunction.run = compile_only
    for dtype, sizes in TESTED.items():
        for size in HEAD_SIZES if everything else sizes:
            for fixed in (False, True):
                case = {"dtype": str(dtype), "size": size, "fixed": fixed}
                for group in (4, 1, 2) if everything else (4,):
                    attend(dtype, size, fixed, group, rotated={64: 0, 80: 20}.get(size, size), normed=size == 128)
        case = {"dtype": str(dtype)}
        project(dtype, 7)
    case = {}
    sample([Draw()])

    case = {"again": True}
    for counts in ((1,), (16,), (1, 1, 3, 16, 64), (1,) * 300):
        attend(torch.bfloat16, 64, False, counts=counts)
        project(torch.bfloat16, sum(counts))
        sample([Draw(logprobs=len(counts) % 9)] * len(counts))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--all" in sys.argv)
