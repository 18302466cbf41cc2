"""`tokenloom batch` beside the server on the same requests, and its memory over a long file.

python -m benchmarks.cpu.batch speed [--model MODEL] [--lines 128] [--new-tokens 16] [--rounds 3]
python -m benchmarks.cpu.batch memory [--lines 100000]
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.harness.comparison import heading, row
from benchmarks.harness.workloads import Body, completion, filler
from tokenloom.cli.served import served
from tokenloom.config import DEFAULT_MODEL

CLIENTS = 128  # as many requests as `tokenloom batch` keeps under way on a CPU
FLAGS = ["--device", "cpu", "--cache-tokens", "16384"]  # a cache that is soon full, so that its growth hides no other


def requests(count: int, words: int, new_tokens: int, rng: random.Random) -> list[Body]:
    return [completion(filler(rng, words), new_tokens) for _ in range(count)]


def batch_progress(model: str, bodies: list[Body], *flags: str) -> Iterator[tuple[int, float, int]]:
    """Run the command, and yield its results so far, the seconds since it began to answer, and its resident bytes."""
    with tempfile.TemporaryDirectory() as folder:
        source, output, log = (Path(folder, name) for name in ("in.jsonl", "out.jsonl", "log"))
        lines = ({"custom_id": str(i), "url": "/v1/completions", "body": body} for i, body in enumerate(bodies))
        source.write_text("".join(json.dumps(line) + "\n" for line in lines))
        output.touch()
        command = [sys.executable, "-m", "tokenloom", "batch", model, "--input", source, "--output", output]
        command += [*FLAGS, *flags]
        with log.open("wb") as errors, psutil.Popen(command, stderr=errors) as process, output.open("rb") as results:
            while b"request/s" not in log.read_bytes() and process.poll() is None:  # its bar follows the loading
                time.sleep(0.005)
            begun, done = time.time(), 0
            while done < len(bodies) and process.poll() is None:
                resident = process.memory_info().rss
                time.sleep(0.25)  # seldom, since this process shares the cores
                done += results.read().count(b"\n")
                yield done, output.stat().st_mtime - begun, resident
        if f"{len(bodies):,} answered, 0 failed" not in log.read_text():
            raise subprocess.SubprocessError(log.read_text()[-2000:])


def server_seconds(model: str, bodies: list[Body]) -> float:
    with served(model, FLAGS) as server, ThreadPoolExecutor(CLIENTS) as clients:
        begun = time.perf_counter()
        replies = list(clients.map(lambda body: server.call("/v1/completions", json.dumps(body)), bodies))
        seconds = time.perf_counter() - begun
    if failures := [text for status, text in replies if status != 200]:
        raise RuntimeError(failures[0])
    return seconds


def speed(arguments: argparse.Namespace) -> None:
    """Each starts afresh in each round, and loading is not counted."""
    rates = []
    for number in range(arguments.rounds):
        bodies = requests(arguments.lines or CLIENTS, 16, arguments.new_tokens, random.Random(number))
        *_, (_, seconds, _) = batch_progress(arguments.model, bodies)
        rates.append((len(bodies) / seconds, len(bodies) / server_seconds(arguments.model, bodies)))
    ratios = [batch / server for batch, server in rates]
    heading(arguments.model, "tokenloom batch", "the server", "ratio")
    spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    row("requests/s", *map(statistics.median, zip(*rates, strict=True)), spread)


def memory(arguments: argparse.Namespace) -> None:
    """On a tiny random model, since only the count of answers matters."""
    from tests.tiny import save, tiny_network

    bodies = requests(arguments.lines or 100_000, 4, 2, random.Random(0))
    marks = [len(bodies) * tenths // 10 for tenths in (1, 2, 5, 10)]
    heading("lines answered", "seconds", "resident MB")
    with tempfile.TemporaryDirectory() as folder:
        model = save(tiny_network(num_hidden_layers=1), folder)
        for done, seconds, resident in batch_progress(model, bodies, "--threads", "1"):
            while marks and done >= marks[0]:
                row(f"{marks.pop(0):,}", seconds, resident / 1e6)


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--lines", type=int)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
