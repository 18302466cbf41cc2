"""An mmproj file, which holds a GGUF model's encoder of pictures, as transformers' config, settings and tensors.

What the converter leaves out, such as the bounds of a picture's size, is what the family's makers publish.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.gguf.conversion import Tensors, changed, matching, mlp_names, paired_rotary, reshaped
from tokenloom.models.checkpoints.gguf.file import read_parts
from tokenloom.models.checkpoints.stored import reading

Options = dict[str, Any]
Converted = tuple[Options, Options, Options]  # of the whole model's config, of the encoder's, and of the processor

# Those of sound, and a copy of one of the language model's embeddings.
_UNUSED = re.compile(r"(mm\.)?a\.|v\.token_embd\.img_break")


@dataclass
class _File:
    stated: Options  # its settings, without "clip." and "clip.vision."
    tensors: Tensors
    text: Any  # the language model's config

    def rename(self, names: Mapping[str, str], blocks: str = "", in_blocks: Mapping[str, str] | None = None) -> None:
        """A name is listed whole, or without its last part."""
        names = dict(names)
        for index in range(self.stated["block_count"] if in_blocks else 0):
            names |= {f"v.blk.{index}.{old}": f"{blocks}.{index}.{new}" for old, new in (in_blocks or {}).items()}
        renamed = {}
        for name, stored in self.tensors.items():
            module, _, suffix = name.rpartition(".")
            if name not in names and module not in names:
                raise ValueError(f"it holds the tensor {name}, which tokenloom does not read")
            renamed[names.get(name) or f"{names[module]}.{suffix}"] = stored
        self.tensors = renamed

    def change(self, name: str, change: Callable[[Tensor], Tensor]) -> None:
        self.tensors[name] = changed(self.tensors[name], change)

    def tower(self, **more: Any) -> Options:
        hidden, tensors = self.stated["embedding_length"], self.tensors
        # Early files have the names of the up and down projections the wrong way round.
        if tensors["v.blk.0.ffn_down.weight"].shape[0] != hidden:
            swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
            self.tensors = {re.sub("ffn_(up|down)", lambda m: swap[m[0]], name): each for name, each in tensors.items()}
        return {
            "hidden_size": hidden,
            "intermediate_size": self.tensors["v.blk.0.ffn_up.weight"].shape[0],
            "num_hidden_layers": self.stated["block_count"],
            "num_attention_heads": self.stated["attention.head_count"],
            "patch_size": self.stated["patch_size"],
            "image_size": self.stated["image_size"],
            "layer_norm_eps": self.stated["attention.layer_norm_epsilon"],
            "hidden_act": "silu" if self.stated.get("use_silu") else "gelu_pytorch_tanh",
        } | more


def _attention_names(module: str, out: str) -> dict[str, str]:
    return {f"attn_{name}": f"{module}.{name}_proj" for name in "qkv"} | {"attn_out": f"{module}.{out}"}


def _siglip(file: _File, root: str, projector: Mapping[str, str]) -> Options:
    tower = file.tower()
    names = {"v.patch_embd": f"{root}.embeddings.patch_embedding", "v.post_ln": f"{root}.post_layernorm"}
    names |= {"v.position_embd": f"{root}.embeddings.position_embedding", **projector}
    in_blocks = {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    file.rename(names, f"{root}.encoder.layers", in_blocks | _attention_names("self_attn", "out_proj"))
    return tower


def _idefics3(file: _File) -> Converted:
    tower = _siglip(file, "vision_model", {"mm.model.fc": "connector.modality_projection.proj"})
    edges = {"size": file.stated.get("preproc_image_size", 4 * tower["image_size"])}
    edges["max_image_size"] = tower["image_size"]
    whole = {"model_type": "idefics3", "scale_factor": file.stated["projector.scale_factor"]}
    return whole, tower, {name: {"longest_edge": edge} for name, edge in edges.items()}


def _gemma3(file: _File) -> Converted:
    projector = {f"mm.{name}": f"multi_modal_projector.mm_{name}" for name in ("input_projection", "soft_emb_norm")}
    tower = _siglip(file, "vision_tower", projector)
    file.change("multi_modal_projector.mm_soft_emb_norm.weight", lambda weight: weight.float() - 1)
    side = tower["image_size"] // tower["patch_size"] // file.stated.get("projector.scale_factor", 4)
    return {"model_type": "gemma3", "mm_tokens_per_image": side**2}, tower, {}


def _qwen(file: _File, names: Mapping[str, str], in_blocks: Mapping[str, str], pixels: tuple[int, int]) -> Converted:
    tower, second = file.tower(), file.tensors.pop("v.patch_embd.weight.1")
    file.change("v.patch_embd.weight", lambda first: torch.stack([first, second.dense()], 2))
    in_blocks = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", **in_blocks}
    tower["fused_qkv"] = "v.blk.0.attn_qkv.weight" in file.tensors
    tower["out_hidden_size"] = file.tensors["mm.2.weight"].shape[0]
    names = {"v.patch_embd": "visual.patch_embed.proj", **names}
    file.rename(names, "visual.blocks", in_blocks | _attention_names("attn", "proj"))
    tower |= {"depth": tower["num_hidden_layers"], "num_heads": tower["num_attention_heads"]}
    tower |= {"temporal_patch_size": 2, "spatial_merge_size": file.stated.get("spatial_merge_size", 2)}
    bounds = zip(("min_pixels", "max_pixels"), pixels, strict=True)
    return {}, tower, {name: file.stated.get(f"image_{name}", usual) for name, usual in bounds}


def _qwen2_5_vl(file: _File) -> Converted:
    names = {"v.post_ln": "visual.merger.ln_q", "mm.0": "visual.merger.mlp.0", "mm.2": "visual.merger.mlp.2"}
    _, tower, settings = _qwen(file, names, mlp_names("mlp"), (56**2, 3584**2))
    period = file.stated["n_wa_pattern"]
    tower["fullatt_block_indexes"] = range(period - 1, tower["depth"], period)
    return {"model_type": "qwen2_5_vl"}, tower | {"window_size": file.stated.get("window_size", 112)}, settings


def _qwen3_vl(file: _File) -> Converted:
    names = {"v.post_ln": "visual.merger.norm", "v.position_embd": "visual.pos_embed"}
    names |= {"mm.0": "visual.merger.linear_fc1", "mm.2": "visual.merger.linear_fc2"}
    deep = [block for block, is_deep in enumerate(file.stated.get("is_deepstack_layers", ())) if is_deep]
    if len(deep) != (wanted := getattr(file.text, "deepstack_layers", 0)):
        raise ValueError(f"it is for another model: it hands on {len(deep)} middle layers, and this one takes {wanted}")
    for index, block in enumerate(deep):
        parts = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}.items()
        names |= {f"v.deepstack.{block}.{old}": f"visual.deepstack_merger_list.{index}.{new}" for old, new in parts}
    positions = file.tensors["v.position_embd.weight"].shape[0]
    in_blocks = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    _, tower, settings = _qwen(file, names, in_blocks, (256**2, 4096**2))
    tower |= {"num_position_embeddings": positions, "deepstack_visual_indexes": deep}
    return {"model_type": "qwen3_vl"}, tower, settings


def _pixtral(file: _File) -> Converted:
    if "mm.patch_merger.weight" not in file.tensors:
        raise ValueError("it holds Pixtral 12B's encoder, and tokenloom reads only Mistral 3's")
    tower = file.tower(model_type="pixtral", hidden_act="gelu" if file.stated.get("use_gelu") else "silu")
    whole = {"model_type": "mistral3", "spatial_merge_size": file.stated["spatial_merge_size"]}
    whole |= {"projector_hidden_act": "gelu", "multimodal_projector_bias": "mm.1.bias" in file.tensors}
    projector = {"input_norm": "norm", "patch_merger": "patch_merger.merging_layer", "1": "linear_1", "2": "linear_2"}
    names = {f"mm.{old}": f"multi_modal_projector.{new}" for old, new in projector.items()}
    names |= {"v.patch_embd": "vision_tower.patch_conv", "v.pre_ln": "vision_tower.ln_pre"}
    in_blocks = {"ln1": "attention_norm", "ln2": "ffn_norm", **mlp_names("feed_forward")}
    file.rename(names, "vision_tower.transformer.layers", in_blocks | _attention_names("attention", "o_proj"))
    paired_rotary(file.tensors, SimpleNamespace(head_dim=tower["hidden_size"] // tower["num_attention_heads"]))
    return whole, tower, {"size": {"longest_edge": tower["image_size"]}}


def _gemma4(file: _File) -> Converted:
    tower, tensors, root = file.tower(), file.tensors, "vision_tower.patch_embedder"
    size = tensors["v.blk.0.attn_q_norm.weight"].shape[0]
    tower |= {
        "head_dim": size,
        "num_key_value_heads": tensors["v.blk.0.attn_k.weight"].shape[0] // size,
        "hidden_activation": tower["hidden_act"],
        "rms_norm_eps": tower["layer_norm_eps"],
        "pooling_kernel_size": file.stated.get("projector.scale_factor", 3),
        "position_embedding_size": tensors["v.position_embd.weight"].shape[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors,
        "standardize": "v.std_bias" in tensors,
    }
    file.change("v.patch_embd.weight", lambda weight: weight.permute(0, 2, 3, 1).flatten(1))
    names = {"v.patch_embd": f"{root}.input_proj", "v.position_embd.weight": f"{root}.position_embedding_table"}
    names |= {"v.std_bias": "vision_tower.std_bias", "v.std_scale": "vision_tower.std_scale"}
    linears = _attention_names("self_attn", "o_proj") | mlp_names("mlp")
    in_blocks = linears | {f"{old}.weight": f"{new}.linear.weight" for old, new in linears.items()}
    in_blocks |= {"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"}
    in_blocks |= {"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"}
    in_blocks |= {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
    names["mm.input_projection"] = "embed_vision.embedding_projection"
    file.rename(names, "vision_tower.encoder.layers", in_blocks)
    for name, stored in matching(file.tensors, r"put_(min|max)$"):
        file.tensors[name] = reshaped(stored)
    return {"model_type": "gemma4"}, tower, {}


def _gemma4_unified(file: _File) -> Converted:
    _, positions, hidden = file.tensors["v.position_embd.weight"].shape
    file.change("v.position_embd.weight", lambda table: table.transpose(0, 1))
    for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):  # its pixels go by channel
        file.change(name, lambda values: values.unflatten(-1, (3, -1)).transpose(-1, -2).flatten(-2))
    names = {"v.patch_norm.1": "patch_ln1", "v.patch_embd": "patch_dense", "v.patch_norm.2": "patch_ln2"}
    names |= {"v.position_embd.weight": "pos_embedding", "v.patch_norm.3": "pos_norm"}
    names["mm.input_projection"] = "embedding_projection"
    file.rename({old: f"embed_vision.{new}" for old, new in names.items()})
    tower = {
        "patch_size": file.stated["patch_size"],
        "pooling_kernel_size": file.stated.get("projector.scale_factor", 3),
        "mm_embed_dim": hidden,
        "mm_posemb_size": positions,
        "rms_norm_eps": file.stated["attention.layer_norm_epsilon"],
    }
    return {"model_type": "gemma4_unified"}, tower, {}


# By projector type: its conversion, and the types of the language models that it goes with.
PROJECTORS: dict[str, tuple[Callable[[_File], Converted], tuple[str, ...]]] = {
    "gemma3": (_gemma3, ("gemma3_text",)),
    "gemma4uv": (_gemma4_unified, ("gemma4_text",)),
    "gemma4v": (_gemma4, ("gemma4_text",)),
    "idefics3": (_idefics3, ("llama",)),
    "pixtral": (_pixtral, ("llama", "ministral3", "mistral")),
    "qwen2.5vl_merger": (_qwen2_5_vl, ("qwen2_5_vl_text",)),
    "qwen3vl_merger": (_qwen3_vl, ("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text")),
}


def may_see(text: Any) -> bool:
    return any(text.model_type in types for _, types in PROJECTORS.values())


def read_mmproj(path: Path, text: Any) -> tuple[Any, Options, Tensors]:
    """The whole model's config around the language model's, the processor's settings, and the tensors."""
    metadata, index = read_parts([path])
    stated = {re.sub(r"^clip\.(vision\.)?", "", key): value for key, value in metadata.items()}
    if metadata.get("general.architecture") != "clip" or not stated.get("has_vision_encoder"):
        raise StartupError(f"{path} holds no encoder of pictures.")
    if (kind := stated.get("projector_type")) not in PROJECTORS:
        raise StartupError(f"{path} has the projector type {kind}, and tokenloom reads {', '.join(PROJECTORS)}.")
    convert, types = PROJECTORS[kind]
    if text.model_type not in types or stated.get("projection_dim") != text.hidden_size:
        raise StartupError(
            f"{path} is for another model: it is a {kind} of width {stated.get('projection_dim')}, "
            f"and this is a {text.model_type} of width {text.hidden_size}."
        )
    file = _File(stated, {name: each.stored() for name, each in index.items() if not _UNUSED.match(name)}, text)
    with reading(path):
        whole, tower, settings = convert(file)
        settings |= {"do_normalize": True, "image_mean": stated["image_mean"], "image_std": stated["image_std"]}
    return SimpleNamespace(**whole, vision_config=SimpleNamespace(**tower), text_config=text), settings, file.tensors
