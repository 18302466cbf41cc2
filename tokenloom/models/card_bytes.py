"""What a checkpoint's weights take on a GPU, from their shapes and types alone."""

from collections.abc import Mapping

from tokenloom.kernels.codes import row_bytes
from tokenloom.models.checkpoints.stored import StoredTensor

_QUANTIZED_BITS = {"int4": 4.625, "int8": 8.5}  # scales included
_HEADS = ("lm_head.weight", "embed_out.weight")


def card_bytes(weights: Mapping[str, StoredTensor], value_bytes: int, quantize: str | None, vocabulary: int) -> int:
    """A value that is not quantized takes `value_bytes`."""
    eight_bits, total = _QUANTIZED_BITS["int8"] / 8, 0.0
    tied = not any(name.endswith(_HEADS) for name in weights)
    for name, stored in weights.items():
        if stored.blocks and not stored.dtype:
            total += stored.count // stored.shape[-1] * row_bytes(stored.blocks(), stored.shape[-1])
        elif not stored.dtype:  # only zero points, and scales that rows share, take a little more than in a file
            total += stored.size
        elif len(stored.shape) < 2:
            total += 4 * stored.count
        elif not quantize:
            total += value_bytes * stored.count
        elif stored.shape[0] != vocabulary:
            total += _QUANTIZED_BITS[quantize] / 8 * stored.count
        elif quantize == "int4" or name.endswith(_HEADS):
            total += eight_bits * stored.count
        else:  # int8 spares a table, and makes a copy of it for a tied head
            total += (value_bytes + tied * eight_bits) * stored.count
    return int(total)
