"""What int8, speculation and constraints gain, and what a crowd costs."""

import argparse
import random
import statistics

from benchmarks.harness import contenders
from benchmarks.harness.comparison import compare, heading, in_turns, row
from benchmarks.harness.workloads import (
    PROSE,
    Body,
    Load,
    chat,
    completion,
    mixed,
    order,
    send,
    standard_loads,
    throughput,
)


def features(arguments: argparse.Namespace) -> None:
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
