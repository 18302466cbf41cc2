"""The real server on a GPU, over HTTP, beside the card's measured limits: python -m benchmarks.gpu

It uses random weights and no network, and needs 40 GB on the card and 17 GB in the temporary folder.
"""

import argparse
import json
import math
import multiprocessing
import random
import signal
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import transformers

from benchmarks.gpu.models import GRANITE_3B_A800M, LLAMA_3_8B, Costs, checkpoint, configured
from benchmarks.harness.comparison import heading, row
from benchmarks.harness.served import Served, served
from benchmarks.harness.workloads import ORDER, Body, send
from tokenloom.cli.load import Reply

TIME_LIMIT = 460  # seconds, which leaves the imports theirs within eight minutes
CHAT = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}
STEADY_SHARE = 0.7  # of the rate at which the crowd was answered
CLIENT_PROCESSES = 4  # one interpreter could not read a card's tokens as fast as they come


@dataclass(frozen=True)
class Workload:
    users: int = 256
    prompt: int = 32
    answer: int = 256
    long_prompt: int = 2048
    rounds: int = 3
    side: int = 8192  # of the matrices that measure the card


def card_limits(device: torch.device, side: int) -> tuple[float, float]:
    """Bytes a second, the better of a sum and a copy, and FLOP a second in large products of bfloat16."""
    data, (a, b) = torch.randn(8 * side, side, device=device), torch.randn(2, side, side, device=device).bfloat16()
    copy = torch.empty_like(data)

    def seconds(run) -> float:
        times = []
        for _ in range(6):
            start = time.perf_counter()
            for _ in range(20):
                run()
            torch.get_device_module(device).synchronize()
            times.append((time.perf_counter() - start) / 20)
        return statistics.median(times[1:])

    bandwidth = max(data.nbytes / seconds(data.sum), 2 * data.nbytes / seconds(lambda: copy.copy_(data)))
    return bandwidth, 2 * side**3 / seconds(lambda: a @ b.T)


