"""Bring Triton's interpreter closer to a card, and make it quicker."""

import dataclasses
import functools
import operator
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle


def _widened(handle):
    if handle.dtype.scalar == tl.bfloat16:  # which is held as its bits
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _dot(a, b, total, *_):
    """As a matrix unit sums: 16 products at a time with more precision, each such sum added to the total in turn.

    The interpreter's own reads bfloat16 as integers, and its BLAS sums a row in an order that depends on its place.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        left, right, result = _widened(a).astype(np.float64), _widened(b).astype(np.float64), total.data
        for k in range(0, len(right), 16):
            result = (result + left[:, k : k + 16] @ right[k : k + 16]).astype(np.float32)
    return TensorHandle(result, tl.float32)


def _quicker_types():
    """Each operation builds its result's type and shape anew, though only a few ever occur."""
    build_type, build_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *map(operator.index, shape)
        if key not in types:
            build_type(self, element_ty, shape)
            types[key] = vars(self)
        self.__dict__ = types[key]

    def tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        self.__dict__ = tensors[type.name] | {"handle": handle}

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor
    look_up, cached = interpreter._get_np_dtype, functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: (cached if type(kind) is tl.dtype else look_up)(kind)


def adjust():
    builder = interpreter.interpreter_builder
    cast, patch = builder.cast_impl, interpreter._patch_lang

    def cast_to_nearest(source, kind):
        if (source.dtype.scalar, kind.scalar) == (tl.bfloat16, tl.float32):
            return TensorHandle(_widened(source), tl.float32)
        if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        return cast(source, kind)

    @functools.cache
    def patch_once(function):
        patch(function)
        return SimpleNamespace(restore=lambda: None)

    builder.create_dot, builder.cast_impl = _dot, cast_to_nearest
    # Most of its time went on overflow checks that it never reports, and on patching the language for each call.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang = patch_once
    # Arguments are on the host already, and the code that moves them keeps them alive in a cycle.
    interpreter.GridExecutor._init_args_hst = lambda self, arguments, named: (arguments, named)
    interpreter.GridExecutor._restore_args_dev = lambda *arguments: None
    _quicker_types()
