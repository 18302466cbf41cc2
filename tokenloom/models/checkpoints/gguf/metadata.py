"""A GGUF file's settings, and the options of a transformers config that most architectures take from them."""

import re
from collections.abc import Mapping
from typing import Any

from gguf import ExpertGatingFuncType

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
        """A setting that all layers share. A hybrid lists 0 for the layers that have no such part."""
        value = self.for_each_layer(key, default)
        if isinstance(value, list) and len(set(value) - {0}) > 1:
            raise ValueError(f"its {self.prefix}{key} differs between layers, which tokenloom does not read")
        return max(value) if isinstance(value, list) else value

    def listed(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """A setting's value for each layer."""
        value = self.for_each_layer(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, tensor: str) -> bool:
        """Whether any layer has a tensor of this name."""
        return any(f"blk.{layer}.{tensor}" in self.tensors for layer in range(self.layers))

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


def common(
    file: Metadata, model_type: str, *, eps: str = "layer_norm_rms_epsilon", head_size: int = 0, uneven: bool = False
) -> Options:
    """If the layers are `uneven`, the inner size and the number of key heads are lists."""
    heads, head_size = file.get("attention.head_count"), head_size or file.head_size
    get = file.listed if uneven else file.get
    return {
        "model_type": model_type,
        "hidden_size": file.get("embedding_length"),
        "intermediate_size": get("feed_forward_length", 0),
        "num_hidden_layers": file.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": file.get("context_length"),
        "rms_norm_eps": file.get(f"attention.{eps}"),
        "rope_parameters": _rotary(file, head_size),
        **tables(file),
    }


def tables(file: Metadata) -> Options:
    return {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _rotary(file: Metadata, head_size: int) -> Options:
    rotary = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", 10_000.0)}
    if (rotated := file.get("rope.dimension_count", head_size)) != head_size:
        rotary["partial_rotary_factor"] = (rotated + 1e-6) / head_size  # transformers rounds the product down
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


def with_local_rotary(file: Metadata, options: Options, theta: float = 10_000.0) -> Options:
    """Layers with a window have frequencies of their own, which are never scaled."""
    local = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", theta)}
    return options | {"rope_parameters": {"full_attention": options["rope_parameters"], "sliding_attention": local}}


def biases(file: Metadata) -> Options:
    return {"attention_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"), "mlp_bias": file.has("ffn_up.bias")}


def experts(file: Metadata, count: str = "num_local_experts") -> Options:
    return {count: file.get("expert_count"), "num_experts_per_tok": file.get("expert_used_count")}


def prediction_layers(file: Metadata) -> Options:
    return {"num_nextn_predict_layers": file.get("nextn_predict_layers", 0)}


def require_sigmoid(file: Metadata) -> None:
    """A file that does not say how experts are scored has a softmax, unless it has a bias to choose them by."""
    unstated = ExpertGatingFuncType.SIGMOID if file.has("exp_probs_b.bias") else ExpertGatingFuncType.SOFTMAX
    if (gating := file.get("expert_gating_func", 0) or unstated) != ExpertGatingFuncType.SIGMOID:
        raise ValueError(
            f"its experts are not scored by a sigmoid ({file.prefix}expert_gating_func is {gating:d}), "
            "which tokenloom does not read in this architecture"
        )


def sigmoid_experts(file: Metadata) -> Options:
    """DeepSeek V3's routing, which other families have taken over with its names."""
    require_sigmoid(file)
    return experts(file, "n_routed_experts") | {
        "moe_intermediate_size": file.get("expert_feed_forward_length"),
        "n_shared_experts": file.get("expert_shared_count", 0),
        "first_k_dense_replace": file.get("leading_dense_block_count", 0),
        "n_group": file.get("expert_group_count", 0) or 1,
        "topk_group": file.get("expert_group_used_count", 0) or 1,
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "routed_scaling_factor": file.get("expert_weights_scale", 0) or 1.0,
    }


def layer_types(file: Metadata, period: int) -> list[str]:
    """The last layer of each period attends to every position, unless the file lists the layers with a window."""
    pattern = file.for_each_layer("attention.sliding_window_pattern", period)
    windowed = pattern if isinstance(pattern, list) else [not pattern or (i + 1) % pattern for i in range(file.layers)]
    return ["sliding_attention" if each else "full_attention" for each in windowed]
