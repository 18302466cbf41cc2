"""Random checkpoints in the shapes of published models, made with no network, and the work that they need."""

import gc
import itertools
import shutil
import string
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

from tokenloom.cli.selftest.shapes import Shape
from tokenloom.errors import TokenloomError


def configured(shape: Shape) -> PreTrainedConfig:
    config: PreTrainedConfig = AutoConfig.for_model(**shape, bos_token_id=None, eos_token_id=shape["vocab_size"] - 1)
    return config


def _network(shape: Shape, device: str) -> Any:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(configured(shape), dtype=torch.bfloat16)


def file_bytes(shape: Shape) -> int:
    return 2 * int(_network(shape, "meta").num_parameters())


def _tokenizer(size: int) -> Any:
    """Bytes, then ever longer runs of letters, then the end token. A schema's mask has as many tokens to sort out."""
    letters = string.ascii_lowercase + "Ġ"  # a space, as byte-level tokenizers write it
    runs = ("".join(run) for length in itertools.count(2) for run in itertools.product(letters, repeat=length))
    words = list(itertools.islice(runs, size - 257))
    vocabulary = {token: id for id, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), *words])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")


@contextmanager
def checkpoint(shape: Shape, device: str) -> Iterator[str]:
    """A temporary folder of bfloat16 weights. The device draws them, and has its memory back afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        if (needed := file_bytes(shape)) > (free := shutil.disk_usage(folder).free):
            sizes = f"Random weights need {needed / 1e9:.1f} GB, and the temporary folder has {free / 1e9:.1f} GB free"
            raise TokenloomError(f"{sizes}. Name another in TMPDIR.")
        torch.manual_seed(0)
        network = _network(shape, device).requires_grad_(False)
        for name, parameter in network.named_parameters():
            if name.endswith("A_log"):  # as drawn, a recurrent state would forget within a few positions
                parameter.uniform_(-6, -2)
            elif parameter.dim() == 1:  # at one or zero, a norm or a bias could be missing unseen
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        network.save_pretrained(folder, max_shard_size="2GB")  # a shard passes through the host's memory
        _tokenizer(shape["vocab_size"]).save_pretrained(folder)
        del network, parameter
        gc.collect()
        torch.cuda.empty_cache()
        yield folder


class Costs(NamedTuple):
    """What no implementation can skip, counted from a model's shape."""

    body: int  # weights that multiply each token: of the experts, only those that it chooses
    head: int
    layers: int
    attending: int  # those of the layers that attend
    queries: int  # values for a position, in one of them
    cached: int  # values of keys and values for a position, in all of them
    state: int  # float32 values that all recurrent layers keep

    @classmethod
    def of(cls, shape: Shape) -> "Costs":
        network = _network(shape, "meta")
        config, layers = network.config, network.config.num_hidden_layers
        chosen = getattr(config, "num_experts_per_tok", 1)
        matrices = [each for name, each in network.model.layers.named_parameters() if "conv1d" not in name]
        body = sum(chosen * each[0].numel() if each.dim() == 3 else each.numel() for each in matrices if each.dim() > 1)
        recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
        state = recurrent and config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        head, attending = config.hidden_size * config.vocab_size, layers - recurrent
        cached = 2 * attending * config.num_key_value_heads * size
        return cls(body, head, layers, attending, config.num_attention_heads * size, cached, recurrent * state)

    def weight_bytes(self, four_bits: bool) -> float:
        """--quantize int4 takes 4.625 bits a weight with its scales, and 8.5 in the head."""
        return (4.625 * self.body + 8.5 * self.head) / 8 if four_bits else 2 * (self.body + self.head)

    def cache_bytes(self, prompt: int, answer: int) -> int:
        """Each token after the first reads the keys and values before it, and reads and writes the states."""
        return sum(2 * self.cached * positions + 8 * self.state for positions in range(prompt, prompt + answer - 1))

    def flop(self, prompt: int, answer: int) -> float:
        """The last layer, which attends, and the head are counted only for the rows that need logits."""
        rows = prompt + answer - 1
        layer = 2 * self.body / self.layers
        attention = 2 * self.queries * rows**2  # two products, each over half of the square
        return (self.layers - 1) * rows * layer + (self.attending - 1) * attention + answer * (layer + 2 * self.head)
