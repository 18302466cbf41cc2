"""From a GGUF file's metadata to the config that transformers has for the same model.

What llama.cpp's converter leaves out, llama.cpp knows by the architecture's name, and so do the functions here.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.gguf.file import GgufTensor
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, biases, common, experts, layer_types


def require_architecture(name: object, architecture: object) -> None:
    if architecture not in ARCHITECTURES:
        raise StartupError(
            f"{name} is not supported: its architecture is {architecture}, "
            f"and tokenloom reads {', '.join(ARCHITECTURES)}."
        )


def read_config(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor]) -> Any:
    from transformers import AutoConfig

    architecture = metadata.get("general.architecture", "missing")
    if metadata.get("general.type", "model") != "model":
        raise ValueError(f"it holds no model: its general.type is {metadata['general.type']}")
    require_architecture(path, architecture)
    if "token_embd.weight" not in tensors:
        raise ValueError("it lacks the weight token_embd.weight")
    file = Metadata(metadata, tensors)
    options = ARCHITECTURES[architecture](file)
    file.refuse_unasked()
    return AutoConfig.for_model(**options)


def _llama(file: Metadata) -> Options:
    """Also Mistral and Mixtral."""
    window = file.get("attention.sliding_window", None) or None
    if file.get("expert_count", 0):
        options = common(file, "mixtral") | experts(file) | {"sliding_window": window}
    elif window:
        options = common(file, "mistral") | {"sliding_window": window}
    else:
        options = common(file, "llama") | biases(file)
    if "rope_freqs.weight" in file.tensors:  # Llama 3's scaling, worked out for each frequency
        options["rope_frequency_divisors"] = file.vector("rope_freqs.weight")
    return options


def _mistral3(file: Metadata) -> Options:
    options = _llama(file)
    if beta := file.get("attention.temperature_scale", 0):
        options["rope_parameters"]["llama_4_scaling_beta"] = beta
        options["model_type"] = "ministral3"
    return options


def _smollm3(file: Metadata) -> Options:
    return common(file, "smollm3") | biases(file) | {"no_rope_layer_interval": 4}


def _granite(file: Metadata) -> Options:
    if not file.get("rope.scaling.finetuned", True):
        raise ValueError(f"it turns rotary positions off with {file.prefix}rope.scaling.finetuned")
    options = common(file, "granitemoe") | experts(file) if file.get("expert_count", 0) else common(file, "granite")
    multipliers = {
        "attention_multiplier": file.get("attention.scale", 0) or file.head_size**-0.5,
        "embedding_multiplier": file.get("embedding_scale", 0) or 1.0,
        "residual_multiplier": file.get("residual_scale", 0) or 1.0,
        "logits_scaling": file.get("logit_scale", 0) or 1.0,
    }
    return options | biases(file) | multipliers


def _qwen2(file: Metadata) -> Options:
    return common(file, "qwen2")


def _qwen3(file: Metadata) -> Options:
    return common(file, "qwen3") | {"attention_bias": biases(file)["attention_bias"]}


def _qwen_experts(file: Metadata, *, shared: bool, normalize: bool = True) -> Options:
    def width(tensor: str) -> int:
        """Older files do not state it."""
        return file.tensors[f"blk.0.ffn_down_{tensor}.weight"].shape[-1]

    options = experts(file, "num_experts") | {"moe_intermediate_size": width("exps"), "norm_topk_prob": normalize}
    return options | ({"shared_expert_intermediate_size": width("shexp")} if shared else {})


def _qwen2_moe(file: Metadata) -> Options:
    return common(file, "qwen2_moe") | _qwen_experts(file, shared=True, normalize=False)


def _qwen3_moe(file: Metadata) -> Options:
    return common(file, "qwen3_moe") | _qwen_experts(file, shared=False)


def _qwen_hybrid(file: Metadata, model_type: str) -> Options:
    period = file.get("full_attention_interval", 4)
    recurrent = file.for_each_layer("attention.recurrent_layers", [(i + 1) % period for i in range(file.layers)])
    options = common(file, model_type)
    options["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return options | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[: file.layers]],
        "linear_conv_kernel_dim": file.get("ssm.conv_kernel"),
        "linear_key_head_dim": file.get("ssm.state_size"),
        "linear_num_key_heads": file.get("ssm.group_count"),
        "linear_num_value_heads": file.get("ssm.time_step_rank"),
        "linear_value_head_dim": file.get("ssm.inner_size") // file.get("ssm.time_step_rank"),
    }


def _qwen3_next(file: Metadata) -> Options:
    """Newer files split the fused projections, and that is all that sets Qwen3.5's layers apart."""
    model_type = "qwen3_next" if "blk.0.ssm_in.weight" in file.tensors else "qwen3_5_moe_text"
    return _qwen_hybrid(file, model_type) | _qwen_experts(file, shared=True)


