"""The C kernels with torch's types at their edges, so that one test can drive them and the reference."""

import torch

from tokenloom.kernels.cpu import CpuKernels
from tokenloom.kernels.weights import precision_of


class OnTensors(CpuKernels):
    def __init__(self, name, dtype, *settings, **options):
        super().__init__(name, precision_of(dtype), *settings, **options)

    def compile(self, forward):
        run = super().compile(forward)
        return lambda step: torch.from_numpy(run(step))

    def sample(self, logits, size, draws):
        return super().sample(logits.numpy(), size, draws)
