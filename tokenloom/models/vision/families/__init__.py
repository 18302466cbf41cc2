"""One file for each family of encoders. It reads a transformers config, and the settings of its image processor."""

from collections.abc import Callable
from typing import Any

from tokenloom.models.vision.families import gemma4, pixtral, qwen, siglip
from tokenloom.models.vision.families.common import Described, Settings

# By the model type of the whole model.
ENCODERS: dict[str, Callable[[Any, Settings], Described]] = {
    "gemma3": siglip.gemma3,
    "gemma4": gemma4.gemma4,
    "gemma4_unified": gemma4.gemma4_unified,
    "idefics3": siglip.idefics3,
    "mistral3": pixtral.mistral3,
    "qwen2_5_vl": qwen.qwen2_5_vl,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
    "qwen3_vl": qwen.qwen3_vl,
    "qwen3_vl_moe": qwen.qwen3_vl,
    "smolvlm": siglip.idefics3,
}
