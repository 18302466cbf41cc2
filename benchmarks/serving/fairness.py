"""How long a short request waits for its first token while another key loads the server."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from http.client import HTTPConnection

from benchmarks.harness.comparison import heading, row
from benchmarks.harness.workloads import Body, completion, filler
from tokenloom.cli.served import Served, served

PLACES, QUEUE, STEP_TOKENS = 64, 64, 256
HOGS: dict[str, Callable[[random.Random], list[Body]]] = {
    "nothing": lambda rng: [],
    "a prompt of 4,000 tokens": lambda rng: [completion(filler(rng, 4000), 1)],
    "128 choices": lambda rng: [completion(filler(rng, 32), 200) | {"n": 128}],
    "a full queue": lambda rng: [completion(filler(rng, 32), 200) for _ in range(PLACES + QUEUE)],
}


def fairness(arguments: argparse.Namespace) -> None:
    """The wait of a 16-token prompt for its first token, behind another key's work."""
    flags = f"--device cpu --dtype bfloat16 --cache-tokens 32768 --api-key heavy,light --max-running {PLACES}"
    flags += f" --max-waiting {QUEUE} --step-tokens {STEP_TOKENS}"
    rng = random.Random()
    with served(arguments.model, flags.split()) as server:
        _first_token_seconds(server, rng, STEP_TOKENS)  # a warm-up
        full_step = statistics.median(_first_token_seconds(server, rng, STEP_TOKENS) for _ in range(3))
        heading(f"a short request behind (a full step takes {1000 * full_step:,.0f} ms)", "ms", "full steps", "most")
        for name, hog in HOGS.items():
            waits = [_wait_behind(server, hog(rng), rng, full_step) for _ in range(arguments.rounds)]
            median = statistics.median(waits)
            row(name, 1000 * median, median / full_step, max(waits) / full_step)


def _wait_behind(server: Served, bodies: list[Body], rng: random.Random, full_step: float) -> float:
    with ExitStack() as stack:
        for connection in [stack.enter_context(closing(_post(server, "heavy", body))) for body in bodies]:
            if (status := connection.getresponse().status) != 200:
                raise SystemExit(f"The heavy key's request got {status}.")
        time.sleep(rng.uniform(1, 2) * full_step)  # so that it arrives at any moment of a step
        wait = _first_token_seconds(server, rng, 16)
    while server.metrics()["num_requests_running"]:  # closing the connections has aborted the rest
        time.sleep(0.05)
    return wait


def _first_token_seconds(server: Served, rng: random.Random, prompt_tokens: int) -> float:
    begun = time.perf_counter()
    with closing(_post(server, "light", completion(filler(rng, prompt_tokens), 1))) as connection:
        if b'"finish_reason":"length"' not in (reply := connection.getresponse().read()):
            raise SystemExit(f"The short request failed: {reply!r}")
    return time.perf_counter() - begun


def _post(server: Served, key: str, body: Body) -> HTTPConnection:
    connection = server.connect()
    connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}), {"x-api-key": key})
    return connection
