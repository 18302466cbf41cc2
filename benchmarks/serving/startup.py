"""The seconds from a server's launch until it is ready, and its memory: at a first start, and at the next."""

import argparse
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.comparison import heading, row
from tokenloom.cli.served import free_port, launched

HERE = Path(__file__).parents[2]


def start(checkout: Path, arguments: str, cache: str) -> tuple[float, int, int]:
    """Seconds to ready, and the bytes that are resident then and were at the peak."""
    port = free_port()
    variables = [f"PYTHONPATH={checkout}", f"TOKENLOOM_WEIGHT_CACHE_DIR={cache}"]
    command = ["env", *variables, sys.executable, "-P", "-m", "tokenloom", "serve", "--device", "cpu"]
    with launched(f"http://127.0.0.1:{port}", [*command, "--port", str(port), *shlex.split(arguments)], "/ready") as up:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{up.process.pid}/status").read_text().splitlines())
        resident, peak = (1024 * int(status[name].split()[0]) for name in ("VmRSS", "VmHWM"))
        return up.ready_seconds, resident, peak


def two_starts(checkout: Path, arguments: str) -> list[tuple[float, int, int]]:
    with tempfile.TemporaryDirectory() as cache:
        return [start(checkout, arguments, cache) for _ in ("first", "later")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="each with its flags, such as 'owner/model --quantize int4'")
    parser.add_argument("--beside", nargs=2, metavar=("CHECKOUT", "MODEL"), help="also start another built checkout")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    servers = [(HERE, model) for model in arguments.models]
    if arguments.beside:
        servers.append((Path(arguments.beside[0]), arguments.beside[1]))
    rounds = [[two_starts(*server) for server in servers] for _ in range(arguments.rounds)]
    heading("start", "seconds to ready", "GB when ready", "GB at the peak")
    for (checkout, model), pairs in zip(servers, zip(*rounds, strict=True), strict=True):
        name = Path(model).name + ("" if checkout == HERE else f" in {checkout}")
        for which, starts in zip(("first", "later"), zip(*pairs, strict=True), strict=True):
            seconds, resident, peak = map(statistics.median, zip(*starts, strict=True))
            row(f"{name}, {which}", seconds, resident / 1e9, peak / 1e9)


if __name__ == "__main__":
    main()
