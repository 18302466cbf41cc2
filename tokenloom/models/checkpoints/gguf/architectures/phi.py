"""Phi-2, Phi-3 and 4, and Phi-3.5-MoE."""

from tokenloom.models.checkpoints.gguf.conversion import MIXTRAL_NAMES, Conversion
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, biases, common, experts

_PHI2_NAMES = {
    "output_norm": "model.final_layernorm",
    "attn_output": "self_attn.dense",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


def _phi2(file: Metadata) -> Options:
    options = common(file, "phi", eps="layer_norm_epsilon")
    options["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return options | {"layer_norm_eps": options["rms_norm_eps"]}


def _phi3(file: Metadata, model_type: str = "phi3") -> Options:
    return common(file, model_type) | {
        "sliding_window": file.get("attention.sliding_window", None) or None,
        "original_max_position_embeddings": file.get(
            "rope.scaling.original_context_length", file.get("context_length")
        ),
    }


def _phimoe(file: Metadata) -> Options:
    options = _phi3(file, "phimoe") | experts(file) | biases(file)
    options["lm_head_bias"] = "output.bias" in file.tensors
    if gain := options["rope_parameters"].get("attention_factor"):
        options["rope_parameters"] |= {"short_mscale": gain, "long_mscale": gain}
    return options


PHI2 = Conversion(_phi2, _PHI2_NAMES)
PHI3 = Conversion(_phi3, {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"})
PHIMOE = Conversion(_phimoe, MIXTRAL_NAMES)
