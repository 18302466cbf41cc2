"""What an agent does: it reads about 8,000 tokens, then a tool's result after them, and writes at that depth."""

import argparse
import random
from pydoc_data.topics import topics

from benchmarks.cpu.laptop import contenders_of
from benchmarks.harness.comparison import in_turns, report
from benchmarks.harness.workloads import completion, send

NOTES = " ".join(topics[name] for name in ("specialnames", "types", "compound")).split()
STAGES = ("session: read", "a turn", "write")


def one_session(url: str, rng: random.Random) -> tuple[float, float, float]:
    """Tokens a second in each stage. Each prompt goes on from the one before, as a prefix cache likes."""
    start = f"Notes {rng.randrange(10**6)}."
    sizes = ((5000, 1), (5300, 1), (5310, 48))
    read, turn, write = send(url, [completion(" ".join([start, *NOTES[:words]]), new) for words, new in sizes])[1]
    first, second = (reply.usage["prompt_tokens"] for reply in (read, turn))
    return (
        first / (read.end - read.start),
        (second - first) / (turn.end - turn.start),
        (write.usage["completion_tokens"] - 1) / (write.end - write.events[0]),
    )


def session(arguments: argparse.Namespace) -> None:
    """For the models and peers of the laptop part, which need a context of 9,000 tokens here."""
    with contenders_of(arguments) as field:
        rounds = in_turns("session", field.values(), one_session, arguments.rounds)
        for stage, name in enumerate(STAGES):
            report(name, [[rates[stage] for rates in servers] for servers in rounds], ours=len(arguments.laptop_models))
