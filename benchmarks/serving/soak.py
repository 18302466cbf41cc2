"""Mixed traffic at three times a server's capacity, with disconnects, stalled readers and bad bodies.

Prints what it saw, and exits 1 if any promise was broken. Other flags go to the server.
"""

import argparse
import json
import random
import socket
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPException

from tokenloom.cli.served import served
from tokenloom.config import DEFAULT_MODEL

RUNNING, STALL_SECONDS = 16, 3
# The cache is small enough that requests are preempted and cached prefixes evicted.
FLAGS = f"--cache-tokens 1536 --max-running {RUNNING} --max-waiting 32 --client-timeout {STALL_SECONDS}".split()
WORDS = "the a river city old small king water stone bright walks under before every green music paper night".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
EXTRAS = [{}, {}, {"logprobs": True}, {"stop": ["."]}, {"regex": "[a-z ]+\\."}, {"json_schema": SCHEMA}]
BAD_BODIES = [
    b'{"prompt": "a"',
    b'{"prompt": "a", "temperature": NaN}',
    rb'{"prompt": "\ud800"}',
    b'{"prompt": "a", "logit_bias": {"9999999": 5}}',
    b'{"prompt": "a", "regex": "((a{1,999}){1,999}){1,999}"}',
    b'{"prompt": "%b"}' % (b"word " * 5000),
    b"[" * 50_000,
    b" " * (4 * 2**20 + 1),
]
KINDS = {"good": 100, "leave": 8, "hurry": 3, "stall": 1, "bad": 10}  # "good" alone is three times capacity
REFUSALS = {400: "invalid_request", 408: "timeout", 413: "too_large", 429: "overloaded"}


def catalogue(rng):
    """Seeded requests on every route that generates."""
    for seed in range(36):
        text, length = " ".join(rng.choices(WORDS, k=rng.choice([8, 30, 150]))), rng.choice([8, 24, 64])
        common = {"seed": seed, "temperature": 0.8, "stream": rng.random() < 0.5}
        if seed % 4 == 0:
            yield (
                "/v1/chat/completions",
                common | {"messages": [{"role": "user", "content": text}], "max_tokens": length},
            )
        elif seed % 8 == 1:
            yield "/v1/completions", common | {"prompt": text, "max_tokens": length, "n": 2, "stream": False}
        else:
            yield "/generate", common | {"prompt": text, "max_length": length} | rng.choice(EXTRAS)


def reading(text, streamed):
    """How an answer with status 200 ended, and its content. Anything but exactly one ending is "malformed"."""
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")] if streamed else [text, "[DONE]"]
    if lines[-1:] != ["[DONE]"] or lines.count("[DONE]") > 1:
        return "malformed", None
    events = [json.loads(line) for line in lines[:-1]]
    parts = [event.get("choices", [event]) for event in events]
    endings = [i for i, each in enumerate(parts) if any(p.get("finish_reason") or "error" in p for p in each)]
    if endings != [len(events) - 1]:
        return "malformed", None
    if "error" in events[-1]:
        return events[-1]["error"]["code"], None
    parts = [part for each in parts for part in each]
    said = "".join(p.get("text") or p.get("delta", p.get("message", {})).get("content") or "" for p in parts)
    return "ok", (said, *([each for p in parts for each in p.get(name) or ()] for name in ("token_ids", "logprobs")))


