"""Speed on a CPU, beside any peers. Servers take turns; each figure is the median of the rounds, as is each ratio."""

import argparse
import random
import shlex
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks import contenders
from benchmarks.chart import bar_chart
from benchmarks.comparison import compare, heading, in_turns, row
from benchmarks.limit_share import random_checkpoint, share_of_limit
from benchmarks.workloads import (
    PROSE,
    Body,
    Load,
    chat,
    completion,
    mixed,
    order,
    send,
    standard,
    standard_loads,
    throughput,
    worst_gap,
)
from tokenloom.config import DEFAULT_MODEL, EngineConfig
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.step import Chunk
from tokenloom.models.loading import load_model


def peers(arguments: argparse.Namespace) -> None:
    """The five workloads, smoothness, memory and start-up."""
    with ExitStack() as stack:
        field = {"tokenloom": stack.enter_context(contenders.tokenloom(arguments.model))}
        for name, url, *command in arguments.peer:
            if command:
                field[name] = stack.enter_context(contenders.peer(url, shlex.split(command[0])))
            else:
                field[name] = contenders.listening(url)
        heading("workload", *field, "over the best peer")
        figures = {}
        for name, load in standard_loads(random.Random()).items():
            label = f"{name}, {load.unit}"
            figures[label] = dict(
                zip(field, compare(label, field.values(), standard(name), arguments.rounds), strict=True)
            )
        compare("p99 ms between tokens, long prompt arriving", field.values(), worst_gap, arguments.rounds, lower=True)
        row("peak memory, GB", *((peak := server.peak_bytes()) and peak / 1e9 for server in field.values()), None)
        row("seconds to ready", *(server.ready_seconds for server in field.values()), None)
    if arguments.chart:
        Path(arguments.chart).write_text(bar_chart(figures))


def limit(arguments: argparse.Namespace) -> None:
    """Our share of the machine's bandwidth and arithmetic."""
    share_of_limit(arguments.model, arguments.rounds)


def large(arguments: argparse.Namespace) -> None:
    """The same for random weights of 1.1B parameters, in another shape."""
    shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_attention_heads": 16}
    config = LlamaConfig(**shape, num_key_value_heads=4, vocab_size=49152, tie_word_embeddings=True)
    with random_checkpoint(config) as folder:
        share_of_limit(folder, arguments.rounds)


def features(arguments: argparse.Namespace) -> None:
    """What int8, speculation and constraints gain, and what a crowd costs."""

    def copying(url: str, rng: random.Random) -> float:
        text = " ".join(PROSE.split()[rng.randrange(1500) :][:100])
        body = completion(f"{text}\n\nOnce more, word for word:\n\n{' '.join(text.split()[:8])}", 100)
        return throughput(url, Load(1, [body | {"temperature": 0}]))

    def writing(url: str, rng: random.Random) -> float:
        topic = rng.choice(["why the sky is blue", "how bread rises", "what a compiler does", "why tides turn"])
        return throughput(url, Load(1, [chat(f"Explain {topic}.", 96, temperature=0.8, seed=rng.randrange(999))]))

    def seeded(bodies: list[Body], clients: int, url: str, rng: random.Random) -> float:
        return throughput(url, Load(clients, [body | {"seed": rng.randrange(999)} for body in bodies]))

    def solo(url: str, rng: random.Random) -> float:
        return seeded(standard_loads(rng)["solo"].bodies[:1], 1, url, rng)

    def batch(url: str, rng: random.Random) -> float:
        return seeded(mixed(rng, 16), 16, url, rng)

    def crowd(url: str, rng: random.Random) -> float:
        return throughput(url, Load(160, mixed(rng, 160))) / throughput(url, Load(16, mixed(rng, 96)))

    def schema_time(url: str, rng: random.Random) -> float:
        seconds, replies = send(url, [order(rng) for _ in range(6)])
        counts = [reply.usage["completion_tokens"] for reply in replies]
        return seconds / send(url, [chat(order(rng)["messages"][0]["content"], n, ignore_eos=True) for n in counts])[0]

    model, rounds = arguments.model, arguments.rounds
    turns = 5 * rounds  # many short ones, since a machine's speed drifts by more than some of these differences
    with contenders.tokenloom(model) as usual, contenders.tokenloom(model, "--no-speculation") as plain:
        heading("tokens/s", "with", "without", "ratio")
        with contenders.tokenloom(model, "--no-speculation", "--quantize", "int8") as int8:
            for measure in (solo, batch):
                compare(f"int8, {measure.__name__}", [int8, plain], measure, turns)
        for measure in (copying, writing, solo, batch):
            compare(f"speculation, {measure.__name__}", [usual, plain], measure, turns)
        heading("ratio", "median", "range")
        for name, server, measure in (
            ("throughput at 160 streams over that at 16", usual, crowd),
            ("time to fill the schema over that for as many free tokens", usual, schema_time),
        ):
            ratios = [result for (result,) in in_turns(name, [server], measure, rounds)]
            row(name, statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}")


@torch.inference_mode()
def accuracy(arguments: argparse.Namespace) -> None:
    """How far narrow weights move the next-token distribution from transformers' in float32, on real text."""
    tokens = AutoTokenizer.from_pretrained(arguments.model).encode(PROSE)
    windows = [tokens[start : start + 512] for start in range(0, len(tokens) - 512, 512)]

    def theirs(dtype: torch.dtype) -> Callable[[list[int]], torch.Tensor]:
        network = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        return lambda window: network(torch.tensor([window])).logits[0].float()

    def ours(quantize: str | None) -> Callable[[list[int]], torch.Tensor]:
        model = load_model(EngineConfig(model=arguments.model, device="cpu", dtype="bfloat16", quantize=quantize)).model
        model.allocate(CacheSize(32, 32))
        return lambda window: model.extend([Chunk(0, window, 0, 512, range(32), outputs=512)])

    exact = [logits.log_softmax(-1) for logits in map(theirs(torch.float32), windows)]
    heading(f"over {512 * len(windows):,} tokens", "mean KL", "same top token")
    for name, run in (
        ("transformers, bfloat16", theirs(torch.bfloat16)),
        ("tokenloom, bfloat16", ours(None)),
        ("tokenloom, int8", ours("int8")),
    ):
        divergences, agreements = [], []
        for window, truth in zip(windows, exact, strict=True):
            guess = run(window).log_softmax(-1)
            divergences.append((truth.exp() * (truth - guess)).sum(-1).mean().item())
            agreements.append((truth.argmax(-1) == guess.argmax(-1)).float().mean().item())
        row(name, f"{statistics.mean(divergences):.5f}", f"{statistics.mean(agreements):.1%}")


def main() -> None:
    parts = {part.__name__: part for part in (peers, limit, large, features, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", help="write the five workloads to this SVG file")
    parser.add_argument(
        "--peer",
        nargs="+",
        action="append",
        default=[],
        metavar="WORD",
        help="NAME URL, and if it is not running, a COMMAND to start it",
    )
    arguments = parser.parse_args()
    if any(len(peer) not in (2, 3) for peer in arguments.peer):
        parser.error("--peer takes NAME URL [COMMAND], with the command in quotes")
    for name in arguments.only:
        parts[name](arguments)


if __name__ == "__main__":
    main()
