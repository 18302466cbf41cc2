"""Tiny random models that see, with transformers' own image processors, and pictures to show them."""

import copy
import hashlib
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.families import DELTA_NET
from tests.tiny import END, WIDTH, byte_tokenizer, random_network
from tokenloom.config import EngineConfig
from tokenloom.engine.prompt import Prompt
from tokenloom.kernels.cache import CacheSize
from tokenloom.models.loading import load_model
from tokenloom.models.vision.picture import Picture
from tokenloom.models.vision.sight import sight_of

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FIRST = END + 1  # the id of a family's first marker, which stands for embeddings

TEXT = {"vocab_size": WIDTH, "hidden_size": 48, "intermediate_size": 52, "num_hidden_layers": 2, "head_dim": 16}
TEXT |= {"num_attention_heads": 3, "num_key_value_heads": 1, "max_position_embeddings": 1024}
TEXT |= {"bos_token_id": END, "eos_token_id": END, "pad_token_id": 7}
TOWER = {"hidden_size": 24, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 24, "intermediate_size": 44, "depth": 4, "num_heads": 2, "patch_size": 4}
QWEN_TOWER |= {"out_hidden_size": 48}
QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 6 * 64, "longest_edge": 50 * 64}}
QWEN_MARKERS = ["<|image_pad|>"]
DEEP = {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}
WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
GEMMA_4 = WINDOWS | {"global_head_dim": 16, "vocab_size_per_layer_input": WIDTH, "hidden_size_per_layer_input": 0}
GEMMA_4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 12, "position_embedding_size": 250}
GEMMA_4_MARKERS = ["<|image|>", "<|image>", "<image|>"]
TILES = [f"<row_{y}_col_{x}>" for y in (1, 2, 3) for x in (1, 2, 3)]
IDEFICS_MARKERS = ["<image>", "<fake_token_around_image>", "<global-img>", *TILES]
BOTH_WAYS = {"use_bidirectional_attention": "vision"}
MOMENTS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}


def axes(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": list(sections)}}


Family = namedtuple("Family", "model_type text vision options image_processor pixels markers")
FAMILIES = {
    "idefics3": Family(
        "idefics3",
        {"model_type": "llama"},
        TOWER | {"image_size": 26},
        {"scale_factor": 3},
        "Idefics3",
        {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 26}, **MOMENTS},
        IDEFICS_MARKERS,
    ),
    "smolvlm": Family(
        "smolvlm",
        {"model_type": "llama"},
        TOWER | {"image_size": 32},
        {"scale_factor": 2},
        "SmolVLM",
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, "do_image_splitting": False},
        IDEFICS_MARKERS,
    ),
    "qwen2_5_vl": Family(
        "qwen2_5_vl",
        axes(2, 3, 3),
        QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1, 3]},
        {},
        "Qwen2VL",
        QWEN_PIXELS,
        QWEN_MARKERS,
    ),
    "qwen3_vl": Family(
        "qwen3_vl",
        axes(4, 2, 2) | {"num_hidden_layers": 3},
        QWEN_TOWER | DEEP,
        {},
        "Qwen2VL",
        QWEN_PIXELS,
        QWEN_MARKERS,
    ),
    "qwen3_vl_moe": Family(
        "qwen3_vl_moe",
        axes(4, 2, 2) | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 20},
        QWEN_TOWER | DEEP | {"deepstack_visual_indexes": [1]},
        {},
        "Qwen2VL",
        QWEN_PIXELS,
        QWEN_MARKERS,
    ),
    "qwen3_5": Family(
        "qwen3_5",
        DELTA_NET
        | {"rope_parameters": axes(2, 1, 1)["rope_parameters"] | {"partial_rotary_factor": 0.5}, "head_dim": 16},
        QWEN_TOWER | {"num_position_embeddings": 25},
        {},
        "Qwen2VL",
        QWEN_PIXELS | MOMENTS,
        QWEN_MARKERS,
    ),
    "gemma3": Family(
        "gemma3",
        WINDOWS | {"query_pre_attn_scalar": 16},
        TOWER | {"image_size": 48, "vision_use_head": False},
        {"mm_tokens_per_image": 16},
        "Gemma3",
        {"size": {"height": 48, "width": 48}, "image_seq_length": 16},
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    ),
    "gemma4": Family(
        "gemma4",
        GEMMA_4 | BOTH_WAYS,
        GEMMA_4_TOWER | {"standardize": True},
        {},
        "Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
        GEMMA_4_MARKERS,
    ),
    "gemma4 small": Family(
        "gemma4",
        GEMMA_4 | {"hidden_size_per_layer_input": 6},
        GEMMA_4_TOWER | {"use_clipped_linears": True},
        {},
        "Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
        GEMMA_4_MARKERS,
    ),
    # Its own image processor needs torchvision. It makes one patch of each token's pixels, as this one is told to.
    "gemma4_unified": Family(
        "gemma4_unified",
        WINDOWS | BOTH_WAYS | {"global_head_dim": 16},
        {"patch_size": 2, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80},
        {},
        "Gemma4",
        {"patch_size": 6, "pooling_kernel_size": 1, "max_soft_tokens": 70},
        GEMMA_4_MARKERS,
    ),
    "mistral3": Family(
        "mistral3",
        {"model_type": "mistral", "sliding_window": None},
        TOWER | {"model_type": "pixtral", "image_size": 60, "hidden_act": "silu"},
        {"multimodal_projector_bias": True},
        "Pixtral",
        {"size": {"longest_edge": 60}, "patch_size": 8},
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    ),
}


