"""How two models of one server divide the machine: one answer is written while texts are embedded in bulk.

Each rate is given as a share of the same work's rate alone. Other flags go to the server.
"""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from tokenloom.cli.served import served
from tokenloom.config import DEFAULT_MODEL

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WORK = {  # the route, the body, and how many units that is
    "tokens/s": ("/generate", {"prompt": "Once upon a time", "max_length": 32, "eos": [], "seed": 1, "top_k": 50}, 32),
    "texts/s": ("/v1/embeddings", {"input": ["The old king walks under the bright stone. " * 12] * 8}, 8),
}


def rate(server, unit, seconds):
    (path, body, units), start, count = WORK[unit], time.monotonic(), 0
    while not count or time.monotonic() < start + seconds:
        status, text = server.call(path, json.dumps(body))
        assert status == 200, text
        count += units
    return count / (time.monotonic() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=5)
    arguments, flags = parser.parse_known_args()
    with served(DEFAULT_MODEL, [EMBEDDER, "--no-speculation", *flags]) as server, ThreadPoolExecutor(2) as pool:
        print(f"Ready after {server.ready_seconds:.2f} s", file=sys.stderr)
        for unit in WORK:
            rate(server, unit, 0)
        print(*(line["message"] for line in server.log() if line["message"].startswith("Loaded")), file=sys.stderr)
        alone = [rate(server, unit, arguments.seconds) for unit in WORK]
        together = list(pool.map(lambda unit: rate(server, unit, 2 * arguments.seconds), WORK))
    print("| work | alone | together | share |\n|---|---|---|---|")
    for unit, own, shared in zip(WORK, alone, together, strict=True):
        print(f"| {unit} | {own:.1f} | {shared:.1f} | {shared / own:.0%} |")


if __name__ == "__main__":
    main()
