"""A GGUF file's settings, and the options of a transformers config that most architectures take from them."""

import re
from collections.abc import Mapping
from typing import Any

from tokenloom.models.checkpoints.gguf.file import GgufTensor

Options = dict[str, Any]

_REQUIRED: Any = object()
# Settings that change the arithmetic. One that no function here has asked for is refused, unless it is neutral.
_ARITHMETIC = re.compile(r"^(attention|rope|expert_(weights|gating|group))|(_scale|softcapping)$")
_NEUTRAL = {
    "attention.causal": (True,),
    **dict.fromkeys(("expert_weights_scale", "expert_group_count", "expert_group_used_count"), (0, 1)),
    **dict.fromkeys(("expert_gating_func", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), (1,)),
}  # for any other, 0
# The sections share the rotary dimensions between an image's axes, and text has one position for all of them.
_HARMLESS = ("rope.scaling.finetuned", "rope.scaling.original_context_length", "rope.dimension_sections")


class Metadata:
    """An architecture's own settings, without its prefix, beside the file's tensors."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor]) -> None:
        self.prefix = f"{metadata.get('general.architecture')}."
        self.values = {key.removeprefix(self.prefix): v for key, v in metadata.items() if key.startswith(self.prefix)}
        self.tensors = tensors
        self.asked = set(_HARMLESS)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A setting that all layers share."""
        value = self.for_each_layer(key, default)
        if isinstance(value, list) and len(set(value)) != 1:
            raise ValueError(f"its {self.prefix}{key} differs between layers, which tokenloom does not read")
        return value[0] if isinstance(value, list) else value

    def for_each_layer(self, key: str, default: Any = _REQUIRED) -> Any:
        self.asked.add(key)
        if key not in self.values and default is _REQUIRED:
            raise ValueError(f"it lacks the setting {self.prefix}{key}")
        return self.values.get(key, default)

    def vector(self, name: str) -> list[float]:
        values: list[float] = self.tensors[name].stored().dense().tolist()
        return values

    @property
    def layers(self) -> int:
        """Those past them predict further tokens, for speculative decoding."""
        return int(self.get("block_count") - self.get("nextn_predict_layers", 0))

    @property
    def head_size(self) -> int:
        size = self.get("attention.key_length", self.get("embedding_length") // self.get("attention.head_count"))
        if self.get("attention.value_length", size) != size:
            raise ValueError(f"its {self.prefix}attention.value_length differs from its key length")
        return int(size)

    def refuse_unasked(self) -> None:
        for key, value in self.values.items():
            if key not in self.asked and _ARITHMETIC.search(key) and value not in _NEUTRAL.get(key, (0,)):
                raise ValueError(f"it sets {self.prefix}{key} to {value}, which tokenloom does not read")


def common(file: Metadata, model_type: str, *, theta: float = 10_000.0, eps: str = "layer_norm_rms_epsilon") -> Options:
    heads = file.get("attention.head_count")
    get = file.for_each_layer if model_type == "gemma4_text" else file.get
    return {
        "model_type": model_type,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": file.get("embedding_length"),
        "intermediate_size": get("feed_forward_length", 0),
        "num_hidden_layers": file.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", heads),
        "head_dim": file.head_size,
        "max_position_embeddings": file.get("context_length"),
        "rms_norm_eps": file.get(f"attention.{eps}"),
        "rope_parameters": _rotary(file, theta),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _rotary(file: Metadata, theta: float) -> Options:
    rotary = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", theta)}
    if (rotated := file.get("rope.dimension_count", file.head_size)) != file.head_size:
        rotary["partial_rotary_factor"] = (rotated + 1e-6) / file.head_size  # transformers rounds the product down
    kind = file.get("rope.scaling.type", "linear")
    factor = float(file.get("rope.scaling.factor", file.get("rope.scale_linear", 0)) or 1)
    original = file.get("rope.scaling.original_context_length", file.get("context_length"))
    if "rope_factors_long.weight" in file.tensors:
        return rotary | {
            "rope_type": "longrope",
            "long_factor": file.vector("rope_factors_long.weight"),
            "short_factor": file.vector("rope_factors_short.weight"),
            "original_max_position_embeddings": original,
            "factor": file.get("context_length") / original,
            "attention_factor": file.get("rope.scaling.attn_factor", 1.0),
        }
    if kind == "yarn":
        rotary |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        names = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attn_factor": "attention_factor"}
        rotary |= {name: value for key, name in names.items() if (value := file.get(f"rope.scaling.yarn_{key}", None))}
        if multiplier := file.get("rope.scaling.yarn_log_multiplier", None):
            rotary |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    elif kind == "linear" and factor != 1:
        rotary |= {"rope_type": "linear", "factor": factor}
    elif kind not in ("linear", "none"):
        raise ValueError(f"its {file.prefix}rope.scaling.type is {kind}, which tokenloom does not read")
    return rotary


def biases(file: Metadata) -> Options:
    return {"attention_bias": "blk.0.attn_q.bias" in file.tensors, "mlp_bias": "blk.0.ffn_up.bias" in file.tensors}


def experts(file: Metadata, count: str = "num_local_experts") -> Options:
    return {count: file.get("expert_count"), "num_experts_per_tok": file.get("expert_used_count")}


def layer_types(file: Metadata, period: int) -> list[str]:
    """The last layer of each period attends to every position, unless the file lists the layers with a window."""
    pattern = file.for_each_layer("attention.sliding_window_pattern", period)
    windowed = pattern if isinstance(pattern, list) else [not pattern or (i + 1) % pattern for i in range(file.layers)]
    return ["sliding_attention" if each else "full_attention" for each in windowed]
