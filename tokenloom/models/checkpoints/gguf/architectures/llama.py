"""Llama, Mistral, Mixtral, SmolLM3 and Llama 4."""

from tokenloom.models.checkpoints.gguf.conversion import MIXTRAL_NAMES, Conversion, mlp_names, paired_rotary
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, biases, common, experts


def _llama(file: Metadata) -> Options:
    """Also Mistral and Mixtral."""
    window = file.get("attention.sliding_window", None) or None
    if file.get("expert_count", 0):
        options = common(file, "mixtral") | experts(file) | {"sliding_window": window}
    elif window:
        options = common(file, "mistral") | {"sliding_window": window}
    else:
        options = common(file, "llama") | biases(file)
    return options | _divisors(file)


def _divisors(file: Metadata) -> Options:
    """Llama 3's scaling, worked out for each frequency."""
    return {"rope_frequency_divisors": file.vector("rope_freqs.weight")} if "rope_freqs.weight" in file.tensors else {}


def _mistral3(file: Metadata) -> Options:
    options = _llama(file)
    if beta := file.get("attention.temperature_scale", 0):
        options["rope_parameters"]["llama_4_scaling_beta"] = beta
        options["model_type"] = "ministral3"
    return options


def _smollm3(file: Metadata) -> Options:
    return common(file, "smollm3") | biases(file) | {"no_rope_layer_interval": 4}


def _llama4(file: Metadata) -> Options:
    """The file has none of the settings of its attention, so they are Scout's and Maverick's."""
    count, period = file.get("expert_count", 0), file.get("interleave_moe_layer_step")
    options = common(file, "llama4_text") | _divisors(file)
    if file.get("attention.sliding_window", None) == 0:  # MobileLLM rotates in all layers, and has no chunks
        options |= {"no_rope_layers": [1] * file.layers, "attention_chunk_size": None}
    return options | {
        "num_local_experts": count,
        "num_experts_per_tok": file.get("expert_used_count", 0),
        "moe_layers": list(range(period - 1, file.layers, period)) if count and period else [],
        "intermediate_size": file.get("expert_feed_forward_length"),
        "intermediate_size_mlp": options["intermediate_size"],
        "attention_bias": biases(file)["attention_bias"],
        "use_qk_norm": count != 128,
    }


_LLAMA4_NAMES = {
    "ffn_gate_inp": "feed_forward.router",
    **mlp_names("feed_forward"),
    **mlp_names("feed_forward.experts.{}", "_exps"),
    **mlp_names("feed_forward.shared_expert", "_shexp"),
}
LLAMA4 = Conversion(_llama4, _LLAMA4_NAMES)
LLAMA = Conversion(_llama, MIXTRAL_NAMES, [paired_rotary])
MISTRAL3 = Conversion(_mistral3, MIXTRAL_NAMES, [paired_rotary])
SMOLLM3 = Conversion(_smollm3, undo=[paired_rotary])
