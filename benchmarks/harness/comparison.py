"""Servers take turns at the same work. Each figure is the median of the rounds, as is each ratio."""

import random
import statistics
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from benchmarks.harness.contenders import Server

Measure = Callable[[str, random.Random], float]
Result = TypeVar("Result")
RUN = random.random()  # new prompts for every run, or a peer would answer from the last run's cache


def row(*cells: object) -> None:
    shown = [f"{cell:,.{2 if cell < 100 else 0}f}" if isinstance(cell, float) else str(cell or "-") for cell in cells]
    print("| " + " | ".join(shown) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|" + "---|" * len(cells))


def in_turns(
    name: str, servers: Iterable[Server], measure: Callable[[str, random.Random], Result], rounds: int
) -> list[list[Result]]:
    """[round][server]. Within a round, all get the same requests."""

    def turn(server: Server, number: int) -> Result:
        with server.turn() as url:
            return measure(url, random.Random(f"{RUN} {name} {number}"))

    return [[turn(server, number) for server in servers] for number in range(rounds)]


def compare(
    name: str, servers: Iterable[Server], measure: Measure, rounds: int, lower: bool = False, ours: int = 1
) -> list[float]:
    return report(name, in_turns(name, servers, measure, rounds), lower, ours)


def report(name: str, results: list[list[float]], lower: bool = False, ours: int = 1) -> list[float]:
    """Print each server's figure, and how many times better the best of the first `ours` is than that of the rest."""
    sides = [(figures[:ours], figures[ours:]) for figures in results]
    ratios = [min(rest) / min(first) if lower else max(first) / max(rest) for first, rest in sides if rest]
    medians = [statistics.median(figures) for figures in zip(*results, strict=True)]
    row(name, *medians, ratios and f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    return medians


def memory_and_start(servers: Collection[Server]) -> None:
    row("peak memory, GB", *((peak := server.peak_bytes()) and peak / 1e9 for server in servers), None)
    row("seconds to ready", *(server.ready_seconds for server in servers), None)
