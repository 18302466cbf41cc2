"""What a CUDA graph does, without a card: note every launch with its very tensors, and repeat those later."""

import math
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
ALLOCATIONS = (aten.empty, aten.empty_like, aten.new_empty)


class Launch(NamedTuple):
    name: str
    tensors: list[torch.Tensor]


def _tensors(*arguments):
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def _waits(operation, arguments):
    if operation.overloadpacket is aten.index:
        return any(index.dtype == torch.bool for index in _tensors(arguments[1]))
    return torch.Tag.data_dependent_output in operation.tags or torch.Tag.dynamic_output_shape in operation.tags


class Tape(TorchDispatchMode):
    """As in a capture, Triton's kernels do not run, no Python runs again, and the host may not read a result.

    A replay finds NaN wherever a pass has allocated without writing.
    """

    def __init__(self, device):
        super().__init__()
        self.device = device
        self.launches = []
        self._calls = []

    def record(self, run):
        def bound(kernel, grid):
            return lambda *arguments, **options: self._note(
                kernel.__name__, partial(kernel.run, grid=grid, warmup=False), arguments, options
            )

        with mock.patch.object(triton.KernelInterface, "__getitem__", bound), self:
            run()
        return self

    def __call__(self):
        for call in self._calls:
            call()

    def _note(self, name, function, arguments, options):
        tensors = _tensors(arguments, options)
        if any(tensor.device != self.device for tensor in tensors):
            raise RuntimeError(f"{name} is given a tensor that is not on the card")
        self.launches.append(Launch(name, tensors))
        self._calls.append(partial(function, *arguments, **options))

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options, name = options or {}, operation.overloadpacket.__name__
        if _waits(operation, arguments) or operation is aten.lift_fresh.default:
            raise RuntimeError(f"{name} would wait for the card, which a capture does not permit")
        result = operation(*arguments, **options)
        if operation.overloadpacket in ALLOCATIONS:
            if result.is_floating_point():
                self._calls.append(partial(result.fill_, math.nan))
            return result.zero_()
        if operation._schema.is_mutable:
            self._note(name, operation, arguments, options)
        elif not operation.is_view and operation is not aten._unsafe_view.default:
            self._note(name, lambda *given, **named: result.copy_(operation(*given, **named)), arguments, options)
        return result
