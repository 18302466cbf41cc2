"""Quantized safetensors: AWQ, GPTQ, compressed-tensors, FP8 and MXFP4.

Each stores a matrix as several tensors. Here they become one entry, `<module>.weight`, that keeps the file's values.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import QuantizedWeight
from tokenloom.models.checkpoints import unpack
from tokenloom.models.checkpoints.source import Source
from tokenloom.models.checkpoints.stored import StoredTensor, UnreadSchemeError, reading

Tensors = dict[str, StoredTensor]
Settings = dict[str, Any]

_EIGHT_BITS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
# How the makers' kernels would round activations and the KV cache. Ours keep more precision, so they need none of it.
_ACTIVATION_SCALES = re.compile(
    r"[._]((input|output)_(scale|zero_point)|activation_scale|input_scale_ub)$|\.(q|k|v|kv|prob)_(scale|zero_point)$"
)
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "mxfp8-quantized"),
)


def read_quantized(tensors: Tensors, settings: Settings, config: Any, model: str) -> Tensors:
    """The tensors with the parts of each quantized matrix joined. The config loses its `quantization_config`."""
    if not settings:
        return tensors
    method = str(settings.get("quant_method")).lower()
    if method not in _METHODS:
        raise UnreadSchemeError(f"quant_method {method}")
    joined = {name: stored for name, stored in tensors.items() if not _ACTIVATION_SCALES.search(name)}
    with reading(f"the {method} quantization of {model}"):
        _METHODS[method](joined, settings)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return joined


def stated_quantization(config: Any) -> Settings:
    stated = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    return dict(next(filter(None, stated), {}))


def quantization_aside(tensors: Tensors, source: Source) -> Settings:
    """The settings that older tools write to a file of their own, and not to config.json."""
    if any(name.endswith(".weight_scale") for name in tensors) and (own := source.json("hf_quant_config.json")):
        return {"quant_method": "modelopt", **own}
    if any(name.endswith(".qweight") for name in tensors):
        if own := source.json("quantize_config.json"):
            return {"quant_method": "gptq", **own}
        if own := source.json("quant_config.json"):
            return {"quant_method": "awq", "bits": own.get("w_bit"), "group_size": own.get("q_group_size"), **own}
    return {}


def _require(method: str, settings: Settings, **allowed: tuple[Any, ...]) -> None:
    for option, values in allowed.items():
        value = settings.get(option) or None
        if value is not None and (value.lower() if isinstance(value, str) else value) not in values:
            raise UnreadSchemeError(f"{method} with {option} {str(value)[:60]}")


def _modules(tensors: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _join(
    tensors: Tensors, name: str, shape: tuple[int, ...], parts: list[str | None], make: Callable[..., QuantizedWeight]
) -> None:
    """Replace the parts by one entry, which is read by calling `make` with them."""
    if missing := [part for part in parts if part and part not in tensors]:
        raise StartupError(f"The quantized weight {name} lacks its {missing[0]}.")
    stored = [tensors.pop(part) if part else None for part in parts]
    size, path = sum(part.size for part in stored if part), next(part.path for part in stored if part)
    tensors[name] = StoredTensor(shape, None, size, lambda: make(*(part and part.dense() for part in stored)), path)


def _optional(tensors: Tensors, name: str) -> str | None:
    return name if name in tensors else None


def _awq(tensors: Tensors, settings: Settings) -> None:
    _require("AWQ", settings, bits=(4,), version=("gemm",), format=("gemm",), checkpoint_format=("gemm",))
    if settings.get("zero_point") is False and not any(name.endswith(".qzeros") for name in tensors):
        raise UnreadSchemeError("AWQ with zero_point false")
    for module in _modules(tensors, ".qweight"):
        inputs, words = tensors[f"{module}.qweight"].shape
        group = settings.get("group_size", 128)
        parts: list[str | None] = [f"{module}.{part}" for part in ("qweight", "qzeros", "scales")]
        make = partial(unpack.awq, group=group if group > 0 else inputs)
        _join(tensors, f"{module}.weight", (8 * words, inputs), parts, make)


def _gptq(tensors: Tensors, settings: Settings) -> None:
    forms = ("gptq", "gptq_v2")
    _require("GPTQ", settings, checkpoint_format=forms, format=forms, pack_dtype=("int32",))
    _require("GPTQ", settings, rotation=(), adapter=(), is_marlin_format=())
    if "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format")):
        zeros: unpack.GptqZeros = "plain"
    else:
        zeros = "word less one" if "gptqmodel" in str(settings.get("meta")) else "each less one"
    for module in _modules(tensors, ".qweight"):
        # GPTQModel's `dynamic` gives other settings to the modules that a pattern matches.
        rules = (settings.get("dynamic") or {}).items()
        own = settings | next((rule for key, rule in rules if re.match(key.removeprefix("+:"), module)), {})
        _require("GPTQ", own, bits=(4, 8))
        words, outputs = tensors[f"{module}.qweight"].shape
        inputs, group = words * 32 // own["bits"], own.get("group_size", -1)
        parts = [
            *(f"{module}.{part}" for part in ("qweight", "qzeros", "scales")),
            _optional(tensors, f"{module}.g_idx"),
        ]
        if own.get("desc_act") and 0 < group < inputs:
            parts[-1] = f"{module}.g_idx"
        make = partial(unpack.gptq, bits=own["bits"], group=group if group > 0 else inputs, zeros=zeros)
        _join(tensors, f"{module}.weight", (outputs, inputs), parts, make)


def _compressed_tensors(tensors: Tensors, settings: Settings) -> None:
    method = "compressed-tensors"
    _require(method, settings, format=(*_COMPRESSED_FORMATS, "mixed-precision"), transform_config=())
    _require(f"{method} sparsity", settings.get("sparsity_config") or {}, format=("dense",))
    groups = [group for group in settings["config_groups"].values() if group.get("weights")]
    for group in groups:
        _require(method, group, format=_COMPRESSED_FORMATS)
        _require(method, group["weights"], num_bits=(4, 8), strategy=("tensor", "channel", "group", "block"))
    for module in _modules(tensors, ".weight_packed"):
        packed, weights = tensors[f"{module}.weight_packed"], _scheme(module, groups)
        parts: list[str | None] = [f"{module}.weight_packed", f"{module}.weight_scale"]
        if packed.dtype == torch.uint8:
            _join(tensors, f"{module}.weight", (packed.shape[0], 2 * packed.shape[1]), parts, unpack.mxfp4)
            continue
        if (stated := tensors.pop(f"{module}.weight_shape", None)) is None:
            raise StartupError(f"The quantized weight {module}.weight lacks its {module}.weight_shape.")
        shape = tuple(stated.dense().tolist())
        parts += [_zero_point(tensors, module, weights), _optional(tensors, f"{module}.weight_g_idx")]
        make = partial(unpack.packed_integers, bits=weights["num_bits"], shape=shape, group=weights.get("group_size"))
        _join(tensors, f"{module}.weight", shape, parts, make)
    for module in _modules(tensors, ".weight_scale"):
        stored, weights = tensors.get(f"{module}.weight"), _scheme(module, groups)
        if stored and stored.dtype in _EIGHT_BITS:
            block = weights.get("block_structure") or (weights.get("group_size") and (1, weights["group_size"]))
            parts = [f"{module}.weight", f"{module}.weight_scale", _zero_point(tensors, module, weights)]
            parts.append(_optional(tensors, f"{module}.weight_g_idx"))
            _join(tensors, f"{module}.weight", stored.shape, parts, partial(unpack.eight_bits, block=block))


def _zero_point(tensors: Tensors, module: str, weights: Settings) -> str | None:
    name = f"{module}.weight_zero_point"
    return _optional(tensors, name) if weights.get("symmetric", True) else name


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


def _fp8(tensors: Tensors, settings: Settings) -> None:
    """Despite its name, DeepSeek's weight_scale_inv multiplies the values, as weight_scale does."""
    make = partial(unpack.eight_bits, block=settings.get("weight_block_size"))
    for name, stored in list(tensors.items()):
        if stored.dtype in _EIGHT_BITS and len(stored.shape) == 3:
            _unstack(tensors, name, {"": ".weight", "_scale_inv": ".weight_scale_inv", "_scale": ".weight_scale"})
    for name, stored in list(tensors.items()):
        scale = _optional(tensors, f"{name}_scale_inv") or _optional(tensors, f"{name}_scale")
        if scale and stored.dtype in _EIGHT_BITS[:2]:
            _join(tensors, name, stored.shape, [name, scale], make)