class Soak:
    def __init__(self, server):
        self.server = server
        self.requests = list(catalogue(random.Random(0)))
        self.seen = {}  # by request id: its kind, and the outcome that the client saw
        self.answers = {}  # by request id: how many it asked for
        self.expected = {}
        self.compared = []
        self.probes, self.memory = [], []

    def visit(self, name, kind, index=None):
        rng = random.Random(name)
        index = rng.randrange(len(self.requests)) if index is None else index
        path, body = self.requests[index]
        body = body | {"cache_salt": str(rng.randrange(2))}
        if kind == "hurry":
            body["timeout"] = rng.uniform(0.01, 3)
        if kind == "stall":  # an answer that is larger than the sockets' buffers
            path, body = "/v1/completions", {"prompt": "a" + " b" * 800, "echo": True, "logprobs": 20, "stream": True}
        with closing(self.server.connect()) as connection:
            try:
                if kind == "stall":
                    connection.sock = socket.socket()
                    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                    connection.sock.connect((connection.host, connection.port))
                path, data = ("/generate", rng.choice(BAD_BODIES)) if kind == "bad" else (path, json.dumps(body))
                connection.request("POST", path, data, {"X-Request-Id": name})
                if kind == "leave":
                    time.sleep(rng.uniform(0, 6))
                    outcome, content = "left", None
                else:
                    outcome, content = self.receive(connection.getresponse(), kind, body["stream"])
            except (OSError, HTTPException):
                outcome, content = "aborted", None
        self.seen[name], self.answers[name] = (kind, outcome), body.get("n", 1)
        if content and kind != "stall":
            if index in self.expected:
                self.compared.append(content == self.expected[index])
            self.expected.setdefault(index, content)

    @staticmethod
    def receive(response, kind, streamed):
        if response.status != 200:
            code = json.load(response)["error"]["code"]
            code = "invalid_request" if code == "context_length_exceeded" else code  # the log counts them as one
            return code if code == REFUSALS.get(response.status) else "malformed", None
        start = b""
        if kind == "stall":
            while b"data:" not in start and (more := response.read(8)):
                start += more
            time.sleep(2 * STALL_SECONDS)
        return reading((start + response.read()).decode(), streamed)

    def capacity(self, seconds):
        """Requests a second, with the batch kept full and nobody waiting."""

        def client(number):
            count = 0
            while time.monotonic() < start + seconds:
                self.visit(f"full-{number}-{count}", "good")
                count += 1
            return count

        start = time.monotonic()
        with ThreadPoolExecutor(RUNNING) as pool:
            return sum(pool.map(client, range(RUNNING))) / (time.monotonic() - start)

    def flood(self, rate, seconds):
        rng, over, visits = random.Random(1), threading.Event(), []

        def observe():
            while not over.wait(0.25):
                self.memory.append(self.server.process.memory_info().rss / 1e6)
                for path in ("/health", "/metrics"):
                    began = time.monotonic()
                    assert self.server.call(path)[0] == 200
                    self.probes.append(1000 * (time.monotonic() - began))

        with ThreadPoolExecutor(256) as pool:
            visits.append(pool.submit(observe))
            start = due = time.monotonic()
            try:
                while (due := due + rng.expovariate(rate * sum(KINDS.values()) / KINDS["good"])) < start + seconds:
                    time.sleep(max(0, due - time.monotonic()))
                    (kind,) = rng.choices(list(KINDS), KINDS.values())
                    visits.append(pool.submit(self.visit, f"soak-{len(visits)}", kind))
            finally:
                over.set()
        for visit in visits:
            visit.result()

    def verdicts(self):
        """Rows of a name, a figure, and whether it is as promised."""
        time.sleep(2)  # for the step under way when the last client left
        counts = self.server.metrics()
        repeatable = json.loads(self.server.call("/info")[1])["repeatable"]
        self.server.process.terminate()
        code, log = self.server.process.wait(60), self.server.log()
        lines = [line for line in log if line.get("method") == "POST"]
        logged = {line["request_id"]: line["outcome"] for line in lines}
        outcomes = Counter(logged.values())
        allowed = {"good": {"ok"}, "hurry": {"ok", "timeout"}, "stall": {"aborted"}, "leave": {"left"}}
        allowed["bad"] = {"invalid_request", "too_large"}
        wrong = len(lines) - len(logged)
        for name, (kind, outcome) in self.seen.items():
            if name not in logged or outcome not in {logged[name], "left"} & {*allowed[kind], "overloaded"}:
                print(f"{name} ({kind}): the client saw {outcome}, the log has {logged.get(name)}", file=sys.stderr)
                wrong += 1
        flood = Counter(logged.get(name) for name in self.seen if name.startswith("soak"))
        failures = {name.partition(":")[2]: n for name, n in counts.items() if "failure_total" in name and n}
        successes = counts["request_success_total:stop"] + counts["request_success_total:length"]
        answers = sum(self.answers[name] for name, outcome in logged.items() if outcome == "ok")
        agree = failures == {k: n for k, n in outcomes.items() if k != "ok"} and successes == answers
        fifth = len(self.memory) // 5
        early, late = statistics.median(self.memory[fifth : 2 * fifth]), statistics.median(self.memory[-fifth:])
        held = [counts[name] for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")]
        errors = sum(line["level"] == "error" for line in log)
        dropped = sum(seen == ("stall", "aborted") for seen in self.seen.values())
        equal = f"{sum(self.compared):,} of {len(self.compared):,}"
        return [
            ("Requests", f"{flood.total():,}: " + ", ".join(f"{n:,} {k}" for k, n in flood.most_common()), True),
            ("Stalled readers dropped; preemptions", f"{dropped:,}; {counts['num_preemptions_total']:,.0f}", True),
            ("Requests without exactly one right ending, for the client and in the log", wrong, not wrong),
            ("Seeded answers equal to the idle server's", equal, all(self.compared) or not repeatable),
            ("Metrics agree with the log", "yes" if agree else f"no: {failures}, {outcomes}", agree),
            (
                "`/health` and `/metrics`: median, slowest",
                f"{statistics.median(self.probes):.1f} ms, {max(self.probes):.0f} ms",
                max(self.probes) < 1000,
            ),
            (
                "Resident memory: second fifth, last fifth, peak",
                f"{early:,.0f} MB, {late:,.0f} MB, {max(self.memory):,.0f} MB",
                late < 1.05 * early,
            ),
            ("Running, waiting and cache held at the end", ", ".join(f"{n:g}" for n in held), not any(held)),
            ("Errors in the log; exit code after SIGTERM", f"{errors}; {code}", not (errors or code)),
        ]


def report(rows):
    """Print the verdicts, and return the exit code."""
    print("| measure | result |\n|---|---|")
    for name, figure, held in rows:
        print(f"| {name} | {figure}{'' if held else ' **FAILED**'} |")
    return 0 if all(held for *_, held in rows) else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="one with a chat template")
    arguments, flags = parser.parse_known_args()
    with served(arguments.model, FLAGS + flags) as server:
        soak = Soak(server)
        print("Taking the idle server's answers, and measuring its capacity", file=sys.stderr)
        for index in range(len(soak.requests)):
            soak.visit(f"idle-{index}", "good", index)
        soak.visit("idle-stall", "stall")  # the largest step, whose memory would otherwise look like growth
        capacity = soak.capacity(min(30, arguments.seconds / 4))
        print(f"Soaking for {arguments.seconds:g} s", file=sys.stderr)
        soak.flood(3 * capacity, arguments.seconds)
        load = f"{capacity:.1f} requests/s; {3 * capacity:.1f} requests/s for {arguments.seconds:g} s"
        rows = [("Capacity; well-formed load", load, True), *soak.verdicts()]
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
