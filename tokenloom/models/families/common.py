"""What most families share: the options that transformers' configs name alike, and Llama's names for weights."""

from collections.abc import Sequence
from typing import Any

from tokenloom.errors import StartupError
from tokenloom.kernels.ops import Activation
from tokenloom.models.architecture import Architecture, Head
from tokenloom.models.layers import Mlp, Router, SelfAttention
from tokenloom.models.layers.layer import AnyLayer
from tokenloom.models.reader import Projection, RmsNorm
from tokenloom.models.rotary import head_size, scaled_context
from tokenloom.models.unsupported import UnsupportedError, require

_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
}


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"activation {name}")
    return _ACTIVATIONS[name]


def rms(config: Any, name: str | None) -> RmsNorm:
    return RmsNorm(name, config.rms_norm_eps)


def layer_types(config: Any, *known: str) -> Sequence[str]:
    types: Sequence[str] = config.layer_types
    if unknown := [kind for kind in types if kind not in known]:
        raise UnsupportedError(f"layer_types {unknown[0]}")
    if len(types) != config.num_hidden_layers:
        raise StartupError(
            f"The config has {len(types)} layer_types, and num_hidden_layers {config.num_hidden_layers}."
        )
    return types


def windows(config: Any) -> list[int]:
    """Each layer's sliding window, or 0."""
    known = ("full_attention", "sliding_attention") if config.sliding_window else ("full_attention",)
    return [config.sliding_window if kind == "sliding_attention" else 0 for kind in layer_types(config, *known)]


def attention(
    config: Any, name: str = "self_attn", *, bias: bool = False, out_bias: bool | None = None, **options: Any
) -> SelfAttention:
    """Grouped-query attention under Llama's names. `options` replace or add to its fields."""
    size = head_size(config)
    fields: dict[str, Any] = {
        "query": Projection(f"{name}.q_proj", config.num_attention_heads * size, bias),
        "key": Projection(f"{name}.k_proj", config.num_key_value_heads * size, bias),
        "value": Projection(f"{name}.v_proj", config.num_key_value_heads * size, bias),
        "out": Projection(f"{name}.o_proj", config.hidden_size, bias if out_bias is None else out_bias),
        "head_size": size,
    }
    if "norm" not in options:
        options["norm"] = rms(config, "input_layernorm")
    return SelfAttention(**fields | options)


def gated_mlp(config: Any, name: str = "mlp", size: int | None = None, *, bias: bool = False, **options: Any) -> Mlp:
    """A gated MLP under Llama's names. `options` replace or add to its fields."""
    size = size or config.intermediate_size
    fields: dict[str, Any] = {
        "norm": rms(config, "post_attention_layernorm"),
        "gate": Projection(f"{name}.gate_proj", size, bias),
        "up": Projection(f"{name}.up_proj", size, bias),
        "down": Projection(f"{name}.down_proj", config.hidden_size, bias),
        "activation": activation(getattr(config, "hidden_activation", None) or config.hidden_act),
    }
    return Mlp(**fields | options)


def fused_gate_and_up(name: str, size: int) -> dict[str, Any]:
    """Options for `gated_mlp`, where one matrix holds the gate and then the up projection."""
    gate, up = Projection(name, 2 * size).split(size, size)
    return {"gate": gate, "up": up}


def grouped_router(config: Any, name: str) -> Router:
    """DeepSeek-V3's: sigmoid scores, a bias that only chooses, and a few groups of experts to choose from."""
    require(config, scoring_func=("sigmoid",), topk_method=("noaux_tc",))
    return Router(
        logits=Projection(name, config.n_routed_experts),
        top_k=config.num_experts_per_tok,
        scores="sigmoid",
        bias=f"{name}.e_score_correction_bias",
        groups=config.n_group,
        top_groups=config.topk_group,
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )


def architecture(config: Any, layers: Sequence[AnyLayer], **options: Any) -> Architecture:
    """The layers between Llama's embedding and head. `options` replace or add to its fields."""
    fields: dict[str, Any] = {
        "hidden": config.hidden_size,
        "context": config.max_position_embeddings,
        "longest_context": scaled_context(config),
        "tokens": Projection("embed_tokens", config.vocab_size),
        "layers": layers,
        "head": Head(tied=getattr(config, "tie_word_embeddings", False)),
    }
    if "final_norm" not in options:
        options["final_norm"] = rms(config, "norm")
    return Architecture(**fields | options)
