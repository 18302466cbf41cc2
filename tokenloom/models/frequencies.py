"""A config's rotary frequencies, to the last bit as transformers computes them. numpy's powers round otherwise."""

from typing import Any

import torch

from tokenloom.kernels.ops import Floats


def plain_frequencies(theta: float, size: int) -> Floats:
    frequencies: Floats = (1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)).numpy()
    return frequencies


def scaled_frequencies(kind: str, config: Any, layer_type: str | None, **options: Any) -> tuple[Floats, float]:
    """The frequencies, and the gain that goes with them."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow to import

    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type, **options)
    return frequencies.numpy(), gain
