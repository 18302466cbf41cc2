"""Qwen2 and Qwen3, dense and with experts, and the language models of those that see."""

from typing import Any

from tokenloom.models.checkpoints.gguf.conversion import Conversion, Tensors, matching, reshaped
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, biases, common, experts


def _qwen2(file: Metadata) -> Options:
    return common(file, "qwen2")


def _qwen3(file: Metadata) -> Options:
    return common(file, "qwen3") | {"attention_bias": biases(file)["attention_bias"]}


def qwen_experts(file: Metadata, *, shared: bool, normalize: bool = True) -> Options:
    def width(tensor: str) -> int:
        """Older files do not state it."""
        return file.tensors[f"blk.0.ffn_down_{tensor}.weight"].shape[-1]

    options = experts(file, "num_experts") | {"moe_intermediate_size": width("exps"), "norm_topk_prob": normalize}
    return options | ({"shared_expert_intermediate_size": width("shexp")} if shared else {})


def _qwen2_moe(file: Metadata) -> Options:
    return common(file, "qwen2_moe") | qwen_experts(file, shared=True, normalize=False)


def _qwen3_moe(file: Metadata) -> Options:
    return common(file, "qwen3_moe") | qwen_experts(file, shared=False)


def with_axes(file: Metadata, options: Options) -> Options:
    """How a head's rotary frequencies are shared between a picture's time, rows and columns."""
    if sections := file.for_each_layer("rope.dimension_sections", None):
        options["rope_parameters"]["mrope_section"] = sections[:3]
    return options


def _qwen2_vl(file: Metadata) -> Options:
    return with_axes(file, common(file, "qwen2_5_vl_text"))


def _qwen3_vl(file: Metadata, model_type: str = "qwen3_vl_text") -> Options:
    if (deep := file.get("n_deepstack_layers", 0)) >= file.layers:
        raise ValueError(f"its {file.prefix}n_deepstack_layers is not less than its number of layers")
    return with_axes(file, common(file, model_type)) | {"deepstack_layers": deep}


def _qwen3_vl_moe(file: Metadata) -> Options:
    return _qwen3_vl(file, "qwen3_vl_moe_text") | qwen_experts(file, shared=False)


def flat_shared_gates(tensors: Tensors, config: Any) -> None:
    for name, stored in matching(tensors, r"\.shared_expert_gate\.weight$"):
        tensors[name] = reshaped(stored, 1, stored.count)


QWEN2 = Conversion(_qwen2)
QWEN2_MOE = Conversion(_qwen2_moe, undo=[flat_shared_gates])
QWEN2_VL = Conversion(_qwen2_vl)
QWEN3 = Conversion(_qwen3)
QWEN3_MOE = Conversion(_qwen3_moe)
QWEN3_VL = Conversion(_qwen3_vl)
QWEN3_VL_MOE = Conversion(_qwen3_vl_moe)