def _qwen3_5(file: Metadata) -> Options:
    return _qwen_hybrid(file, "qwen3_5_text")


def _qwen3_5_moe(file: Metadata) -> Options:
    return _qwen_hybrid(file, "qwen3_5_moe_text") | _qwen_experts(file, shared=True)


def _gemma(file: Metadata) -> Options:
    return common(file, "gemma")


def _gemma_attention(file: Metadata, layers_of_27b: int) -> Options:
    """The 27B models scale their queries by another size than a head's, and the file does not say so."""
    width = file.get("embedding_length") // file.get("attention.head_count")
    return {
        "query_pre_attn_scalar": width if file.layers == layers_of_27b else file.head_size,
        "attn_logit_softcapping": file.get("attn_logit_softcapping", None) or None,
        "final_logit_softcapping": file.get("final_logit_softcapping", None) or None,
    }


def _gemma2(file: Metadata) -> Options:
    windows = {"sliding_window": file.get("attention.sliding_window", 4096), "layer_types": layer_types(file, 2)}
    return common(file, "gemma2") | _gemma_attention(file, 46) | windows


def _local_and_global_rotary(file: Metadata, options: Options) -> Options:
    local = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", 10_000.0)}
    return options | {"rope_parameters": {"full_attention": options["rope_parameters"], "sliding_attention": local}}


def _gemma3(file: Metadata) -> Options:
    options = _local_and_global_rotary(file, common(file, "gemma3_text")) | _gemma_attention(file, 62)
    if window := file.get("attention.sliding_window", 0):
        return options | {"sliding_window": window, "layer_types": layer_types(file, 6)}
    return options | {"layer_types": ["full_attention"] * file.layers}


def _gemma4(file: Metadata) -> Options:
    options, kinds = _local_and_global_rotary(file, common(file, "gemma4_text")), layer_types(file, 6)
    kv_heads, inner = (
        value if isinstance(value, list) else [value] * file.layers
        for value in (options["num_key_value_heads"], options["intermediate_size"])
    )
    local, full = kinds.index("sliding_attention"), kinds.index("full_attention")
    local_size = file.get("attention.key_length_swa")
    if {file.get(key, local_size) for key in ("attention.value_length_swa", "rope.dimension_count_swa")} != {
        local_size
    }:
        raise ValueError(f"its {file.prefix}rope.dimension_count_swa or value length differs from its key length")
    # The frequencies that are not rotated are divided by a huge number.
    divisors = file.vector("rope_freqs.weight")
    rotated = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1.0) / len(divisors)}
    options["rope_parameters"]["full_attention"] |= rotated
    if file.get("expert_count", 0):
        options |= {"enable_moe_block": True, "num_experts": file.get("expert_count")}
        options |= {"top_k_experts": file.get("expert_used_count")}
        options |= {"moe_intermediate_size": file.get("expert_feed_forward_length")}
    return options | {
        "layer_types": kinds,
        "sliding_window": file.get("attention.sliding_window"),
        "head_dim": local_size,
        "global_head_dim": file.head_size,
        "num_key_value_heads": kv_heads[local],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_k.weight" in file.tensors
        and f"blk.{full}.attn_v.weight" not in file.tensors,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": file.tensors.get(
            "per_layer_token_embd.weight", file.tensors["token_embd.weight"]
        ).shape[0],
        "final_logit_softcapping": file.get("final_logit_softcapping", None) or None,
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


def _gpt_oss(file: Metadata) -> Options:
    options = common(file, "gpt_oss") | experts(file)
    if options["rope_parameters"]["rope_type"] == "yarn":
        options["rope_parameters"]["truncate"] = False
    return options | {"sliding_window": file.get("attention.sliding_window"), "layer_types": layer_types(file, 2)}


ARCHITECTURES: dict[str, Callable[[Metadata], Options]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granite,
    "qwen2": _qwen2,
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen3_next,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi2": _phi2,
    "phi3": _phi3,
    "phimoe": _phimoe,
    "gpt-oss": _gpt_oss,
}