@dataclass
class Trial:
    """The loads of one server. Each gives tokens a second, and the most that the card's limits would allow."""

    server: Served
    work: Workload
    vocabulary: int
    costs: Costs
    four_bits: bool
    bandwidth: float
    flops: float

    def body(self, prompt: int, answer: int) -> Body:
        """Every prompt is new, so that the prefix cache saves nothing."""
        tokens = random.choices(range(self.vocabulary - 1), k=prompt)
        return {"prompt": tokens, "max_tokens": answer, "ignore_eos": True} | CHAT

    def short_chats(self, count: int) -> list[Body]:
        """Their lengths differ, so users leave and come at different times, and most steps hold a prompt."""
        prompt, answer = self.work.prompt, self.work.answer
        return [self.body(_around(prompt), _around(answer)) for _ in range(count)]

    def rate(
        self, seconds: float, replies: list[Reply], users: int, counted: str = "completion"
    ) -> tuple[float, float]:
        sizes = [(reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) for reply in replies]
        steps = sum(answer for _, answer in sizes) / users
        read = steps * self.costs.weight_bytes(self.four_bits) + sum(self.costs.cache_bytes(*size) for size in sizes)
        least = max(read / self.bandwidth, sum(self.costs.flop(*size) for size in sizes) / self.flops)
        tokens = sum(reply.usage[f"{counted}_tokens"] for reply in replies)
        return tokens / seconds, tokens / least

    def one_user(self) -> tuple[float, float]:
        bodies = [self.body(self.work.prompt, self.work.answer) for _ in range(self.work.rounds)]
        return self.rate(*send(self.server.url, bodies), 1)

    def long_prompts(self) -> tuple[float, float]:
        bodies = [self.body(self.work.long_prompt, 1) for _ in range(4 * self.work.rounds)]
        return self.rate(*send(self.server.url, bodies), 1, "prompt")

    def _together(self, bodies: list[Body]) -> list[Reply]:
        """Each user asks again as soon as it has its answer."""
        count = CLIENT_PROCESSES
        shares = [(self.server.url, bodies[i::count], self.work.users // count) for i in range(count)]
        with multiprocessing.get_context("fork").Pool(count) as pool:
            return [reply for share in pool.starmap(_replies, shares) for reply in share]

    def crowd(self) -> tuple[float, float]:
        replies = self._together(self.short_chats(self.work.rounds * self.work.users))
        return self.rate(_span(replies), replies, self.work.users)

    def schemas(self) -> tuple[float, float]:
        """Forced tokens need no step of their own, so only arithmetic sets the limit."""
        options = {"response_format": SCHEMA, "ignore_eos": False}
        replies = self._together([self.body(self.work.prompt, 400) | options for _ in range(self.work.users)])
        return replace(self, bandwidth=math.inf).rate(_span(replies), replies, self.work.users)

    def steady(self, tokens_a_second: float) -> str:
        """Requests come by the clock, whether or not earlier ones have been answered."""
        bodies, arrivals = self.short_chats(2 * self.work.users), []
        start, interval = time.perf_counter(), self.work.answer / tokens_a_second
        with ThreadPoolExecutor(len(bodies)) as pool:
            for number, body in enumerate(bodies):
                time.sleep(max(0.0, start + number * interval - time.perf_counter()))
                arrivals.append(pool.submit(_replies, self.server.url, [body], 1))
        replies = [arrival.result()[0] for arrival in arrivals]
        first = statistics.median((reply.events or [reply.end])[0] - reply.start for reply in replies)
        gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.events)]
        median, *_, worst = statistics.quantiles(gaps, n=100, method="inclusive")[49:]
        return (
            f"Steady arrivals, {1 / interval:,.1f} a second: first token after {1000 * first:,.0f} ms at the median, "
            f"and between pieces {1000 * median:,.1f} ms, or {1000 * worst:,.1f} at the 99th percentile."
        )

    def bit_equal(self, count: int = 8) -> tuple[int, int]:
        """How many answers have the same text and log-probabilities alone and under load, and of how many."""
        prompts = [random.randint(1, self.work.long_prompt // 2) for _ in range(count)]
        bodies = [self.body(prompt, self.work.prompt) | {"seed": prompt, "logprobs": 0} for prompt in prompts]

        def ask(body: Body) -> tuple[str, list[float]]:
            status, text = self.server.call("/v1/completions", json.dumps(body | {"cache_salt": str(random.random())}))
            if status != 200:
                sys.exit(f"The server answered {status}: {text}")
            choice = json.loads(text)["choices"][0]
            return choice["text"], choice["logprobs"]["token_logprobs"]

        alone, others = [*map(ask, bodies)], self.short_chats(self.work.users // 2)
        with ThreadPoolExecutor(1 + count) as pool:
            load = pool.submit(_replies, self.server.url, others, self.work.users // 4)
            loaded = list(pool.map(ask, bodies))
            load.result()
        return sum(one == other for one, other in zip(alone, loaded, strict=True)), count


def _around(length: int) -> int:
    return random.randint(length // 2, 3 * length // 2)


def _span(replies: list[Reply]) -> float:
    return max(reply.end for reply in replies) - min(reply.start for reply in replies)


def _replies(url: str, bodies: list[Body], clients: int) -> list[Reply]:
    try:
        return send(url, bodies, clients)[1]
    except SystemExit as stop:  # which would end a pool's process, and leave the pool waiting
        raise RuntimeError(stop.code) from None


LOADS = {
    "one user": Trial.one_user,
    "a crowd": Trial.crowd,
    "long prompts, counting theirs": Trial.long_prompts,
    "a crowd with a schema": Trial.schemas,
}
DENSE_FLAGS = ([], ["--deterministic"], ["--quantize", "int4"])


def measure(trial: Trial, baseline: dict[str, float]) -> dict[str, float]:
    """Print one server's figures. The baseline is that of the same model without flags."""
    send(trial.server.url, [trial.body(trial.work.prompt, 4) for _ in range(trial.work.users)], trial.work.users)
    heading("tokens/s", "measured", "the card's limit", "share", "over the default")
    rates = {}
    for name, load in LOADS.items():
        rates[name], limit = load(trial)
        row(name, rates[name], limit, f"{rates[name] / limit:.0%}", baseline and f"{rates[name] / baseline[name]:.2f}x")
    print(f"\n{trial.steady(STEADY_SHARE * rates['a crowd'])}")
    equal, count = trial.bit_equal()
    print(f"Bit-equal alone and under load: {equal} of {count}.", flush=True)
    if equal < count and json.loads(trial.server.call("/info")[1])["repeatable"]:
        sys.exit("The server promises repeatable answers, and they differ.")
    return rates


def main(device: torch.device, work: Workload, plan: dict[str, tuple[dict, list[list[str]]]]) -> None:
    """The plan gives each model's shape, and the flags of each server to start on it."""
    limits = card_limits(device, work.side)
    print(f"Measured: {limits[0] / 1e9:,.0f} GB/s and {limits[1] / 1e12:,.1f} TFLOP/s. {work}")
    # Random weights repeat themselves, which would flatter drafts. A failed check must not pass for a slow server.
    common = ["--device", device.type, "--no-speculation", *(["--kernels", "triton"] if device.type == "cuda" else [])]
    for name, (shape, variants) in plan.items():
        config, baseline = configured(shape), {}
        with checkpoint(config, device) as folder:
            for flags in variants:
                with served(folder, [*common, "--max-running", str(work.users), *flags]) as server:
                    print(f"\n{' '.join([name, *flags])}: ready in {server.ready_seconds:.0f} s")
                    trial = Trial(server, work, config.vocab_size, Costs.of(config), "int4" in flags, *limits)
                    rates = measure(trial, baseline)
                    baseline = baseline or rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=TIME_LIMIT, help="stop after this long; 0 is never")
    seconds = parser.parse_args().seconds
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU.")
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"Stopped after {seconds} s. What is not above is unmeasured."))
    signal.alarm(seconds)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    shapes = {"Llama 3 8B": (LLAMA_3_8B, DENSE_FLAGS), "Granite 3B-A800M": (GRANITE_3B_A800M, [[]])}
    main(torch.device("cuda"), Workload(), shapes)
