"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, gated attention in the rest, and zero-centered RMS norm."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import (
    activation,
    architecture,
    attention,
    gated_mlp,
    layer_types,
    rms,
)
from tokenloom.models.families.qwen import is_sparse, routed_and_shared_experts
from tokenloom.models.layers import (
    CausalConv1d,
    GatedDeltaNet,
    Layer,
    Mlp,
    PredictionHead,
    SelfAttention,
    Sum,
)
from tokenloom.models.layers.part import Part
from tokenloom.models.reader import Projection, RmsNorm
from tokenloom.models.rotary import rotary_of, with_interleaved_axes
from tokenloom.models.unsupported import require


def qwen3_next(config: Any) -> Architecture:
    # Two fused matrices hold q, k, v, z and b, a of one key head, then of the next.
    heads, keys = config.linear_num_key_heads, config.linear_key_head_dim
    group = config.linear_num_value_heads // heads
    values = group * config.linear_value_head_dim
    qkvz = Projection("linear_attn.in_proj_qkvz", 2 * heads * (keys + values))
    ba = Projection("linear_attn.in_proj_ba", 2 * heads * group)
    by_head = np.arange(qkvz.outputs).reshape(heads, -1)
    q, k, v, z = (rows.flatten() for rows in np.split(by_head, np.cumsum([keys, keys, values]), 1))
    b, a = (rows.flatten() for rows in np.arange(ba.outputs).reshape(heads, 2, -1).swapaxes(0, 1))
    delta_net = _delta_net(config, qkvz[np.concatenate([q, k, v])], qkvz[z], [ba[b], ba[a]])
    experts, layers = _experts(config, config.norm_topk_prob), range(config.num_hidden_layers)
    return _hybrid(config, delta_net, [experts if is_sparse(config, n) else _mlp(config) for n in layers])


def qwen3_5(config: Any) -> Architecture:
    return _hybrid(config, _unfused_delta_net(config), [_mlp(config)] * config.num_hidden_layers)


def qwen3_5_moe(config: Any) -> Architecture:
    return _hybrid(config, _unfused_delta_net(config), [_experts(config, normalize=True)] * config.num_hidden_layers)


def _hybrid(config: Any, delta_net: GatedDeltaNet, feed_forwards: Sequence[Part]) -> Architecture:
    require(config, attn_output_gate=(True,), output_gate_type=("silu", "swish"))
    mixers: dict[str, Part] = {"linear_attention": delta_net, "full_attention": _gated_attention(config)}
    layers = [Layer(mixers[kind], each) for kind, each in zip(layer_types(config, *mixers), feed_forwards, strict=True)]
    return architecture(
        config,
        layers,
        roots=("model.", "model.language_model.", ""),
        final_norm=_norm(config, "norm"),
        prediction_head=PredictionHead(
            prefix="mtp.",
            token_norm=_norm(config, "pre_fc_norm_embedding"),
            hidden_norm=_norm(config, "pre_fc_norm_hidden"),
            combine=Projection("fc", config.hidden_size),
            layer_prefix="layers.0.",
            mixer=_gated_attention(config),
            feed_forward=feed_forwards[-1],
            final_norm=_norm(config, "norm"),
        ),
        unread=(r"^mtp\.", r"^model\.visual\."),  # no answer depends on the prediction head or the vision encoder
    )


def _norm(config: Any, name: str) -> RmsNorm:
    return RmsNorm(name, config.rms_norm_eps, offset=1)


def _gated_attention(config: Any) -> SelfAttention:
    # q_proj holds the query and the gate of one head, then of the next.
    fused = Projection("self_attn.q_proj", 2 * config.num_attention_heads * config.head_dim, config.attention_bias)
    by_head = np.arange(fused.outputs).reshape(-1, 2, config.head_dim)
    query, gate = (fused[rows.flatten()] for rows in by_head.swapaxes(0, 1))
    usual = None if config.model_type == "qwen3_next" else (11, 11, 10)
    rotary, sections = rotary_of(config, partial=True), config.rope_parameters.get("mrope_section", usual)
    return attention(
        config,
        norm=_norm(config, "input_layernorm"),
        bias=config.attention_bias,
        query=query,
        output_gate=gate,
        query_norm=_norm(config, "self_attn.q_norm"),
        key_norm=_norm(config, "self_attn.k_norm"),
        rotary=with_interleaved_axes(rotary, sections) if sections else rotary,
    )


def _unfused_delta_net(config: Any) -> GatedDeltaNet:
    heads = config.linear_num_value_heads
    keys, values = config.linear_num_key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
    return _delta_net(
        config,
        Projection("linear_attn.in_proj_qkv", 2 * keys + values),
        Projection("linear_attn.in_proj_z", values),
        [Projection("linear_attn.in_proj_b", heads), Projection("linear_attn.in_proj_a", heads)],
    )


def _delta_net(config: Any, qkv: Projection, z: Projection, b_and_a: Sequence[Projection]) -> GatedDeltaNet:
    return GatedDeltaNet(
        norm=_norm(config, "input_layernorm"),
        qkv=qkv,
        convolution=CausalConv1d(
            "linear_attn.conv1d", config.linear_conv_kernel_dim, activation=activation(config.hidden_act)
        ),
        b_and_a=b_and_a,
        a_log="linear_attn.A_log",
        dt_bias="linear_attn.dt_bias",
        head_norm=rms(config, "linear_attn.norm"),
        z=z,
        out=Projection("linear_attn.out_proj", config.hidden_size),
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
    )


def _mlp(config: Any) -> Mlp:
    return gated_mlp(config, norm=_norm(config, "post_attention_layernorm"))


def _experts(config: Any, normalize: bool) -> Sum:
    return routed_and_shared_experts(config, _norm(config, "post_attention_layernorm"), normalize)
