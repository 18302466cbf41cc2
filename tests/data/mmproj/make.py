"""Write a tiny random model of each family that sees with llama.cpp's own converter, and transformers' logits for it.

usage, from the repository's root: python -m tests.data.mmproj.make LLAMA_CPP_FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import WIDTH
from tests.vision.seeing import FIRST, Seeing, noise

HERE = Path(__file__).parent
IMAGES = [noise(200, 24), noise(30, 45, 1)]
PICTURE_TOKENS = 70
SMALL = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2}
QWEN = {"out_hidden_size": 16}
QWEN_PIXELS = {"size": {"shortest_edge": 70 * 64, "longest_edge": 70 * 64}}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA_4 = {"pad_token_id": 0, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0}
DELTA_NET = {"num_hidden_layers": 2, "layer_types": ["linear_attention", FULL], "linear_key_head_dim": 4}

# What differs from tests/vision/seeing.py: the sizes, and what a file does not state, which must be as in real models.
MODELS = {
    "idefics3": {"vision": {"layer_norm_eps": 1e-6}},
    "qwen2_5_vl": {
        "text": {"num_attention_heads": 1},
        "vision": QWEN | {"window_size": 112},
        "pixels": {"size": {"shortest_edge": 56**2, "longest_edge": 70 * 64}},
    },
    "qwen3_vl": {"vision": QWEN, "pixels": QWEN_PIXELS},
    "qwen3_vl_moe": {"vision": QWEN | {"depth": 2}, "pixels": QWEN_PIXELS},
    "qwen3_5": {"vision": QWEN | {"depth": 1}, "pixels": QWEN_PIXELS, "text": DELTA_NET | {"linear_value_head_dim": 4}},
    "gemma3": {"text": {"num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]}},
    "gemma4": {"text": GEMMA_4},
    "gemma4 small": {"text": GEMMA_4},
    "gemma4_unified": {
        "text": GEMMA_4 | {"moe_intermediate_size": None},
        "vision": {"mm_embed_dim": 16, "output_proj_dims": 16},
        "options": {"audio_config": {"audio_embed_dim": 4}},
    },
    "mistral3": {"text": {"model_type": "ministral3"}, "vision": {"num_hidden_layers": 3}},
}
MODELS["mistral3"]["text"]["rope_parameters"] = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 64.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}


def vocabulary_writer(markers):
    # Gemma 3's files end before its own token for an embedding.
    markers = ["<pad>" if name == "<image_soft_token>" else name for name in markers]
    names = ["<unk>", "<s>", "</s>", "▁", *(chr(256 + index) for index in range(4, WIDTH))]
    types = [2, 3, 3] + [1] * (WIDTH - 3)
    names[FIRST : FIRST + len(markers)], types[FIRST : FIRST + len(markers)] = markers, [3] * len(markers)

    def write(converter):
        converter.gguf_writer.add_tokenizer_model("llama")
        converter.gguf_writer.add_token_list(names)
        converter.gguf_writer.add_token_types(types)
        converter.gguf_writer.add_bos_token_id(1)
        converter.gguf_writer.add_eos_token_id(2)

    return write


def save_as_released(model, folder):
    """The converter is written for the makers' own files, which differ a little from what transformers saves."""
    model.network.save_pretrained(folder)
    tensors = load_file(path := folder / "model.safetensors")
    for name in list(tensors):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors[name] = model.network.state_dict()[name].mT.contiguous()
        elif model.family.model_type == "gemma3" and "vision_tower." in name and "vision_model" not in name:
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)
    save_file(tensors, path)
    if model.family.model_type.startswith("gemma"):  # its converter cuts the table to the tokenizer's size
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * WIDTH}, "added_tokens": []}))


def main(llama_cpp):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    import gguf
    from conversion import get_model_class

    expected = {}
    for name, changes in MODELS.items():
        with torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
            model = Seeing(name, folder := Path(temporary), **changes | {"text": SMALL | changes.get("text", {})})
            for tensor in model.network.state_dict().values():
                tensor.mul_(16).round_().div_(16)  # so that float16 holds them, and the files compress well
            tokens = model.tokenizer.encode("Look" + " and".join(map(model.expected_text, IMAGES)) + "Well?")
            name = name.replace(" ", "_")
            expected[f"{name}.tokens"] = torch.tensor(tokens, dtype=torch.int16)
            expected[name] = model.expected_logits(tokens, IMAGES)[-1].clone()
            save_as_released(model, folder)
            for mmproj in (False, True):
                kind = "LlamaForCausalLM" if name == "idefics3" and not mmproj else type(model.network).__name__
                converter = get_model_class(kind, mmproj=mmproj)
                for each in (converter, get_model_class("LlamaForCausalLM")):  # Mistral 3's hands over to a Llama's
                    each.set_vocab, each.no_mtp = vocabulary_writer(model.family.markers), True
                hparams = converter.load_hparams(folder, is_mistral_format=False)
                hparams["text_config"] |= model.family.text
                path = HERE / f"{'mmproj-' * mmproj}{name}.gguf"
                converter(folder, gguf.LlamaFileType.MOSTLY_F16, path, model_name=name, hparams=hparams).write()
    save_file(expected, HERE / "expected.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