def _modelopt(tensors: Tensors, settings: Settings) -> None:
    settings = settings.get("quantization", settings)
    _require("ModelOpt", settings, quant_algo=("fp8", "fp8_per_channel_per_token"))
    _fp8(tensors, {})


def _mxfp4(tensors: Tensors, settings: Settings) -> None:
    for stack in _modules(tensors, "_blocks"):
        _unstack(tensors, stack, {"_blocks": ".blocks", "_scales": ".scales", "_bias": ".bias"})
    for module in _modules(tensors, ".blocks"):
        outputs, groups, _ = tensors[f"{module}.blocks"].shape
        _join(
            tensors, f"{module}.weight", (outputs, 32 * groups), [f"{module}.blocks", f"{module}.scales"], unpack.mxfp4
        )


def _unstack(tensors: Tensors, stack: str, suffixes: dict[str, str]) -> None:
    """Give each expert of `<prefix>.<projection>` tensors of its own, as `<prefix>.<number>.<projection>`."""
    prefix, _, projection = stack.rpartition(".")
    for old, new in suffixes.items():
        if stored := tensors.pop(stack + old, None):
            tensors |= {f"{prefix}.{n}.{projection}{new}": stored.expert(n) for n in range(stored.shape[0])}


_METHODS: dict[str, Callable[[Tensors, Settings], None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
