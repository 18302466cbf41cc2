"""Qwen's encoders read a picture at its own size. Qwen2.5-VL has windows, and Qwen3-VL hands on its middle layers."""

import math
from dataclasses import replace
from typing import Any

from tokenloom.models.families.common import activation
from tokenloom.models.frequencies import plain_frequencies
from tokenloom.models.layers import Mlp, SelfAttention
from tokenloom.models.reader import AnyNorm, LayerNorm, Projection, RmsNorm
from tokenloom.models.unsupported import UnsupportedError
from tokenloom.models.vision.encoder import EncoderArchitecture
from tokenloom.models.vision.families.common import BICUBIC, CLIP, Described, Settings, pixels, rope_theta
from tokenloom.models.vision.parts import Block, GridPositions, Projector, Stem, planar
from tokenloom.models.vision.processors import QwenProcessor

_EPS = 1e-6


def qwen2_5_vl(config: Any, settings: Settings) -> Described:
    vision = config.vision_config
    gate, up = (Projection(f"mlp.{name}_proj", vision.intermediate_size, True) for name in ("gate", "up"))
    down = Projection("mlp.down_proj", vision.hidden_size, True)
    mlp = Mlp(norm=RmsNorm("norm2", _EPS), gate=gate, up=up, down=down, activation=activation(vision.hidden_act))
    attention, processor = _attention(vision, RmsNorm("norm1", _EPS)), _processor(vision, settings)
    return processor, EncoderArchitecture(
        hidden=vision.hidden_size,
        stem=_stem(vision, bias=False),
        block_prefix="visual.blocks",
        blocks=[Block(attention, mlp, index not in vision.fullatt_block_indexes) for index in range(vision.depth)],
        window=vision.window_size // processor.unit,
        projector=_merger(vision, "visual.merger.mlp.", "0", "2", patch_norm=RmsNorm("visual.merger.ln_q", _EPS)),
        owns=r"^visual\.",
    )


def qwen3_5(config: Any, settings: Settings) -> Described:
    vision = config.vision_config
    mlp = Mlp(
        norm=LayerNorm("norm2", _EPS),
        up=Projection("mlp.linear_fc1", vision.intermediate_size, True),
        down=Projection("mlp.linear_fc2", vision.hidden_size, True),
        activation=activation(vision.hidden_act),
    )
    positions = GridPositions("visual.pos_embed", math.isqrt(vision.num_position_embeddings))
    return _processor(vision, settings), EncoderArchitecture(
        hidden=vision.hidden_size,
        stem=replace(_stem(vision, bias=True), positions=positions),
        block_prefix="visual.blocks",
        blocks=[Block(_attention(vision, LayerNorm("norm1", _EPS)), mlp)] * vision.depth,
        projector=_merger(vision, "visual.merger.linear_fc", patch_norm=LayerNorm("visual.merger.norm", _EPS)),
        owns=r"^visual\.",
    )


def qwen3_vl(config: Any, settings: Settings) -> Described:
    (processor, encoder), vision = qwen3_5(config, settings), config.vision_config
    blocks = list(vision.deepstack_visual_indexes)
    if blocks != sorted({*blocks} & {*range(vision.depth)}):
        raise UnsupportedError(f"deepstack_visual_indexes {blocks}")
    names = {block: f"visual.deepstack_merger_list.{index}" for index, block in enumerate(blocks)}
    deep = {
        at: _merger(vision, f"{name}.linear_fc", norm=LayerNorm(f"{name}.norm", _EPS)) for at, name in names.items()
    }
    return processor, replace(encoder, deep_projectors=deep)


def _processor(vision: Any, settings: Settings) -> QwenProcessor:
    size = settings.get("size", {})
    return QwenProcessor(
        patch=vision.patch_size,
        merge=vision.spatial_merge_size,
        min_pixels=settings.get("min_pixels") or size.get("shortest_edge") or 56**2,
        max_pixels=settings.get("max_pixels") or size.get("longest_edge") or 1280 * 28**2,
        **pixels(settings, BICUBIC, CLIP),
    )


def _stem(vision: Any, bias: bool) -> Stem:
    projection = Projection("visual.patch_embed.proj", vision.hidden_size, bias)
    return Stem(projection=projection, patch=vision.patch_size, frames=vision.temporal_patch_size)


def _attention(vision: Any, norm: AnyNorm) -> SelfAttention:
    hidden, size = vision.hidden_size, vision.hidden_size // vision.num_heads
    query, key, value = Projection("attn.qkv", 3 * hidden, True).split(hidden, hidden, hidden)
    if not getattr(vision, "fused_qkv", True):  # as in a GGUF file
        query, key, value = (Projection(f"attn.{name}_proj", hidden, True) for name in "qkv")
    out, frequencies = Projection("attn.proj", hidden, True), plain_frequencies(rope_theta(vision), size // 2)
    rotary = planar(frequencies, frequencies)
    return SelfAttention(norm=norm, query=query, key=key, value=value, out=out, head_size=size, rotary=rotary)


def _merger(vision: Any, stem: str, first: str = "1", second: str = "2", **norms: Any) -> Projector:
    up = Projection(stem + first, vision.hidden_size * vision.spatial_merge_size**2, True)
    return Projector(
        projections=[(up, "gelu"), (Projection(stem + second, vision.out_hidden_size, True), None)], **norms
    )
