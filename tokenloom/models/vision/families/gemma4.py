"""Gemma 4's encoder has the language model's norms, and may clamp each projection. The unified model has no layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tokenloom.kernels.cache import KeysAndValues
from tokenloom.kernels.ops import Attention, Norm
from tokenloom.models.families.common import activation
from tokenloom.models.frequencies import plain_frequencies
from tokenloom.models.reader import LayerNorm, Projection, RmsNorm
from tokenloom.models.rotary import Rotary
from tokenloom.models.unsupported import UnsupportedError
from tokenloom.models.vision.encoder import EncoderArchitecture
from tokenloom.models.vision.families.common import BICUBIC, Described, Settings, pixels, rope_theta
from tokenloom.models.vision.parts import AnyReader, AxisPositions, Projector, Stage, Stem, planar
from tokenloom.models.vision.processors import Gemma4Processor

_LAYER_NORM_EPS = 1e-5


def gemma4(config: Any, settings: Settings) -> Described:
    vision, root = config.vision_config, "vision_tower"
    if vision.head_dim % 4:
        raise UnsupportedError(f"head_dim {vision.head_dim}")
    processor = _processor(config, settings, vision.patch_size, vision.pooling_kernel_size)
    # The encoder itself takes pixels from between 0 and 1 to between -1 and 1.
    scale, offset = tuple(2 * each for each in processor.scale), tuple(2 * each - 1 for each in processor.offset)
    frequencies = plain_frequencies(rope_theta(vision, 100.0), vision.head_dim // 2)
    stem = Stem(
        projection=Projection(f"{root}.patch_embedder.input_proj", vision.hidden_size),
        patch=vision.patch_size,
        convolution=False,
        positions=AxisPositions(f"{root}.patch_embedder.position_embedding_table", vision.position_embedding_size),
    )
    projector = replace(
        _projector(config, "embed_vision"),
        averaged=True,
        gain=vision.hidden_size**0.5,
        standardized=(f"{root}.std_bias", f"{root}.std_scale") if vision.standardize else None,
    )
    return replace(processor, scale=scale, offset=offset), EncoderArchitecture(
        hidden=vision.hidden_size,
        stem=stem,
        block_prefix=f"{root}.encoder.layers",
        blocks=[ClampedBlock(vision, planar(frequencies, frequencies, axes=(2, 1)))] * vision.num_hidden_layers,
        projector=projector,
        owns=rf"^({root}|embed_vision)\.",
    )


def gemma4_unified(config: Any, settings: Settings) -> Described:
    vision, root = config.vision_config, "embed_vision"
    patch = vision.patch_size * vision.pooling_kernel_size
    stem = Stem(
        input_norm=LayerNorm(f"{root}.patch_ln1", _LAYER_NORM_EPS),
        projection=Projection(f"{root}.patch_dense", vision.mm_embed_dim, True),
        patch=patch,
        convolution=False,
        projected_norm=LayerNorm(f"{root}.patch_ln2", _LAYER_NORM_EPS),
        positions=AxisPositions(f"{root}.pos_embedding", vision.mm_posemb_size, axis_first=False),
        norm=LayerNorm(f"{root}.pos_norm", _LAYER_NORM_EPS),
    )
    encoder = EncoderArchitecture(
        hidden=vision.mm_embed_dim, stem=stem, projector=_projector(config, root), owns=rf"^{root}\."
    )
    return _processor(config, settings, patch, 1), encoder


def _processor(config: Any, settings: Settings, patch: int, merge: int) -> Gemma4Processor:
    return Gemma4Processor(
        patch=patch,
        merge=merge,
        most_tokens=settings.get("max_soft_tokens", 280),
        two_way=config.text_config.use_bidirectional_attention == "vision",
        filler=config.text_config.pad_token_id or 0,
        **pixels(settings, BICUBIC, None),
    )


def _projector(config: Any, root: str) -> Projector:
    projection = Projection(f"{root}.embedding_projection", config.text_config.hidden_size)
    return Projector(norm=RmsNorm(None, config.vision_config.rms_norm_eps), projections=[(projection, None)])


@dataclass(frozen=True)
class ClampedBlock:
    """Each projection has bounds of its own for its inputs and outputs, so none is fused with another."""

    config: Any
    rotary: Rotary
    windowed: bool = False

    @property
    def keeps(self) -> KeysAndValues:
        return KeysAndValues(self.config.num_key_value_heads, self.config.head_dim)

    def load(self, read: AnyReader, cache: Any) -> tuple[Stage, Stage]:
        ops, config, hidden, size = read.kernels, self.config, read.hidden, self.config.head_dim
        # Each half of a head is rotated by itself. The kernels pair the halves of a whole head.
        order = np.arange(size).reshape(2, 2, -1).swapaxes(0, 1).flatten()

        def norm(name: str) -> Norm:
            return read.norm(RmsNorm(name, config.rms_norm_eps))

        def head_norm(name: str) -> Norm:
            weight = read.on_device(read.values(f"self_attn.{name}.weight", size)[order])
            return Norm(weight, None, config.rms_norm_eps, centered=False)

        def linear(name: str, outputs: int, inputs: int, rotated: bool = False) -> Callable[..., Any]:
            projection = Projection(f"{name}.linear", outputs)
            rows = np.arange(outputs).reshape(-1, size)[:, order].flatten() if rotated else None
            matrix = read.matrix([replace(projection, rows=rows)], inputs)
            if not config.use_clipped_linears:
                return lambda x, activation=None: ops.project(x, matrix, activation=activation)
            before, after = (
                (read.values(f"{name}.{side}_min").item(), read.values(f"{name}.{side}_max").item())
                for side in ("input", "output")
            )
            return lambda x, activation=None: ops.clamp(ops.project(ops.clamp(x, *before), matrix), *after, activation)

        heads, kv_heads, inner = config.num_attention_heads, config.num_key_value_heads, config.intermediate_size
        assert self.rotary.axes is not None
        attention = Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=1.0,
            window=0,
            rotary=read.per_position(self.rotary.table, read.context),
            rotary_axes=ops.to_device(self.rotary.axes),
            query_norm=head_norm("q_norm"),
            key_norm=head_norm("k_norm"),
            value_norm=read.norm(RmsNorm(None, config.rms_norm_eps), size),
        )
        key = linear("self_attn.k_proj", kv_heads * size, hidden, rotated=True)
        value = linear("self_attn.v_proj", kv_heads * size, hidden)
        query = linear("self_attn.q_proj", heads * size, hidden, rotated=True)
        out = linear("self_attn.o_proj", hidden, heads * size)
        gate, up = linear("mlp.gate_proj", inner, hidden), linear("mlp.up_proj", inner, hidden)
        down, gating = linear("mlp.down_proj", hidden, inner), activation(config.hidden_activation)
        before_attention, after_attention = norm("input_layernorm"), norm("post_attention_layernorm")
        before_mlp, after_mlp = norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")

        def store(batch: Any, x: Any) -> Any:
            x = ops.normalize(x, before_attention)
            return ops.store(batch, ops.join(key(x), value(x)), replace(attention, heads=0), cache)

        def finish(batch: Any, x: Any) -> Any:
            queries = query(ops.normalize(x, before_attention))
            mixed = ops.attend(batch, queries, replace(attention, shares_cache=True), cache)
            x = ops.add(x, out(mixed), norm=after_attention)
            y = ops.normalize(x, before_mlp)
            return ops.add(x, down(ops.multiply(gate(y, gating), up(y))), norm=after_mlp)

        return ops.compile_stage(store, [hidden]), ops.compile_stage(finish, [hidden])
