"""Tiny random encoders and decoders, saved by sentence-transformers itself."""

import random

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.tiny import END, WIDTH, byte_tokenizer

HIDDEN, LIMIT, PAD = 72, 60, 259
_random = random.Random(0)
TEXTS = ["", " Zoë  said: 你好\n", *("".join(_random.choices("abc DEF", k=k)) for k in (1, 14, 15, 31, 58))]
LONG = "".join(_random.choices("abc DEF", k=200))

# How each family's tokenizer frames one text and a pair.
_FRAMES = {
    "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
    "xlm-roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "qwen3": ("$A <|end|>", "$A </s> $B <pad>"),
}


def save_network(folder, family, kind=AutoModel, chat_template=None, **options):
    shape = {"vocab_size": WIDTH, "hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 6}
    shape |= {"intermediate_size": 100, "max_position_embeddings": 400, "pad_token_id": PAD}
    if family == "qwen3":
        shape |= {"num_key_value_heads": 2, "head_dim": 16}
    if kind is AutoModelForSequenceClassification:
        shape |= {"num_labels": 1}
    torch.manual_seed(0)
    network = kind.from_config(AutoConfig.for_model(family, **shape | options))
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.12)
    network.save_pretrained(folder)

    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>"})
    specials = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<|end|>", "<s>", "</s>", "<pad>")]
    assert (specials[0][1], specials[-1][1]) == (END, PAD)
    single, pair = _FRAMES.get(family, _FRAMES["bert"])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, pair, specials)
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if family in ("bert", "electra") else [])]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = inputs
    tokenizer.model_max_length, tokenizer.chat_template = LIMIT, chat_template
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_embedder(folder, family, mode="mean", after=(), include_prompt=True, chat_template=None, **options):
    kind = AutoModelForCausalLM if family == "qwen3" else AutoModel
    transformer = modules.Transformer(save_network(folder / "network", family, kind, chat_template))
    pooling = modules.Pooling(HIDDEN, mode, include_prompt=include_prompt)
    SentenceTransformer(modules=[transformer, pooling, *after], device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return str(folder)
