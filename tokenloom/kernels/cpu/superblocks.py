"""Choose the layout of matrix.h that holds a quantized weight's own values, and have C write it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenloom.errors import StartupError
from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.threads import ThreadPool
from tokenloom.kernels.weights import SUPERBLOCK, Factors, QuantizedWeight, precision_of

_CODES = {4: native.CODES4, 5: native.CODES5, 6: native.CODES6, 8: native.CODES8}
_FP8 = {torch.float8_e4m3fn: native.FP8_E4M3, torch.float8_e5m2: native.FP8_E5M2}


def pack_quantized(
    part: Any, weight: QuantizedWeight, isa: Any, pool: ThreadPool, allocate: Callable[[int], Tensor], span: int
) -> Tensor:
    """Fill in what the native.Part `part` says about the weight, and return the memory that it then points to.

    At most `span` inputs of a row share a scale when they are quantized to meet it.
    """
    _check(weight)
    inputs = weight.shape[1]
    # The inputs that share a stored scale. One that goes on past a superblock is stored again in the next.
    group = SUPERBLOCK if weight.group >= inputs else math.gcd(weight.group, SUPERBLOCK)
    if group % native.UNIT:
        raise StartupError(f"The CPU kernels need groups of a multiple of {native.UNIT} inputs, not {weight.group}.")
    unit = _choose_codes(part, weight, isa)
    # Longer sums of six-bit codes could overflow 16 bits.
    part.span = min(group, 16 if part.format == native.CODES6 else span)

    def stored(
        values: Tensor | None, factors: Factors | None, times: float
    ) -> tuple[Any, Tensor | None, Tensor | None]:
        if values is None:
            return native.Scales(), None, None
        fine = None
        if factors and weight.group == group:
            coarse, fine = factors.coarse, _regroup(factors.fine.to(torch.int8), group, part.span, inputs)
        else:
            coarse = _regroup(values, weight.group, group, inputs)
        coarse = _narrowest(coarse if times == 1 else coarse.float() * times)
        count = 1 if fine is not None else SUPERBLOCK // group
        return native.Scales(float_format(coarse.dtype), count, fine is not None), coarse, fine

    part.scales, *scales = stored(weight.scales, weight.scale_factors, unit)
    part.offsets, *offsets = stored(weight.offsets, weight.offset_factors, 1)
    codes = _padded(weight.codes, native.GROUP)
    data = allocate(native.library().tl_packed_size(part))
    part.data = data.data_ptr()
    addresses = (None if each is None else each.data_ptr() for each in (codes, *scales, *offsets))
    pool.call(native.library().tl_pack, part, *addresses)
    return data


def _check(weight: QuantizedWeight) -> None:
    """C trusts these shapes, and follows `order` without looking."""
    outputs, inputs = weight.shape
    groups, superblocks = (outputs, -(-inputs // weight.group)), (outputs, -(-inputs // SUPERBLOCK))
    expected = [(weight.scales, groups), (weight.offsets, groups)]
    for factors in filter(None, (weight.scale_factors, weight.offset_factors)):
        expected += [(factors.coarse, superblocks), (factors.fine, groups)]
    if weight.codes.dtype != torch.uint8 or any(each is not None and each.shape != shape for each, shape in expected):
        raise StartupError(f"A quantized weight of shape {(outputs, inputs)} has codes or scales that do not fit it.")
    if weight.order is not None and not weight.order.sort().values.long().equal(torch.arange(inputs)):
        raise StartupError("The reordered groups of a quantized weight do not name each input once.")


def _choose_codes(part: Any, weight: QuantizedWeight, isa: Any) -> float:
    """Set the part's format, zero and levels. Returns what one step of those levels is worth."""
    levels = weight.levels
    if levels is None:
        bits = min(each for each in _CODES if each >= weight.bits)
        part.format, part.zero = _CODES[bits], weight.zero - 2 ** (bits - 1)
        return 1
    for unit in (1, 0.5) if len(levels) == 16 else ():
        if (whole := (levels / unit).to(torch.int8)).float().equal(levels / unit):
            part.format, part.levels[:] = native.TABLE4, [(level + isa.int8_offset) % 256 for level in whole.tolist()]
            return unit
    for dtype, form in _FP8.items():
        values = torch.arange(256).to(torch.uint8).view(dtype).float()
        if len(levels) == 256 and (values == levels)[values.isfinite()].all():
            part.format, part.widened = form, True
            return 1
    raise StartupError(f"The CPU kernels have no layout for this table of {len(levels)} quantization levels.")


def _regroup(values: Tensor, group: int, smaller: int, inputs: int) -> Tensor:
    """From a value for each `group` inputs to one for each `smaller`, in whole superblocks."""
    if group != smaller:
        values = values[:, torch.arange(0, inputs, smaller) // group]
    return _padded(values, SUPERBLOCK // smaller)


def _padded(rows: Tensor, unit: int) -> Tensor:
    missing = -rows.shape[1] % unit
    return (pad(rows, (0, missing)) if missing else rows).contiguous()


def _narrowest(values: Tensor) -> Tensor:
    """In 16 bits, if that changes no value."""
    for dtype in (torch.float16, torch.bfloat16):
        if values.dtype == dtype or (values.to(dtype).to(values.dtype)).equal(values):
            return values.to(dtype).contiguous()
    return values.float().contiguous()


def float_format(dtype: torch.dtype) -> int:
    return native.FLOAT_FORMATS[precision_of(dtype).name]
