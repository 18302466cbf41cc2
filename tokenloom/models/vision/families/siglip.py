"""SigLIP, with a learned table of positions. Idefics3 and SmolVLM set patches side by side; Gemma 3 averages them."""

import math
from typing import Any

from tokenloom.models.families.common import activation
from tokenloom.models.layers import Mlp, SelfAttention
from tokenloom.models.reader import LayerNorm, Projection, RmsNorm
from tokenloom.models.unsupported import UnsupportedError
from tokenloom.models.vision.encoder import EncoderArchitecture
from tokenloom.models.vision.families.common import BILINEAR, HALVES, LANCZOS, Described, Settings, pixels
from tokenloom.models.vision.parts import Block, GridPositions, Projector, Stem
from tokenloom.models.vision.processors import Gemma3Processor, Idefics3Processor


def idefics3(config: Any, settings: Settings) -> Described:
    vision = config.vision_config
    processor = Idefics3Processor(
        patch=vision.patch_size,
        merge=config.scale_factor,
        longest_edge=settings.get("size", {}).get("longest_edge", 4 * 364),
        tile_edge=settings.get("max_image_size", {}).get("longest_edge", 364),
        splits=settings.get("do_image_splitting", True),
        **pixels(settings, LANCZOS, HALVES),
    )
    _require_tile(vision, processor.tile_edge, config.scale_factor)
    projector = Projector(
        patch_norm=LayerNorm("vision_model.post_layernorm", vision.layer_norm_eps),
        projections=[(Projection("connector.modality_projection.proj", config.text_config.hidden_size), None)],
    )
    return processor, _siglip(vision, "vision_model", projector, owns=r"^(vision_model|connector)\.")


def gemma3(config: Any, settings: Settings) -> Described:
    vision, side = config.vision_config, math.isqrt(config.mm_tokens_per_image)
    merge = vision.image_size // vision.patch_size // side
    processor = Gemma3Processor(patch=vision.patch_size, merge=merge, side=side, **pixels(settings, BILINEAR, HALVES))
    if {*settings.get("size", {}).values(), vision.image_size} != {side * processor.unit}:
        raise UnsupportedError(f"pictures of another size than the encoder's {vision.image_size} pixels")
    outputs = config.text_config.hidden_size
    projector = Projector(
        patch_norm=LayerNorm("vision_tower.post_layernorm", vision.layer_norm_eps),
        averaged=True,
        norm=RmsNorm("multi_modal_projector.mm_soft_emb_norm", vision.layer_norm_eps, offset=1),
        projections=[(Projection("multi_modal_projector.mm_input_projection", outputs, transposed=True), None)],
    )
    return processor, _siglip(vision, "vision_tower", projector, owns=r"^(vision_tower|multi_modal_projector)\.")


def _require_tile(vision: Any, edge: int, merge: int) -> None:
    side = vision.image_size // vision.patch_size
    if edge // vision.patch_size != side or side % merge:
        raise UnsupportedError(f"tiles of {edge} pixels for an encoder of {vision.image_size}")


def _siglip(vision: Any, root: str, projector: Projector, owns: str) -> EncoderArchitecture:
    hidden, eps = vision.hidden_size, vision.layer_norm_eps
    query, key, value, out = (Projection(f"self_attn.{name}_proj", hidden, True) for name in ("q", "k", "v", "out"))
    attention = SelfAttention(
        norm=LayerNorm("layer_norm1", eps),
        query=query,
        key=key,
        value=value,
        out=out,
        head_size=hidden // vision.num_attention_heads,
        rotary=None,
    )
    mlp = Mlp(
        norm=LayerNorm("layer_norm2", eps),
        up=Projection("mlp.fc1", vision.intermediate_size, True),
        down=Projection("mlp.fc2", hidden, True),
        activation=activation(vision.hidden_act),
    )
    stem = Stem(
        projection=Projection(f"{root}.embeddings.patch_embedding", hidden, True),
        patch=vision.patch_size,
        positions=GridPositions(f"{root}.embeddings.position_embedding", vision.image_size // vision.patch_size),
    )
    return EncoderArchitecture(
        hidden=hidden,
        stem=stem,
        block_prefix=f"{root}.encoder.layers",
        blocks=[Block(attention, mlp)] * vision.num_hidden_layers,
        projector=projector,
        owns=owns,
        unread=[rf"^{root}\.head\."],  # it pools a picture into one vector, for SigLIP's own training
    )
