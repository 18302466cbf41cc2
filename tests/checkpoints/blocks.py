"""Random tensors in ggml's types."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tokenloom.models.checkpoints.gguf import blocks

# Where each type of block keeps its float16 scales, if not at its start.
HALVES = dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)) | dict.fromkeys(("MXFP4", "NVFP4", "IQ1_M"), ())
HALVES |= {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)}
# The size of a typical weight, as a multiple of such a scale.
_STEPS = {"Q8_0": 74, "IQ4_NL": 70, "Q4_K": 300, "Q5_K": 600, "Q6_K": 1400, "Q2_K": 20, "Q3_K": 44, "IQ4_XS": 1300}
_STEPS |= {"IQ3_S": 130, "IQ3_XXS": 150, "IQ2_S": 55, "IQ2_XS": 55, "IQ2_XXS": 55, "TQ1_0": 1, "TQ2_0": 1, "Q1_0": 1}


def random_blocks(kind, shape, scale=1.0):
    """Every bit is random, but for the scales' exponents."""
    generator, (count, size) = np.random.default_rng(shape), gguf.GGML_QUANT_SIZES[Type[kind]]
    if kind in blocks.DENSE:
        return gguf.quantize(generator.normal(0, scale, shape).astype(np.float32), Type[kind])
    data = generator.integers(0, 256, (np.prod(shape) // count, size), np.uint8)

    def halves():
        return generator.normal(0, scale / _STEPS.get(kind, 8), (len(data), 1)).astype(np.float16)

    for start in HALVES.get(kind, [0]):
        data[:, start : start + 2] = halves().view(np.uint8)
    if kind == "MXFP4":
        data[:, 0] = 124 + int(np.log2(scale)) + data[:, 0] % 3
    elif kind == "NVFP4":
        data[:, :4] = data[:, :4] & 0x8F | 0x10 * (scale >= 1)
        data[0, 0] = 0x7F  # not NaN here, but zero
    elif kind == "IQ1_M":  # the top four bits of each of its last four words
        data[:, 49::2] = data[:, 49::2] & 15 | (halves().view(np.uint16) >> np.arange(0, 16, 4) & 15) << 4
    return data.reshape(*shape[:-1], -1)
