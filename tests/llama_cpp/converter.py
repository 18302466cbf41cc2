"""What runs in a process of its own, since llama.cpp's converter needs the `gguf` package that comes with it."""

import json
import logging
import re
import sys
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.heads import store_head, take_last_layer, with_one_more_layer

# A trained layer adds little to what is there. Dozens of layers that each replaced it would blow up any rounding.
_OUTPUTS = re.compile(r"\.(o_proj|out_proj|down_proj|w2|output_linear|fc2_latent_proj)\b")


def start(llama_cpp):
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    logging.disable(logging.WARNING)


@torch.no_grad()
def write_weights(folder, config, tokens, head=False):
    """Save a random language model beside the config as it is spelled. Returns transformers' last logits.

    With a `head` for multi-token prediction, those are of no use: they come after its layer too.
    """
    outer = {key: config[key] for key in ("architectures", "tie_word_embeddings") if key in config}
    stated = outer | config.get("text_config", config)
    (folder / "config.json").write_text(json.dumps(with_one_more_layer(stated) if head else stated))
    torch.manual_seed(0)
    settings = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # Only the eager attention caps Gemma 2's scores.
    network = AutoModelForCausalLM.from_config(settings, dtype=torch.float32, attn_implementation="eager").eval()
    for name, tensor in network.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, (0.1 if _OUTPUTS.search(name) else 0.6) * max(tensor.shape[-1], 16) ** -0.5)
        else:
            tensor.add_(0.1 * torch.randn_like(tensor))
        if ".experts." in name and tensor.ndim == 3:
            tensor[1:].mul_(0.2).add_(tensor[0])  # so that a near tie among them, decided otherwise, changes little
        if name.endswith("q_norm.weight") and settings.model_type.startswith("gemma4"):
            tensor.mul_(0.1)  # nothing else scales its scores, and sharp ones would blow up rounding errors
        tensor.copy_(tensor.bfloat16())
    logits = network(torch.tensor([tokens]), logits_to_keep=1, use_cache=False).logits[0, -1]
    network.bfloat16().save_pretrained(folder)
    if head:
        store_head(folder, take_last_layer(network), stated["num_hidden_layers"], "qwen" in settings.model_type)
    (folder / "config.json").write_text(json.dumps(stated))
    return logits.numpy()


@torch.inference_mode()
def convert(folder, config, path, vocabulary, precision="MOSTLY_BF16", head=False, only_head=False):
    """`vocabulary` is a GGUF file's metadata, which stands in for the tokenizer that the folder lacks."""
    import gguf
    from conversion import ModelBase, get_model_class
    from conversion.base import ModelType, get_model_architecture

    def write_vocabulary():
        for key, value in vocabulary.items():
            kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
            converter.gguf_writer.add_key_value(key, value, kind)

    kind = get_model_class(get_model_architecture(config, ModelType.TEXT))
    # It is written for transformers 4, which keeps a config's own spellings.
    stated = mock.patch.object(ModelBase, "load_hparams", lambda *_, **__: json.loads(json.dumps(config)))
    with stated, mock.patch.multiple(kind, no_mtp=not head, mtp_only=only_head):
        converter = kind(folder, gguf.LlamaFileType[precision], path, eager=True, model_name=folder.name)
        converter = getattr(converter, "impl", converter)  # Mistral 3's hands its work to another
        if vocabulary:
            converter.set_vocab = write_vocabulary
        converter.write()
