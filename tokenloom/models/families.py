"""Each family of models as data: the shape of its decoder, and the names of its weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenloom.kernels.ops import Activation

_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
}
# The other kinds change with the length of the sequence, which would leave cached keys out of date.
_STATIC_ROTARY = ("linear", "llama3", "yarn")


class UnsupportedError(Exception):
    """The decoder does not implement something that the config asks for."""


@dataclass(frozen=True, kw_only=True)
class Names:
    """Where a family keeps its weights. Those of a layer are relative to `layer`."""

    root: str  # before all but the head, except in checkpoints saved from the bare network
    tokens: str
    positions: str | None = None
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]
    query_norm: str | None = None
    key_norm: str | None = None
    out: str
    mlp_norm: str
    up: tuple[str, ...]  # the gate comes first, in a gated MLP
    down: str
    final_norm: str
    head: tuple[str, ...] = ("lm_head",)  # any one of these
    transposed: bool = False  # a layer's matrices are stored [inputs, outputs]
    qkv_by_head: bool = False  # the fused rows run q, k, v of one head, then of the next


@dataclass(frozen=True)
class Rotary:
    frequencies: Tensor
    gain: float = 1.0
    interleaved: bool = False  # the checkpoint pairs dimensions (0, 1), (2, 3) and so on


@dataclass(frozen=True, kw_only=True)
class Architecture:
    names: Names
    width: int
    hidden: int
    inner: int
    context: int
    heads: int
    kv_heads: int
    head_size: int
    scales: tuple[float, ...]  # of the attention scores, for each layer
    windows: tuple[int, ...]  # for each layer; 0 is none
    norm: Literal["rms", "layer"]
    eps: float
    activation: Activation
    rotary: Rotary | None
    parallel: bool = False  # attention and the MLP both read the layer's input
    biased: frozenset[str]  # which of qkv, out, mlp and head have a bias
    tied: bool


def describe(config: Any) -> Architecture:
    """Read a transformers config, or say which of its options the decoder lacks."""
    if config.model_type not in _FAMILIES or not type(config).__module__.startswith("transformers.models."):
        raise UnsupportedError(f"model_type {config.model_type}")
    for option, plain in (("quantization_config", None), ("add_cross_attention", False), ("is_causal", True)):
        if getattr(config, option, plain) != plain:
            raise UnsupportedError(option)
    return _FAMILIES[config.model_type](config)


def _shared(config: Any, activation: str, inner: int | None) -> dict[str, Any]:
    if activation not in _ACTIVATIONS:
        raise UnsupportedError(f"activation {activation}")
    return {
        "width": config.vocab_size,
        "hidden": config.hidden_size,
        "inner": inner or 4 * config.hidden_size,
        "context": config.max_position_embeddings,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_attention_heads,
        "head_size": _head_size(config),
        "scales": (_head_size(config) ** -0.5,) * config.num_hidden_layers,
        "windows": (0,) * config.num_hidden_layers,
        "activation": _ACTIVATIONS[activation],
        "tied": config.tie_word_embeddings,
    }


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _frequencies(theta: float, size: int) -> Tensor:
    frequencies: Tensor = 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    return frequencies


def _rotary(config: Any, partial: bool = False) -> Rotary:
    options = config.rope_parameters
    share = options.get("partial_rotary_factor", 1.0)
    size = int(_head_size(config) * share)
    if size % 2 or (share != 1 and not partial):
        raise UnsupportedError(f"partial_rotary_factor {share}")
    if options["rope_type"] == "default":
        return Rotary(_frequencies(options["rope_theta"], size))
    if options["rope_type"] not in _STATIC_ROTARY:
        raise UnsupportedError(f"rope_type {options['rope_type']}")
    return Rotary(*ROPE_INIT_FUNCTIONS[options["rope_type"]](config))


def _gpt2(config: Any) -> Architecture:
    names = Names(
        root="transformer.",
        tokens="wte",
        positions="wpe",
        layer="h",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        out="attn.c_proj",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        final_norm="ln_f",
        transposed=True,
    )
    scale = _head_size(config) ** -0.5 if config.scale_attn_weights else 1.0
    scales = tuple(scale / (i + 1 if config.scale_attn_by_inverse_layer_idx else 1) for i in range(config.n_layer))
    shared = _shared(config, config.activation_function, config.n_inner)
    shared["scales"] = scales
    return Architecture(
        **shared,
        names=names,
        norm="layer",
        eps=config.layer_norm_epsilon,
        rotary=None,
        biased=frozenset({"qkv", "out", "mlp"}),
    )


def _gptj(config: Any) -> Architecture:
    if not config.rotary_dim:
        raise UnsupportedError("rotary_dim null")
    names = Names(
        root="transformer.",
        tokens="wte",
        layer="h",
        attention_norm="ln_1",
        qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        out="attn.out_proj",
        mlp_norm="ln_1",
        up=("mlp.fc_in",),
        down="mlp.fc_out",
        final_norm="ln_f",
    )
    return Architecture(
        **_shared(config, config.activation_function, config.n_inner),
        names=names,
        norm="layer",
        eps=config.layer_norm_epsilon,
        rotary=Rotary(_frequencies(10_000, config.rotary_dim), interleaved=True),
        parallel=True,
        biased=frozenset({"mlp", "head"}),
    )


def _gpt_neox(config: Any) -> Architecture:
    names = Names(
        root="gpt_neox.",
        tokens="embed_in",
        layer="layers",
        attention_norm="input_layernorm",
        qkv=("attention.query_key_value",),
        out="attention.dense",
        mlp_norm="post_attention_layernorm",
        up=("mlp.dense_h_to_4h",),
        down="mlp.dense_4h_to_h",
        final_norm="final_layer_norm",
        head=("embed_out", "lm_head"),
        qkv_by_head=True,
    )
    return Architecture(
        **_shared(config, config.hidden_act, config.intermediate_size),
        names=names,
        norm="layer",
        eps=config.layer_norm_eps,
        rotary=_rotary(config, partial=True),
        parallel=config.use_parallel_residual,
        biased=frozenset({"qkv", "out", "mlp"} if config.attention_bias else {"mlp"}),
    )


def _llama_like(config: Any, *, attention_bias: bool = False, mlp_bias: bool = False) -> Architecture:
    names = Names(
        root="model.",
        tokens="embed_tokens",
        layer="layers",
        attention_norm="input_layernorm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.o_proj",
        mlp_norm="post_attention_layernorm",
        up=("mlp.gate_proj", "mlp.up_proj"),
        down="mlp.down_proj",
        final_norm="norm",
    )
    return Architecture(
        **_shared(config, config.hidden_act, config.intermediate_size) | {"kv_heads": config.num_key_value_heads},
        names=names,
        norm="rms",
        eps=config.rms_norm_eps,
        rotary=_rotary(config),
        biased=frozenset(["qkv", "out"] * attention_bias + ["mlp"] * mlp_bias),
    )


def _llama(config: Any) -> Architecture:
    return _llama_like(config, attention_bias=config.attention_bias, mlp_bias=config.mlp_bias)


def _mistral(config: Any) -> Architecture:
    return replace(_llama_like(config), windows=(config.sliding_window or 0,) * config.num_hidden_layers)


def _qwen_windows(config: Any) -> tuple[int, ...]:
    windows = {"full_attention": 0, "sliding_attention": config.sliding_window}
    if unknown := [kind for kind in config.layer_types if windows.get(kind) is None]:
        raise UnsupportedError(f"layer_types {unknown[0]}")
    return tuple(windows[kind] for kind in config.layer_types)


def _qwen2(config: Any) -> Architecture:
    return replace(_llama_like(config), windows=_qwen_windows(config), biased=frozenset({"qkv"}))


def _qwen3(config: Any) -> Architecture:
    base = _llama_like(config, attention_bias=config.attention_bias)
    names = replace(base.names, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    return replace(base, names=names, windows=_qwen_windows(config))


_FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "gpt2": _gpt2,
    "gptj": _gptj,
    "gpt_neox": _gpt_neox,
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}