class Seeing:
    """One of `FAMILIES`, saved in a folder."""

    def __init__(self, name, folder, **changes):
        self.family = family = copy.deepcopy(FAMILIES[name])
        for part, options in changes.items():
            getattr(family, part).update(options)
        self.folder = str(folder)
        image_token = "image_token_index" if family.model_type in ("gemma3", "mistral3") else "image_token_id"
        parts = {"text_config": TEXT | family.text, "vision_config": family.vision, image_token: FIRST}
        config = AutoConfig.for_model(family.model_type, **parts, **family.options, pad_token_id=7)
        self.network = random_network(config, AutoModelForImageTextToText)
        for buffer_name, buffer in self.network.named_buffers():
            if buffer_name.endswith(("_min", "_max")):
                buffer.uniform_(0.5, 1.5).mul_(-1 if buffer_name.endswith("_min") else 1)
            elif buffer_name.endswith(("std_bias", "std_scale")):
                buffer.normal_()
        self.tokenizer = byte_tokenizer()
        self.tokenizer.add_special_tokens({"additional_special_tokens": family.markers})
        self.image_processor = getattr(transformers, f"{family.image_processor}ImageProcessorPil")(**family.pixels)
        for part in (self.network, self.tokenizer, self.image_processor):
            part.save_pretrained(folder)

    def expected_text(self, image):
        """What transformers' processor writes for a picture. Whole processors need torchvision, for videos."""
        kind, (token, *frame) = self.family.image_processor, self.family.markers
        options = {"return_row_col_info": True} if kind in ("Idefics3", "SmolVLM") else {}
        inputs = self.image_processor([image], return_tensors="pt", **options)
        own = SimpleNamespace(image_token=token, image_processor=self.image_processor)
        if kind == "Gemma3":
            own = SimpleNamespace(boi_token=frame[0], eoi_token=frame[1], image_token=token, boi_token_id=FIRST + 1)
            self.tokenizer.__dict__.update(vars(own))
            own = transformers.Gemma3Processor(self.image_processor, self.tokenizer, image_seq_length=16)
        elif kind == "Gemma4":
            own.boi_token, own.eoi_token = frame
        elif kind == "Pixtral":  # its processor cannot even be imported without torchvision
            rows, columns = (int(side) // 8 for side in inputs["image_sizes"][0])
            return ((token * columns + frame[0]) * rows).removesuffix(frame[0]) + frame[1]
        elif options:
            kind, own.fake_image_token, own.global_image_tag = "Idefics3", *frame[:2]
            own.image_seq_len = self.network.model.image_seq_len
        return getattr(transformers, f"{kind}Processor").replace_image_token(own, inputs, 0)

    @torch.inference_mode()
    def expected_logits(self, tokens, images):
        kind, network = self.family.model_type, self.network
        inputs = dict(
            self.image_processor([images] if kind in ("idefics3", "smolvlm") else images, return_tensors="pt")
        )
        for unused in ("num_crops", "num_soft_tokens_per_image"):
            inputs.pop(unused, None)
        ids = torch.tensor([tokens])
        if kind == "gemma3":
            inputs["token_type_ids"] = (ids == FIRST).long()
        elif kind.startswith(("gemma4", "qwen")):
            inputs["mm_token_type_ids"] = (ids == FIRST).long()
        if kind == "gemma4_unified":  # the masks with which it generates, which a bare forward pass does not make
            embeddings = torch.zeros(1, len(tokens), 1)
            positions, types = torch.arange(len(tokens))[None], inputs["mm_token_type_ids"]
            inputs["attention_mask"] = network.create_masks_for_generate(
                network.config, embeddings, None, None, positions, types
            )
        return network(input_ids=ids, use_cache=False, **inputs).logits[0]


def opened(folder, **settings):
    config = EngineConfig(model=str(folder), device="cpu", threads=1, **settings)
    loaded = load_model(config)
    loaded.model.allocate(CacheSize(64, 64, 4))
    return loaded, sight_of(loaded, config)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def picture_of(image):
    digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
    return Picture(digest, *image.size, lambda: image)


def prompt_of(sight, tokenizer, *parts, scope="", adapter=None):
    """Each part is a text or a picture."""
    text = "".join(part if isinstance(part, str) else sight.text(part) for part in parts)
    tokens = tokenizer.encode(text)
    return Prompt(tokens, sight.spans(tokens, [part for part in parts if not isinstance(part, str)], scope, adapter))


def encode(prompt):
    for span in prompt.spans:
        while span.encoding and not span.encoding.done:
            span.encoding.advance(1000)
    return prompt
