"""Random weights in each quantized layout that a checkpoint can bring."""

from dataclasses import replace

import torch

from tests.checkpoints.blocks import random_blocks
from tokenloom.kernels.quantize import quantize_int4, quantize_int8
from tokenloom.kernels.weights import QuantizedWeight
from tokenloom.models.checkpoints import unpack
from tokenloom.models.checkpoints.gguf import blocks

FP4 = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, -0.0, -1, -2, -3, -4, -6, -8, -12])
IQ4 = torch.tensor([-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
E4M3, E5M2 = (torch.arange(256).byte().view(kind).float() for kind in (torch.float8_e4m3fn, torch.float8_e5m2))

FORMATS = {
    "Q4_0": {"bits": 4, "group": 32, "zero": 8, "narrow": True},
    "int4": {"bits": 4, "group": 32, "zero": 8, "shifted": True, "narrow": True},
    "Q4_K": {"bits": 4, "group": 32, "shifted": True},
    "Q6_K": {"bits": 6, "group": 16, "zero": 32},
    "Q8_0": {"bits": 8, "group": 32, "zero": 128, "narrow": True},
    "IQ4_NL": {"bits": 4, "group": 32, "levels": IQ4},
    "MXFP4": {"bits": 4, "group": 32, "levels": FP4},
    "AWQ": {"bits": 4, "group": 128, "shifted": True, "narrow": True},
    "GPTQ, reordered": {"bits": 4, "group": 64, "zero": 8, "reordered": True},
    "groups of 48": {"bits": 3, "group": 48, "zero": 4},
    "FP8 in blocks": {"bits": 8, "group": 128, "levels": E4M3},
    "FP8 by rows": {"bits": 8, "group": 2**20, "levels": E5M2},
}


def quantized(outputs, inputs, bits, group, zero=0, levels=None, shifted=False, reordered=False, narrow=False):
    values = torch.arange(2**bits) - zero if levels is None else levels
    usable = values.isfinite().nonzero()[:, 0].byte()
    codes = usable[torch.randint(len(usable), (outputs, inputs))]
    unit = inputs**-0.5 / values[usable.long()].float().square().mean().sqrt()
    scales, offsets = (torch.rand(outputs, -(-inputs // group)) + 0.5 for _ in range(2))
    scales, offsets = scales * unit, offsets * unit * -(2 ** (bits - 1))
    if narrow:
        scales, offsets = scales.half().float(), offsets.half().float()
    order = torch.randperm(inputs) if reordered else None
    return QuantizedWeight(codes, bits, min(group, inputs), scales, offsets if shifted else None, zero, levels, order)


def _with_zero_points(bits, group):
    def make(outputs, inputs):
        weight = quantized(outputs, inputs, bits, group, narrow=True)
        return replace(weight, offsets=-weight.scales * torch.randint(1, 2**bits + 1, weight.scales.shape))

    return make, bits + (16 + bits) / group


def _bytes(*shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8)


def _nvfp4(outputs, inputs):
    scales = _bytes(outputs, inputs // 16, below=127).view(torch.float8_e4m3fn)
    return unpack.nvfp4(_bytes(outputs, inputs // 2), scales, torch.rand(()) * 9000 + 9000, divides=True)


def _mxfp4(outputs, inputs):
    return unpack.mxfp4(_bytes(outputs, inputs // 32, 16), 117 + _bytes(outputs, inputs // 32, below=4))


def _gguf(kind):
    def make(outputs, inputs):
        return blocks.weight(random_blocks(kind, (outputs, inputs), inputs**-0.5), kind, (outputs, inputs))

    return make, 8 * make(1, 256).data.size / 256


# As checkpoints and --quantize give them, each with the bits of a weight in its file.
KINDS = {
    **{f"GGUF {kind}": _gguf(kind) for kind in blocks.TYPES if kind not in blocks.DENSE},
    **{
        f"GPTQ {b}/{group}": _with_zero_points(b, group) for b, group in ((2, 32), (3, 128), (4, 32), (4, 128), (8, 32))
    },
    "safetensors NVFP4": (_nvfp4, 4.5),
    "safetensors MXFP4": (_mxfp4, 4.25),
    "safetensors FP8": (lambda *shape: quantized(*shape, **FORMATS["FP8 in blocks"]), 8),
    "quantize int4": (lambda *shape: quantize_int4(random_weight("plain", *shape)), 4.625),
    "quantize int8": (lambda *shape: quantize_int8(random_weight("plain", *shape)), 8.5),
}


def random_weight(kind, outputs, inputs):
    if kind == "plain":
        return torch.randn(outputs, inputs) / inputs**0.5
    return KINDS[kind][0](outputs, inputs) if kind in KINDS else quantized(outputs, inputs, **FORMATS[kind])
