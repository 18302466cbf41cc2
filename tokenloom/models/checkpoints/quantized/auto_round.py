"""AutoRound's own format, which packs each matrix as GPTQ, AWQ or compressed-tensors would."""

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.quantized.floats import fp8, join_fp4
from tokenloom.models.checkpoints.quantized.integers import join_awq, join_gptq
from tokenloom.models.checkpoints.quantized.parts import Settings, Tensors, modules, require
from tokenloom.models.checkpoints.stored import UnreadSchemeError

_DATA_TYPES = ("int", "fp", "float", "fp8", "mx_fp", "mx_fp4", "mx_fp8", "mx_fp_rceil", "nv_fp", "nv_fp4")
_ROTATIONS = ("rotation_config", "hadamard_config", "spinquant_config")


def auto_round(tensors: Tensors, settings: Settings) -> None:
    schemes = [settings, *(settings.get("extra_config") or {}).values()]
    for scheme in schemes:
        require("AutoRound", scheme, data_type=_DATA_TYPES, **dict.fromkeys(_ROTATIONS, ()))
    packing = settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq"
    if "marlin" in packing:
        raise UnreadSchemeError(f"AutoRound with packing_format {packing}")
    groups = [scheme["group_size"] for scheme in schemes if "group_size" in scheme]
    for module in modules(tensors, ".qweight"):
        _join_integers(tensors, module, packing, groups)
    for module in modules(tensors, ".weight_packed"):
        join_fp4(tensors, module, "weight_packed", "weight_global_scale")
    fp8(tensors, settings)


def _join_integers(tensors: Tensors, module: str, packing: str, groups: list[int]) -> None:
    """The shapes tell a matrix's width and group. extra_config may have them under the names of another loader."""
    for part in ("qzeros", "scales"):
        if f"{module}.{part}" not in tensors:
            raise StartupError(f"The quantized weight {module}.weight lacks its {module}.{part}.")
    rows, (count, outputs) = tensors[f"{module}.qweight"].shape[0], tensors[f"{module}.scales"].shape
    bits = 32 * tensors[f"{module}.qzeros"].shape[1] // outputs
    inputs = rows if "awq" in packing else 32 * rows // bits
    group = next((each for each in groups if each > 0 and -(-inputs // each) == count), inputs)
    if "awq" in packing:
        require("AutoRound's AWQ packing", {"bits": bits}, bits=(4,))
        join_awq(tensors, module, group)
    else:
        less_one = "gptq" in packing and "gptqmodel" not in packing
        join_gptq(tensors, module, {"bits": bits, "group_size": group}, "each less one" if less_one else "plain")
