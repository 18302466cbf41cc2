"""Tokenizers built on the spot, for schemes that no small public model covers."""

import json
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

_CORPUS = [
    "The quick brown fox jumps over the lazy dog, and the answer is yes or no.",
    "Hello world! The capital of France is Paris. Once upon a time there was a little house in the woods.",
    "It is true that this sentence is false; nothing more can be said about the weather in the morning.",
    '{"name": "Ada", "items": [1, 2, 30, 456], "ok": true, "note": null, "inner": {"key": "value"}, "list": []}',
    "See http://example.com/path?query=1 or https://example.org, 0123456789 + 7 * 8 = (a_b - c) % 9.",
    "Café déjà vu, привет мир. ABCDEFGHIJKLMNOPQRSTUVWXYZ",
]


@cache
def sentencepiece_tokenizer() -> PreTrainedTokenizerFast:
    """A small tokenizer shaped like Llama 2's: `<unk> <s> </s>`, 256 byte tokens, then pieces with `▁` for a space.

    It adds `<s>` and a space before the text, and spells characters that it lacks (a newline, an emoji) as bytes.
    """
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_CORPUS, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    learned = json.loads(learner.to_str())["model"]

    special = ["<unk>", "<s>", "</s>"]
    names = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab, merges = {name: index for index, name in enumerate(names)}, [tuple(pair) for pair in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens([AddedToken(name, normalized=False, special=True) for name in special])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
