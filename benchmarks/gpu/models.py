"""Random checkpoints in the shapes of published models, made with no network, and the work that they need."""

import gc
import itertools
import string
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

_SHARED = {"num_hidden_layers": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
LLAMA_3_8B = {
    **_SHARED,
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
}
GRANITE_3B_A800M = {
    **_SHARED,
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 1536,
    "intermediate_size": 512,
    "num_attention_heads": 24,
    "num_local_experts": 40,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": True,
}


def configured(shape: dict[str, object]) -> PreTrainedConfig:
    return AutoConfig.for_model(**shape, bos_token_id=None, eos_token_id=shape["vocab_size"] - 1)


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Bytes, then ever longer runs of letters, then the end token. A schema's mask has as many tokens to sort out."""
    letters = string.ascii_lowercase + "Ġ"  # a space, as byte-level tokenizers write it
    runs = ("".join(run) for length in itertools.count(2) for run in itertools.product(letters, repeat=length))
    words = list(itertools.islice(runs, size - 257))
    vocabulary = {token: id for id, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *words])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")


@contextmanager
def checkpoint(config: PreTrainedConfig, device: torch.device) -> Iterator[str]:
    """A temporary folder of bfloat16 weights. The device draws them, and has its memory back afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with device:
            network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        network.save_pretrained(folder)
        _tokenizer(config.vocab_size).save_pretrained(folder)
        del network
        gc.collect()
        torch.cuda.empty_cache()
        yield folder


class Costs(NamedTuple):
    """What no implementation can skip, counted from a model's shape."""

    body: int  # weights that multiply each token: of the experts, only those that it chooses
    head: int
    layers: int
    hidden: int
    cached: int  # values of keys and values for a position

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Costs":
        hidden, layers = config.hidden_size, config.num_hidden_layers
        keys = hidden // config.num_attention_heads * config.num_key_value_heads
        feed_forward = 3 * config.intermediate_size * getattr(config, "num_experts_per_tok", 1)
        body = layers * hidden * (2 * hidden + 2 * keys + feed_forward + getattr(config, "num_local_experts", 0))
        return cls(body, hidden * config.vocab_size, layers, hidden, 2 * keys * layers)

    def weight_bytes(self, four_bits: bool) -> float:
        """--quantize int4 adds two 16-bit numbers to every 32 weights, and gives the head eight bits and one."""
        return (5 * self.body + 8.5 * self.head) / 8 if four_bits else 2 * (self.body + self.head)

    def cache_bytes(self, prompt: int, answer: int) -> int:
        """Each token after the first reads the keys and values before it."""
        return 2 * self.cached * sum(range(prompt, prompt + answer - 1))

    def flop(self, prompt: int, answer: int) -> float:
        """The last layer and the head are counted only for the rows that need logits."""
        rows = prompt + answer - 1
        layer = 2 * self.body / self.layers
        attention = 2 * self.hidden * rows**2  # two products, each over half of the square
        return (self.layers - 1) * (rows * layer + attention) + answer * (layer + 2 * self.head)
