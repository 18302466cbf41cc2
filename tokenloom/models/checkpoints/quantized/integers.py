"""AWQ and GPTQ: integers in 32-bit words."""

import re
from functools import partial

from tokenloom.models.checkpoints import unpack
from tokenloom.models.checkpoints.quantized.parts import Settings, Tensors, join, modules, optional, require
from tokenloom.models.checkpoints.stored import UnreadSchemeError


def awq(tensors: Tensors, settings: Settings) -> None:
    require("AWQ", settings, bits=(4,), version=("gemm",), format=("gemm",), checkpoint_format=("gemm",))
    if settings.get("zero_point") is False and not any(name.endswith(".qzeros") for name in tensors):
        raise UnreadSchemeError("AWQ with zero_point false")
    for module in modules(tensors, ".qweight"):
        join_awq(tensors, module, settings.get("group_size", 128))


def join_awq(tensors: Tensors, module: str, group: int) -> None:
    inputs, words = tensors[f"{module}.qweight"].shape
    parts: list[str | None] = [f"{module}.{part}" for part in ("qweight", "qzeros", "scales")]
    make = partial(unpack.awq, group=group if group > 0 else inputs)
    join(tensors, f"{module}.weight", (8 * words, inputs), parts, make)


def gptq(tensors: Tensors, settings: Settings) -> None:
    forms = ("gptq", "gptq_v2")
    require("GPTQ", settings, checkpoint_format=forms, format=forms, pack_dtype=("int32",))
    require("GPTQ", settings, rotation=(), adapter=(), is_marlin_format=())
    if "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format")):
        zeros: unpack.GptqZeros = "plain"
    else:
        zeros = "word less one" if "gptqmodel" in str(settings.get("meta")) else "each less one"
    for module in modules(tensors, ".qweight"):
        # GPTQModel's `dynamic` gives other settings to the modules that a pattern matches.
        rules = (settings.get("dynamic") or {}).items()
        own = settings | next((rule for key, rule in rules if re.match(key.removeprefix("+:"), module)), {})
        join_gptq(tensors, module, own, zeros)


def join_gptq(tensors: Tensors, module: str, settings: Settings, zeros: unpack.GptqZeros) -> None:
    # In three bits a zero point may straddle two words, and GPTQModel has changed how it takes one from those.
    require("GPTQ", settings, bits=(2, 4, 8) if zeros == "word less one" else (2, 3, 4, 8))
    words, outputs = tensors[f"{module}.qweight"].shape
    inputs, group = words * 32 // settings["bits"], settings.get("group_size", -1)
    parts = [*(f"{module}.{part}" for part in ("qweight", "qzeros", "scales")), optional(tensors, f"{module}.g_idx")]
    if settings.get("desc_act") and 0 < group < inputs:
        parts[-1] = f"{module}.g_idx"
    make = partial(unpack.gptq, bits=settings["bits"], group=group if group > 0 else inputs, zeros=zeros)
    join(tensors, f"{module}.weight", (outputs, inputs), parts, make)
