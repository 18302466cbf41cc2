"""FP8, MXFP4, MXFP8 and NVFP4, as DeepSeek, OpenAI and NVIDIA's ModelOpt save them."""

from functools import partial

import torch

from tokenloom.models.checkpoints import unpack
from tokenloom.models.checkpoints.quantized.parts import (
    EIGHT_BITS,
    Settings,
    Tensors,
    join,
    modules,
    optional,
    require,
    unstack,
)

# ModelOpt's other algorithms scale the inputs first, add a low-rank term or pack integers.
_MODELOPT_ALGORITHMS = (
    *("fp8", "fp8_per_channel_per_token", "mxfp8", "nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"),
    *("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"),
)


def fp8(tensors: Tensors, settings: Settings) -> None:
    """Despite its name, DeepSeek's weight_scale_inv multiplies the values, as weight_scale does."""
    for name, stored in list(tensors.items()):
        if stored.dtype in EIGHT_BITS and len(stored.shape) == 3:
            unstack(tensors, name, {"": ".weight", "_scale_inv": ".weight_scale_inv", "_scale": ".weight_scale"})
    for name, stored in list(tensors.items()):
        scale = optional(tensors, f"{name}_scale_inv") or optional(tensors, f"{name}_scale")
        if scale and stored.dtype in EIGHT_BITS[:2]:
            block = (1, 32) if tensors[scale].dtype == torch.uint8 else None  # MXFP8 has exponents for scales
            make = partial(unpack.eight_bits, block=settings.get("weight_block_size") or block)
            join(tensors, name, stored.shape, [name, scale], make)


def modelopt(tensors: Tensors, settings: Settings) -> None:
    """Each matrix's own parts tell its algorithm, whatever names the list of a mixed checkpoint has."""
    settings = settings.get("quantization", settings)
    mixed = str(settings.get("quant_algo")).lower() == "mixed_precision"
    for each in (settings.get("quantized_layers") or {}).values() if mixed else [settings]:
        require("ModelOpt", each, quant_algo=_MODELOPT_ALGORITHMS)
    for module in modules(tensors, ".weight_scale"):
        if (stored := tensors.get(f"{module}.weight")) and stored.dtype == torch.uint8:
            join_fp4(tensors, module, "weight", "weight_scale_2")
    fp8(tensors, {})


def join_fp4(tensors: Tensors, module: str, codes: str, overall: str) -> None:
    """MXFP4 has exponents for scales. NVFP4 has FP8 scales, and the tensor `overall` with one for the whole matrix."""
    outputs, pairs = tensors[f"{module}.{codes}"].shape
    parts: list[str | None] = [f"{module}.{codes}", f"{module}.weight_scale"]
    if (scales := tensors.get(f"{module}.weight_scale")) and scales.dtype == torch.uint8:
        join(tensors, f"{module}.weight", (outputs, 2 * pairs), parts, unpack.mxfp4)
    else:
        make = partial(unpack.nvfp4, divides=overall == "weight_global_scale")
        join(tensors, f"{module}.weight", (outputs, 2 * pairs), [*parts, f"{module}.{overall}"], make)


def mxfp4(tensors: Tensors, settings: Settings) -> None:
    for stack in modules(tensors, "_blocks"):
        unstack(tensors, stack, {"_blocks": ".blocks", "_scales": ".scales", "_bias": ".bias"})
    for module in modules(tensors, ".blocks"):
        outputs, groups, _ = tensors[f"{module}.blocks"].shape
        join(
            tensors, f"{module}.weight", (outputs, 32 * groups), [f"{module}.blocks", f"{module}.scales"], unpack.mxfp4
        )
