"""Random weights in each quantized layout that a checkpoint can bring."""

import torch

from tokenloom.kernels.weights import QuantizedWeight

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


def random_weight(kind, outputs, inputs):
    return (
        torch.randn(outputs, inputs) / inputs**0.5 if kind == "plain" else quantized(outputs, inputs, **FORMATS[kind])
    )
