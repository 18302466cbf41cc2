"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without positions, an MLP, and experts."""

from collections.abc import Callable
from typing import Any

from tokenloom.models.architecture import Architecture
from tokenloom.models.families.common import activation, architecture, attention, grouped_router, layer_types
from tokenloom.models.layers import ExpertWeights, LatentExperts, Layer, Mamba2, MixtureOfExperts, Mlp, Sum
from tokenloom.models.layers.part import Part
from tokenloom.models.reader import Projection, RmsNorm
from tokenloom.models.unsupported import require


def nemotron_h(config: Any) -> Architecture:
    require(config, mlp_hidden_act=("relu2",), sliding_window=(None,))
    norm = RmsNorm("norm", config.layer_norm_epsilon)
    layers: dict[str, Callable[[], Layer]] = {
        "linear_attention": lambda: Layer(_mamba(config, norm), None),
        "full_attention": lambda: Layer(attention(config, "mixer", norm=norm, rotary=None), None),
        "mlp": lambda: Layer(None, _mlp(config, norm, "mixer", config.intermediate_size)),
        "moe": lambda: Layer(None, _experts(config, norm)),
    }
    return architecture(
        config,
        [layers[kind]() for kind in layer_types(config, *layers)],
        roots=("backbone.", "model.", ""),
        tokens=Projection("embeddings", config.vocab_size),
        final_norm=RmsNorm("norm_f", config.layer_norm_epsilon),
        unread=(r"^mtp\.",),  # multi-token prediction
    )


def _mamba(config: Any, norm: RmsNorm) -> Part:
    return Mamba2(
        norm=norm,
        name="mixer",
        heads=config.mamba_num_heads,
        head_size=config.mamba_head_dim,
        groups=config.n_groups,
        state_size=config.ssm_state_size,
        taps=config.conv_kernel,
        activation=activation(config.mamba_hidden_act),
        bias=config.use_bias,
        convolution_bias=config.use_conv_bias,
        step_limits=config.time_step_limit,
        eps=config.layer_norm_epsilon,
    )


def _mlp(config: Any, norm: RmsNorm, name: str, size: int) -> Part:
    return Mlp(
        norm=norm,
        up=Projection(f"{name}.up_proj", size, config.mlp_bias),
        down=Projection(f"{name}.down_proj", config.hidden_size, config.mlp_bias),
        activation="relu2",
    )


def _experts(config: Any, norm: RmsNorm) -> Part:
    router = grouped_router(config, "mixer.gate")
    weights = ExpertWeights(
        prefix="mixer.experts",
        size=config.moe_intermediate_size,
        names=(None, "up_proj", "down_proj"),
        stacked=("mixer.experts.up_proj", "mixer.experts.down_proj"),
    )
    routed: Part = MixtureOfExperts(norm=norm, router=router, experts=weights, activation="relu2")
    if config.moe_latent_size:
        routed = LatentExperts(
            norm=norm,
            router=router,
            narrow=Projection("mixer.fc1_latent_proj", config.moe_latent_size, config.mlp_bias),
            experts=weights,
            activation="relu2",
            widen=Projection("mixer.fc2_latent_proj", config.hidden_size, config.mlp_bias),
        )
    return Sum(routed, _mlp(config, norm, "mixer.shared_experts", config.moe_shared_expert_intermediate_size))
