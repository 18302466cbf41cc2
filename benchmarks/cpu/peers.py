"""The five workloads, smoothness, memory and start-up, beside other servers of the same model."""

import argparse
import random
import statistics
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import contenders
from benchmarks.harness.chart import bar_chart
from benchmarks.harness.comparison import compare, heading, in_turns, memory_and_start, row
from benchmarks.harness.workloads import order, send, standard, standard_loads, worst_gap


def tokens_for_the_schema(url: str, rng: random.Random) -> float:
    """A server that writes a tighter layout has less to do in `structured`."""
    replies = send(url, [order(rng) for _ in range(8)], 8)[1]
    return statistics.fmean(reply.usage["completion_tokens"] for reply in replies)


def peers(arguments: argparse.Namespace) -> None:
    """Speculation is off, since random words flatter it."""
    with ExitStack() as stack:
        field = {"tokenloom": stack.enter_context(contenders.tokenloom(arguments.model, "--no-speculation"))}
        field |= {name: stack.enter_context(contenders.peer(*words)) for name, *words in arguments.peer}
        heading("workload", *field, "over the best peer")
        figures = {}
        for name, load in standard_loads(random.Random()).items():
            label = f"{name}, {load.unit}"
            medians = compare(label, field.values(), standard(name), arguments.rounds)
            figures[label] = dict(zip(field, medians, strict=True))
        row("tokens in an answer of structured", *in_turns("tokens", field.values(), tokens_for_the_schema, 1)[0], None)
        compare("p99 ms between tokens, long prompt arriving", field.values(), worst_gap, arguments.rounds, lower=True)
        memory_and_start(field.values())
    if arguments.chart:
        Path(arguments.chart).write_text(bar_chart(figures))
