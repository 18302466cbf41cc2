"""What one replica can carry, alone and behind Ray Serve.

After `make test-ray` has made its environment, and with the model already downloaded:
tests/ray/isolated .venv-ray/bin/python -m benchmarks.serving.ray_overhead
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

from tests.commands import client_for, free_port, run, running, wait_for
from tests.ray.cluster import cluster
from tokenloom.config import DEFAULT_MODEL
from tokenloom.host import usable_cores

TOKENLOOM = Path(sys.executable).with_name("tokenloom")
FIGURES = {
    "requests/s": lambda report: report["requests_per_second"],
    "new tokens/s": lambda report: report["output_tokens_per_second"],
    "first token, median ms": lambda report: report["time_to_first_token_ms"]["p50"],
    "each later token, median ms": lambda report: report["time_per_output_token_ms"]["p50"],
}


def measure(name: str, port: int, rounds: int) -> None:
    for clients in (1, 16):
        load = [f"--clients={clients}", f"--requests={max(6, 3 * clients)}", "--prompt-tokens=128", "--max-length=128"]
        command = [TOKENLOOM, "bench", f"--url=http://127.0.0.1:{port}", *load, "--json"]
        reports = [json.loads(run(*command)) for _ in range(rounds)]
        cells = [f"{statistics.median(map(figure, reports)):,.2f}" for figure in FIGURES.values()]
        print(f"| {name} | {clients} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, default=usable_cores(), help="fewer leaves cores for Ray's processes")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of this many")
    arguments = parser.parse_args()
    variables = {"TOKENLOOM_MODEL": arguments.model, "TOKENLOOM_THREADS": str(arguments.threads)}
    variables |= {"TOKENLOOM_MAX_RUNNING": "16", "TOKENLOOM_CACHE_TOKENS": "65536"}
    print(f"| server | clients | {' | '.join(FIGURES)} |\n{'|---' * (2 + len(FIGURES))}|", flush=True)

    port = free_port()
    with (
        running(TOKENLOOM, "serve", f"--port={port}", env=os.environ | variables) as server,
        client_for(port) as client,
    ):
        wait_for(lambda: client.get("/ready").is_success, server, 600)
        measure("`tokenloom serve`", port, arguments.rounds)
    with cluster(variables, nodes=1, cores=arguments.threads) as fleet:
        time.sleep(10)  # Ray's own processes are still starting
        measure("one replica behind Ray", fleet.port, arguments.rounds)


if __name__ == "__main__":
    main()
