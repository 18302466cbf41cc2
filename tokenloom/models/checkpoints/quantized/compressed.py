"""compressed-tensors, which LLM Compressor writes."""

import re
from functools import partial

import torch

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints import unpack
from tokenloom.models.checkpoints.quantized.floats import join_fp4
from tokenloom.models.checkpoints.quantized.parts import EIGHT_BITS, Settings, Tensors, join, modules, optional, require

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "mxfp8-quantized", "nvfp4-pack-quantized"),
)


def compressed_tensors(tensors: Tensors, settings: Settings) -> None:
    method = "compressed-tensors"
    require(method, settings, format=(*_FORMATS, "mixed-precision"), transform_config=())
    require(f"{method} sparsity", settings.get("sparsity_config") or {}, format=("dense",))
    groups = [group for group in settings["config_groups"].values() if group.get("weights")]
    for group in groups:
        require(method, group, format=_FORMATS)
        strategies = ("tensor", "channel", "group", "tensor_group", "block")
        require(method, group["weights"], num_bits=(4, 8), strategy=strategies)
    for module in modules(tensors, ".weight_packed"):
        if tensors[f"{module}.weight_packed"].dtype == torch.uint8:
            join_fp4(tensors, module, "weight_packed", "weight_global_scale")
            continue
        weights = _scheme(module, groups)
        parts: list[str | None] = [f"{module}.weight_packed", f"{module}.weight_scale"]
        if (stated := tensors.pop(f"{module}.weight_shape", None)) is None:
            raise StartupError(f"The quantized weight {module}.weight lacks its {module}.weight_shape.")
        shape = tuple(stated.dense().tolist())
        parts += [_zero_point(tensors, module, weights), optional(tensors, f"{module}.weight_g_idx")]
        make = partial(unpack.packed_integers, bits=weights["num_bits"], shape=shape, group=weights.get("group_size"))
        join(tensors, f"{module}.weight", shape, parts, make)
    for module in modules(tensors, ".weight_scale"):
        stored, weights = tensors.get(f"{module}.weight"), _scheme(module, groups)
        if stored and stored.dtype in EIGHT_BITS:
            block = weights.get("block_structure") or (weights.get("group_size") and (1, weights["group_size"]))
            parts = [f"{module}.weight", f"{module}.weight_scale", _zero_point(tensors, module, weights)]
            parts.append(optional(tensors, f"{module}.weight_g_idx"))
            join(tensors, f"{module}.weight", stored.shape, parts, partial(unpack.eight_bits, block=block))


def _zero_point(tensors: Tensors, module: str, weights: Settings) -> str | None:
    name = f"{module}.weight_zero_point"
    return optional(tensors, name) if weights.get("symmetric", True) else name


def _scheme(module: str, groups: list[Settings]) -> Settings:
    """A target is a module's name, a pattern or a class, and the more specific one wins."""
    targets = [(target, group["weights"]) for group in groups for target in group.get("targets", ())]
    by_name = [weights for target, weights in targets if target == module]
    by_pattern = [weights for target, weights in targets if target.startswith("re:") and re.match(target[3:], module)]
    kind = "Embedding" if "embed_tokens" in module else "Linear"
    by_class = [weights for target, weights in targets if target == kind]
    if not (found := [*by_name, *by_pattern, *by_class] or [group["weights"] for group in groups if len(groups) == 1]):
        raise StartupError(f"{module} is quantized, and none of the config_groups of quantization_config targets it.")
    scheme: Settings = found[0]
    return scheme
