"""The server's CPU time for a request of a usual size, and of ten times that size, along each limit.

Prints the table in docs/performance.md. Flags go to the server.
"""

import itertools
import json
import sys

from tokenloom.cli.served import served
from tokenloom.config import DEFAULT_MODEL

_fresh = itertools.count()


def words(count):
    """Never the same twice, so that no cache helps."""
    mark = next(_fresh)
    return [f"w{mark}x{index}" for index in range(count)]


def native(**fields):
    return "/generate", {"prompt": "Once", "max_length": 1} | fields


def completion(**fields):
    return "/v1/completions", {"prompt": "Once", "max_tokens": 4, "ignore_eos": True, "seed": 1} | fields


def nested(depth):
    return {"type": "array", "items": nested(depth - 1), "maxItems": 2} if depth else {"enum": words(1)}


def record(count):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in words(count)}}


# What grows, its usual size, and the request for a size
CASES = [
    ("Body bytes", 400_000, lambda n: completion(max_tokens=0, user="a" * n)),
    ("JSON values", 9_000, lambda n: completion(max_tokens=0, metadata={"tags": ["a"] * n})),
    ("Prompt tokens, to tokenize", 800, lambda n: native(prompt=" word" * n, max_length=0)),
    ("Prompt tokens, to compute", 200, lambda n: native(prompt=" word" * n, cache_salt=words(1)[0])),
    ("New tokens", 20, lambda n: native(max_length=n, eos=[], stream=True, temperature=1, seed=1)),
    ("`n`", 4, lambda n: completion(n=n)),
    ("Prompts", 4, lambda n: completion(prompt=words(n))),
    ("Stop strings", 6, lambda n: native(max_length=8, stop=[word * 100 for word in words(n)])),
    ("`logit_bias` entries", 300, lambda n: native(max_length=8, logit_bias=dict.fromkeys(range(100, 100 + n), 0.1))),
    ("`top_logprobs`", 2, lambda n: completion(logprobs=n)),
    ("Regex alternatives", 100, lambda n: native(regex="|".join(words(n)), finish_match=False)),
    ("Choices", 100, lambda n: native(choice=words(n), finish_match=False)),
    ("Schema properties", 20, lambda n: native(json_schema=record(n), finish_match=False)),
    ("Schema depth", 3, lambda n: native(json_schema=nested(n), finish_match=False)),
]


def milliseconds(server, request, size):
    """Repeated until the clock's ticks of 10 ms no longer matter."""
    start, spent, count = sum(server.process.cpu_times()[:2]), 0, 0
    while spent < 0.5:
        path, body = request(size)
        status, text = server.call(path, json.dumps(body))
        assert status == 200, text
        spent, count = sum(server.process.cpu_times()[:2]) - start, count + 1
    return 1000 * spent / count


def main():
    # One thread, since a second one's waiting would count as CPU time.
    with served(DEFAULT_MODEL, ["--threads", "1", "--cache-tokens", "8192", *sys.argv[1:]]) as server:
        milliseconds(server, CASES[-1][2], 1)  # to warm up
        print("| what grows | usual size | CPU ms | at ten times | ratio |\n|---|---|---|---|---|")
        for name, size, request in CASES:
            usual, large = milliseconds(server, request, size), milliseconds(server, request, 10 * size)
            print(f"| {name} | {size:,} | {usual:,.1f} | {large:,.1f} | {large / usual:.1f} |", flush=True)


if __name__ == "__main__":
    main()
