"""How much of the machine's bandwidth and arithmetic a model gets."""

import argparse
import random
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedConfig

from benchmarks.cpu import limits
from benchmarks.harness import contenders
from benchmarks.harness.comparison import heading, in_turns, row
from benchmarks.harness.workloads import completion, filler, send, standard
from tokenloom.config import DEFAULT_MODEL


@contextmanager
def random_checkpoint(config: PreTrainedConfig) -> Iterator[str]:
    """A folder with random bfloat16 weights in the config's shape, and the default model's tokenizer."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1_000_003, dtype=torch.bfloat16) / 50  # repeated, which is far quicker than drawing them all
    for parameter in network.parameters():
        for run in parameter.detach().view(-1).split(len(noise)):
            run.copy_(noise[: len(run)])
    with tempfile.TemporaryDirectory() as folder:
        network.save_pretrained(folder)
        AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
        del network, parameter, run
        yield folder


def share_of_limit(model: str, rounds: int) -> None:
    """Counts only the work that no implementation could skip, and times it from outside the server."""
    config = AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config)
    head = network.get_output_embeddings().weight.numel()
    body = network.base_model.num_parameters(exclude_embeddings=True)

    def decoding(url: str, rng: random.Random) -> float:
        (reply,) = send(url, [completion(filler(rng, 32), 128)])[1]
        return 127 * 2 * (body + head) / (reply.end - reply.events[0])

    def prompt(url: str, rng: random.Random) -> float:
        seconds, (reply,) = send(url, [completion(filler(rng, 2000), 1)])
        count = reply.usage["prompt_tokens"]
        # Of the last layer, only the last row is needed.
        layers = config.num_hidden_layers
        attending = getattr(config, "layer_types", ["full_attention"] * layers).count("full_attention")
        return count * 2 * (body + attending * config.hidden_size * count) * (layers - 1) / layers / seconds

    def prompt_rate(url: str, rng: random.Random) -> float:
        seconds, (reply,) = send(url, [completion(filler(rng, 2000), 1)])
        return reply.usage["prompt_tokens"] / seconds

    heading(f"{(body + head) / 1e6:,.0f}M parameters, no speculation", "tokenloom", "the machine", "share")
    with contenders.tokenloom(model, "--no-speculation") as server:
        for name, measure, limit in (
            ("one user decoding, GB/s", decoding, lambda: limits.read_bandwidth(2 * (body + head))),
            ("a 2,000-token prompt, GFLOP/s", prompt, limits.flops),
        ):
            pairs = [(in_turns(f"{name} {i}", [server], measure, 1)[0][0], limit()) for i in range(rounds)]
            medians = (statistics.median(each) / 1e9 for each in zip(*pairs, strict=True))
            row(name, *medians, f"{statistics.median(ours / most for ours, most in pairs):.0%}")
        row("a 2,000-token prompt, tokens/s", in_turns("prompt", [server], prompt_rate, 1)[0][0], None, None)
        for name in ("solo", "batch"):
            row(f"{name}, tokens/s", in_turns(name, [server], standard(name), 1)[0][0], None, None)


def limit(arguments: argparse.Namespace) -> None:
    """Our share of the machine's bandwidth and arithmetic."""
    share_of_limit(arguments.model, arguments.rounds)


def large(arguments: argparse.Namespace) -> None:
    """The same for random weights of 1.1B parameters, in another shape."""
    shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_attention_heads": 16}
    config = LlamaConfig(**shape, num_key_value_heads=4, vocab_size=49152, tie_word_embeddings=True)
    with random_checkpoint(config) as folder:
        share_of_limit(folder, arguments.rounds)
