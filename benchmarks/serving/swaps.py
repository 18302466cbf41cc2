"""Four models behind one port, with room for two, under mixed traffic until they have been swapped many times.

Prints what it saw, and exits 1 if any promise was broken. Other flags go to the servers.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmarks.serving.soak import WORDS, reading, report
from tokenloom.cli.served import served
from tokenloom.config import DEFAULT_MODEL

MODELS = {
    DEFAULT_MODEL: "generate",
    "EleutherAI/pythia-70m-deduped": "generate",
    "sentence-transformers/all-MiniLM-L6-v2": "embed",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "rerank",
}
CLIENTS, ROUNDS, CASES = 6, 5, 4
FLAGS = ["--max-loaded-models", "2", "--idle-unload", "2"]
KINDS = {"good": 8, "leave": 1, "hurry": 1}


def request(model, case):
    text = " ".join(random.Random(case).choices(WORDS, k=8))
    if MODELS[model] == "embed":
        return "/v1/embeddings", {"input": [text, "a"]}
    if MODELS[model] == "rerank":
        return "/v1/rerank", {"query": "a king", "documents": [text, "a"]}
    body = {"prompt": text, "max_length": 6, "seed": case, "temperature": 0.8, "logprobs": True, "stream": case % 2 > 0}
    return "/generate", body | ({"regex": "[a-z ]+"} if case == 1 else {})


def visit(server, model, case, kind="good", name="alone"):
    """How the request ended, and its content."""
    (path, body), moment = request(model, case), random.Random(name).uniform(0.001, 0.5)
    body |= {"model": model} | ({"timeout": moment} if kind == "hurry" else {})
    with closing(server.connect()) as connection:
        connection.request("POST", path, json.dumps(body), {"X-Request-Id": name})
        if kind == "leave":
            time.sleep(moment)
            return "left", None
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        return json.loads(text)["error"]["code"], None
    if path == "/generate":
        return reading(text, body["stream"])
    return "ok", json.loads(text).get("data") or json.loads(text)["results"]


def total(server, metric):
    return sum(value for name, value in server.metrics().items() if name.partition(":")[0] == metric)


class Swaps:
    def __init__(self, server, expected):
        self.server, self.expected = server, expected
        self.seen, self.equal, self.waits = {}, [], []
        self.at_rest = []  # memory, threads and open files after each round, once nothing is loaded
        self.most_loaded = 0

    def round(self, number, until_loads):
        def client(which):
            rng = random.Random(f"{number} {which}")
            while not over:
                name, key = f"swap-{number}-{which}-{rng.getrandbits(64):x}", rng.choice(list(self.expected))
                (kind,), began = rng.choices(list(KINDS), KINDS.values()), time.monotonic()
                outcome, content = visit(self.server, *key, kind, name)
                self.waits.append(time.monotonic() - began)
                self.seen[name] = kind, outcome
                if content:
                    self.equal.append(content == self.expected[key])

        over = False
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, which) for which in range(CLIENTS)]
            try:
                while total(self.server, "model_loads_total") < until_loads and not any(c.done() for c in clients):
                    assert self.server.answers("/health") and self.server.answers("/ready")
                    self.most_loaded = max(self.most_loaded, total(self.server, "model_loaded"))
                    time.sleep(0.25)
            finally:
                over = True
        for each in clients:
            each.result()
        limit = time.monotonic() + 60
        while total(self.server, "model_loaded") and time.monotonic() < limit:
            time.sleep(0.25)
        time.sleep(1)
        process = self.server.process
        self.at_rest.append((process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()))

    def verdicts(self):
        """Rows of a name, a figure, and whether it is as promised."""
        server = self.server
        loads, unloads, seconds = (
            total(server, f"model_{name}_total") for name in ("loads", "unloads", "load_seconds")
        )
        held = total(server, "num_requests_running") + total(server, "num_requests_waiting")
        server.process.terminate()
        code, log = server.process.wait(60), server.log()
        lines = [line for line in log if line.get("method") == "POST"]
        logged = {line["request_id"]: line["outcome"] for line in lines}
        allowed = {"good": {"ok"}, "hurry": {"ok", "timeout"}, "leave": {"left"}}
        wrong = len(lines) - len(logged)
        wrong += sum(
            name not in logged or outcome not in {logged[name], "left"} & allowed[kind]
            for name, (kind, outcome) in self.seen.items()
        )
        outcomes = ", ".join(f"{n:,} {k}" for k, n in Counter(logged.values()).most_common())
        errors = sum(line["level"] == "error" for line in log)
        memory, threads, files = zip(*self.at_rest, strict=True)
        return [
            ("Loads; unloads; mean load", f"{loads:.0f}; {unloads:.0f}; {seconds / loads:.2f} s", loads == unloads),
            ("Most models seen loaded", f"{self.most_loaded:g}", self.most_loaded <= 2),
            ("Requests", f"{len(logged):,}: {outcomes}", True),
            ("Requests without exactly one right ending, for the client and in the log", wrong, not wrong),
            ("Answers equal to a lone model's", f"{sum(self.equal):,} of {len(self.equal):,}", all(self.equal)),
            ("Slowest request", f"{max(self.waits):.1f} s", max(self.waits) < 120),
            ("Resident MB after each fifth", ", ".join(f"{n:,.0f}" for n in memory), memory[-1] < 1.05 * memory[1]),
            # A lane starts a thread when it first needs one more. A leak would leave one for each load.
            ("Threads after each fifth", ", ".join(map(str, threads)), threads[-1] <= threads[1] + 4),
            ("Open files after each fifth", ", ".join(map(str, files)), files[-1] <= files[0]),
            ("Running and waiting at the end", f"{held:g}", not held),
            ("Errors in the log; exit code after SIGTERM", f"{errors}; {code}", not (errors or code)),
        ]  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--swaps", type=int, default=200)
    arguments, flags = parser.parse_known_args()
    expected = {}
    for model in MODELS:
        print(f"Taking the answers of {model} alone", file=sys.stderr)
        with served(model, flags) as server:
            expected |= {(model, case): visit(server, model, case)[1] for case in range(CASES)}
    assert all(expected.values())
    first, *others = MODELS
    with served(first, [*others, *FLAGS, *flags]) as server:
        swaps = Swaps(server, expected)
        for number in range(1, ROUNDS + 1):
            print(f"Swapping, round {number} of {ROUNDS}", file=sys.stderr)
            # A round's first two loads replace no model.
            swaps.round(number, total(server, "model_loads_total") + 2 + arguments.swaps / ROUNDS)
        return report(swaps.verdicts())


if __name__ == "__main__":
    sys.exit(main())
