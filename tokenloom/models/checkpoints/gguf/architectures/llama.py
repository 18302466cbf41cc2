"""Llama, Mistral, Mixtral, SmolLM3 and Llama 4."""

from tokenloom.models.checkpoints.gguf.conversion import MIXTRAL_NAMES, Conversion, paired_rotary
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


LLAMA = Conversion(_llama, MIXTRAL_NAMES, [paired_rotary])
MISTRAL3 = Conversion(_mistral3, MIXTRAL_NAMES, [paired_rotary])
SMOLLM3 = Conversion(_smollm3, undo=[paired_rotary])
