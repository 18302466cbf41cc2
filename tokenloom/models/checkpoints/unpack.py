"""The bit layouts of quantized safetensors. A ValueError says how a matrix's parts disagree."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from tokenloom.kernels.weights import QuantizedWeight

# GPTQ's first format stores zero points less one. AutoGPTQ takes it from each by itself. GPTQModel takes it from all
# that share a word at once, so a zero point of 0 borrows from its neighbour.
GptqZeros = Literal["plain", "each less one", "word less one"]

# Twice the values of a four-bit float (E2M1), which makes them integers. The scales are halved to match.
MXFP4_LEVELS = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], dtype=torch.float32)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # which field of a word holds each of its eight outputs


def awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group: int) -> QuantizedWeight:
    """All three are stored [inputs or groups, outputs], and packed along the outputs."""

    def outputs_first(words: Tensor) -> Tensor:
        fields: Tensor = _fields(words, 4).T.unflatten(0, (-1, 8))
        return fields[:, _AWQ_ORDER].flatten(0, 1).contiguous()

    return _integers(outputs_first(qweight), 4, group, scales.T, outputs_first(qzeros))


def gptq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None, *, bits: int, group: int, zeros: GptqZeros
) -> QuantizedWeight:
    """The codes are packed along the inputs, and the zero points along the outputs."""
    if zeros == "word less one":
        qzeros = qzeros + (2**32 - 1) // (2**bits - 1)  # a one in each field
    points = _fields(qzeros, bits)[:, : scales.shape[1]]
    if zeros == "each less one":
        points = (points + 1) & (2**bits - 1)
    return _grouped(_integers(_fields(qweight.T, bits), bits, group, scales.T, points.T), g_idx)


def packed_integers(
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    g_idx: Tensor | None,
    *,
    bits: int,
    shape: Sequence[int],
    group: int | None,
) -> QuantizedWeight:
    """compressed-tensors' pack-quantized: signed values plus 2 ** (bits - 1), as are the zero points if packed."""
    outputs, inputs = shape
    _expect("weight_packed", packed, (outputs, -(-inputs * bits // 32)))
    group, middle = group if group and group > 0 else inputs, 2 ** (bits - 1)
    if zero_points is None:
        points = torch.tensor(middle)
    elif zero_points.dtype == torch.int32:
        points = _fields(zero_points.T, bits).T[:outputs]
    else:
        points = zero_points.int() + middle
    codes = _fields(packed, bits)[:, :inputs].contiguous()
    return _grouped(_integers(codes, bits, group, _by_row(scales, shape, (1, group)), points), g_idx)


def eight_bits(
    values: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    *,
    block: Sequence[int] | None,
) -> QuantizedWeight:
    """FP8 or int8 values, with a scale for the tensor, for each row, or for each block of rows and columns."""
    if not scales.is_floating_point():
        scales = _powers_of_two(scales)
    if not block or block[1] < 1 or scales.numel() == 1:
        block = (1, values.shape[-1])
    codes, scales = values.view(torch.uint8), _by_row(scales, values.shape, block)
    if values.dtype == torch.int8:
        points = torch.tensor(128) if zero_points is None else _by_row(zero_points, values.shape, block) + 128
        return _grouped(_integers(codes ^ 128, 8, block[1], scales, points), g_idx)
    if zero_points is not None and zero_points.float().any():
        raise ValueError("it has FP8 values and zero points")
    levels = torch.arange(256, dtype=torch.uint8).view(values.dtype).float()
    if (codes & 127).max() >= levels[:128].isfinite().sum():
        raise ValueError("it holds values that are not finite")
    return QuantizedWeight(codes, 8, block[1], scales, levels=levels.nan_to_num(0, 0, 0))


def mxfp4(packed: Tensor, exponents: Tensor) -> QuantizedWeight:
    """Two four-bit floats in a byte, and a power of two for every 32."""
    scales = _powers_of_two(exponents) / 2
    return QuantizedWeight(_nibbles(packed.flatten(1)), 4, 32, scales, levels=MXFP4_LEVELS, scale_unit=0.5)


def nvfp4(packed: Tensor, scales: Tensor, overall: Tensor, *, divides: bool) -> QuantizedWeight:
    """Four-bit floats with an FP8 scale for each group, and one scale overall, of which a file may keep the inverse."""
    codes = _nibbles(packed)
    if scales.dtype != torch.float8_e4m3fn or scales.ndim != 2 or overall.numel() != 1:
        raise ValueError("it needs a matrix of FP8 scales, and one scale overall")
    group = 32 if scales.shape[1] * 32 == codes.shape[1] else 16
    product = scales.float() / overall.float().view(()) if divides else scales.float() * overall.float().view(())
    unit = float(overall.float().reciprocal() if divides else overall) / 2
    return QuantizedWeight(codes, 4, group, product / 2, levels=MXFP4_LEVELS, scale_unit=unit)


def _powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0: a byte is an exponent with a bias of 127."""
    return exponents.view(torch.float8_e8m0fnu).float()


def _fields(words: Tensor, bits: int) -> Tensor:
    """The fields of int32 words along the last dimension, lowest first."""
    if words.dtype != torch.int32:
        raise ValueError(f"it is packed in {words.dtype}, not in torch.int32")
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits in (4, 8):
        return data if bits == 8 else _nibbles(data)
    # Eight fields fill `bits` bytes.
    runs = (data.unflatten(1, (-1, bits)).int() << torch.arange(0, 8 * bits, 8, dtype=torch.int32)).sum(
        2, dtype=torch.int32
    )
    return torch.stack([((runs >> bits * n) & (2**bits - 1)).to(torch.uint8) for n in range(8)], 2).flatten(1)


def _nibbles(data: Tensor) -> Tensor:
    wide = data.to(torch.int16, memory_format=torch.contiguous_format)
    return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)


def _by_row(scales: Tensor, shape: Sequence[int], block: Sequence[int]) -> Tensor:
    """Scales for a whole matrix or for blocks of it, repeated so that each row has its own."""
    outputs, inputs = shape
    grid = (-(-outputs // block[0]), -(-inputs // block[1]))
    if scales.numel() == 1:
        scales = scales.reshape(1, 1).expand(grid)
    elif scales.shape == grid[:-1]:
        scales = scales[..., None]
    _expect("scales", scales, grid)
    return scales.float().repeat_interleave(block[0], 0)[:outputs].contiguous()


def _integers(codes: Tensor, bits: int, group: int, scales: Tensor, zero_points: Tensor) -> QuantizedWeight:
    _expect("scales", scales, (*codes.shape[:-1], -(-codes.shape[-1] // group)))
    scales = scales.float().contiguous()
    if zero_points.numel() > 1:
        _expect("zero points", zero_points, scales.shape)
    if (lowest := int(zero_points.min())) == zero_points.max():
        return QuantizedWeight(codes, bits, group, scales, zero=lowest)
    return QuantizedWeight(codes, bits, group, scales, offsets=-scales * zero_points.float().contiguous())


def _grouped(weight: QuantizedWeight, g_idx: Tensor | None) -> QuantizedWeight:
    """Bring together the inputs of each group, which quantizing in order of activation has scattered."""
    if g_idx is None:
        return weight
    in_order = torch.arange(weight.shape[1]) // weight.group
    _expect("g_idx", g_idx, in_order.shape)
    groups, order = g_idx.long().sort(stable=True)
    if not groups.equal(in_order):
        raise ValueError(f"its g_idx does not make groups of {weight.group} inputs")
    return weight if g_idx.long().equal(in_order) else replace(weight, codes=weight.codes[:, order], order=order)


def _expect(part: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"the shape of its {part} is {tuple(tensor.shape)}, and should be {tuple(shape)}")
