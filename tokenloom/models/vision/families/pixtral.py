"""Pixtral, the encoder of Mistral 3: Llama's layers, with rotary frequencies that rows and columns take in turns."""

from typing import Any

from tokenloom.models.families.common import activation
from tokenloom.models.frequencies import plain_frequencies
from tokenloom.models.layers import Mlp, SelfAttention
from tokenloom.models.reader import Projection, RmsNorm
from tokenloom.models.unsupported import require
from tokenloom.models.vision.encoder import EncoderArchitecture
from tokenloom.models.vision.families.common import BICUBIC, CLIP, Described, Settings, pixels, rope_theta
from tokenloom.models.vision.parts import Block, Projector, Stem, planar
from tokenloom.models.vision.processors import PixtralProcessor

_EPS = 1e-5


def mistral3(config: Any, settings: Settings) -> Described:
    vision, text = config.vision_config, config.text_config
    require(vision, model_type=("pixtral",))
    require(config, vision_feature_layer=(-1,))
    processor = PixtralProcessor(
        patch=vision.patch_size,
        merge=config.spatial_merge_size,
        longest_edge=settings.get("size", {}).get("longest_edge", 1024),
        **pixels(settings, BICUBIC, CLIP),
    )
    hidden, size = vision.hidden_size, vision.hidden_size // vision.num_attention_heads
    frequencies = plain_frequencies(rope_theta(vision), size)
    query, key, value, out = (Projection(f"attention.{name}_proj", hidden) for name in "qkvo")
    attention = SelfAttention(
        norm=RmsNorm("attention_norm", _EPS),
        query=query,
        key=key,
        value=value,
        out=out,
        head_size=size,
        rotary=planar(frequencies[0::2], frequencies[1::2]),
    )
    mlp = Mlp(
        norm=RmsNorm("ffn_norm", _EPS),
        gate=Projection("feed_forward.gate_proj", vision.intermediate_size),
        up=Projection("feed_forward.up_proj", vision.intermediate_size),
        down=Projection("feed_forward.down_proj", hidden),
        activation=activation(vision.hidden_act),
    )
    root, bias = "multi_modal_projector", config.multimodal_projector_bias
    projector = Projector(
        patch_norm=RmsNorm(f"{root}.norm", text.rms_norm_eps),
        by_channel=True,
        projections=[
            (Projection(f"{root}.patch_merger.merging_layer", hidden), None),
            (Projection(f"{root}.linear_1", text.hidden_size, bias), activation(config.projector_hidden_act)),
            (Projection(f"{root}.linear_2", text.hidden_size, bias), None),
        ],
    )
    patches = Projection("vision_tower.patch_conv", hidden)
    return processor, EncoderArchitecture(
        hidden=hidden,
        stem=Stem(projection=patches, patch=vision.patch_size, norm=RmsNorm("vision_tower.ln_pre", _EPS)),
        block_prefix="vision_tower.transformer.layers",
        blocks=[Block(attention, mlp)] * vision.num_hidden_layers,
        projector=projector,
        owns=rf"^(vision_tower|{root})\.",
    )
