"""GLM-4 and GLM-4.5."""

from tokenloom.models.checkpoints.gguf.conversion import DEEPSEEK_NAMES, Conversion
from tokenloom.models.checkpoints.gguf.metadata import (
    Metadata,
    Options,
    biases,
    common,
    prediction_layers,
    sigmoid_experts,
)

_GLM4_NAMES = {
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
    "ffn_up": "mlp.gate_up_proj",
}


def _glm(file: Metadata, model_type: str) -> Options:
    options = common(file, model_type) | {"attention_bias": biases(file)["attention_bias"]}
    options["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return options


def _glm4(file: Metadata) -> Options:
    if "rope.dimension_sections" in file.values:  # the converter then reorders the queries and keys
        raise ValueError(f"it is GLM-4V's, by its {file.prefix}rope.dimension_sections, which tokenloom does not read")
    return _glm(file, "glm4")


def _glm4_moe(file: Metadata) -> Options:
    options = _glm(file, "glm4_moe") | sigmoid_experts(file) | prediction_layers(file)
    return options | {"use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors}


GLM4 = Conversion(_glm4, _GLM4_NAMES)
GLM4_MOE = Conversion(_glm4_moe, DEEPSEEK_NAMES, predicts=True)
