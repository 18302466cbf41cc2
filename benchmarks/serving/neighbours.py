"""What four clients that send heavy requests, one after another, do to a small constrained request beside them."""

import itertools
import json
import statistics
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.client import HTTPException

from benchmarks.harness.comparison import heading, row
from benchmarks.harness.contenders import Server
from benchmarks.harness.workloads import PROSE, chat
from tokenloom.cli.served import served

CLIENTS, SECONDS = 4, 3
FRESH = "FRESH"  # becomes a new number in each request, so that no cache spares the server any work
SERIAL = itertools.count()


def record(name, size):
    fields = {f"{name}_{index}": {"type": "integer", "minimum": index, "maximum": 977 * index} for index in range(size)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def generate(**constraint):
    """The budget is too small, so the request is refused once it is compiled and takes no turn on the model."""
    return "/generate", {"prompt": "a", "max_length": 1} | constraint


TOOLS = [
    {"type": "function", "function": {"name": f"f{n}", "parameters": record(f"{FRESH}_{n}", 8)}} for n in range(128)
]
HEAVY = {
    "2 MB to /tokenize": ("/tokenize", {"prompt": (PROSE * 99)[:2_000_000]}),
    "a message of 400,000 special tokens": ("/v1/chat/completions", chat("<|im_end|>" * 400_000, 1)),
    "a grammar with a match of 40 MB": generate(grammar=f'start: "{FRESH}" B{{9999}}\nB: /a{{4000}}/'),
    "a regex of 26 lookaheads": generate(regex=FRESH + "".join(f"(?=.*{chr(97 + n)})" for n in range(26)) + ".*"),
    "a schema of 2,000 fields": generate(json_schema={"anyOf": [record(f"{FRESH}_{n}", 100) for n in range(20)]}),
    "128 new tools": ("/v1/chat/completions", chat("Hi", 1, tools=TOOLS, tool_choice="required", finish_match=True)),
}
SMALL = json.dumps({"prompt": "Is the sky blue?", "regex": f" (yes|no)|x{FRESH}", "max_length": 1})


def call(server, path, text):
    return server.call(path, text.replace(FRESH, str(next(SERIAL))).encode())


def small_latencies(server):
    """In milliseconds."""
    latencies, end = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        status, text = call(server, "/generate", SMALL)
        if status != 200:
            raise SystemExit(text)
        latencies.append(1000 * (time.perf_counter() - start))
    return latencies


@contextmanager
def in_flight(server, requests):
    """A client for each request. Yields a count of the statuses that they get."""
    statuses, over = Counter(), threading.Event()

    def client(path, text):
        with suppress(OSError, HTTPException):  # the server has been told to stop
            while not over.is_set():
                statuses[call(server, path, text)[0]] += 1

    threads = [threading.Thread(target=client, args=(path, json.dumps(body))) for path, body in requests]
    for thread in threads:
        thread.start()
    try:
        yield statuses
    finally:
        over.set()
        for thread in threads:
            thread.join()


def neighbours(arguments):
    with served(arguments.model, ["--device", "cpu"]) as server:
        call(server, "/generate", SMALL)
        heading(f"beside {CLIENTS} of", "a small request: median, ms", "worst", "the heavy ones' statuses")
        for name, request in {"nothing": None, **HEAVY}.items():
            with in_flight(server, [request] * CLIENTS if request else []) as statuses:
                latencies = small_latencies(server)
            counts = ", ".join(f"{status} x {count}" for status, count in statuses.items())
            row(name, statistics.median(latencies), max(latencies), counts)
        memory = Server(server.url, server.process)
        with in_flight(server, HEAVY.values()):
            time.sleep(1)
            peak, start = memory.peak_bytes(), time.perf_counter()
            server.process.terminate()
            status, seconds = server.process.wait(60), time.perf_counter() - start
    print(f"\nPeak memory was {peak / 1e9:.2f} GB.")
    print(f"With one of each in flight, SIGTERM ended the server in {seconds:.1f} s, with status {status}.")
