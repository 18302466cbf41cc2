"""Many users at once, each with a stream, beside the most that the card's limits would allow."""

import math
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks.gpu.plan import Workload
from benchmarks.harness.workloads import ORDER, Body, send
from tokenloom.cli.load import Reply
from tokenloom.cli.selftest.models import Costs
from tokenloom.cli.selftest.speed import CHAT, Limits
from tokenloom.cli.served import Served

SCHEMA = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}
CLIENT_PROCESSES = 4  # one interpreter could not read a card's tokens as fast as they come


class Crowd:
    def __init__(self, server: Served, costs: Costs, limits: Limits, work: Workload) -> None:
        self.url, self.costs, self.limits, self.work = server.url, costs, limits, work
        self.info = server.json("/info")

    def _body(self, prompt: int, answer: int) -> Body:
        """Every prompt is new, so that the prefix cache saves nothing."""
        tokens = random.choices(range(self.info["vocabulary_size"] - 1), k=prompt)
        return {"prompt": tokens, "max_tokens": answer, "ignore_eos": True} | CHAT

    def _short_chats(self, count: int) -> list[Body]:
        """Their lengths differ, so users leave and come at different times, and most steps hold a prompt."""
        return [self._body(_around(self.work.prompt), _around(self.work.answer)) for _ in range(count)]

    def _rate(self, bodies: list[Body], bandwidth: float) -> tuple[float, str]:
        """Each user asks again as soon as it has its answer."""
        count, costs = CLIENT_PROCESSES, self.costs
        shares = [(self.url, bodies[i::count], self.work.users // count) for i in range(count)]
        with multiprocessing.get_context("fork").Pool(count) as pool:
            replies = [reply for share in pool.starmap(_replies, shares) for reply in share]
        seconds = max(reply.end for reply in replies) - min(reply.start for reply in replies)
        sizes = [(reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) for reply in replies]
        tokens = sum(answer for _, answer in sizes)
        read = tokens / self.work.users * costs.weight_bytes(self.info["quantize"] == "int4")
        read += sum(costs.cache_bytes(*size) for size in sizes)
        least = max(read / bandwidth, sum(costs.flop(*size) for size in sizes) / self.limits.flops)
        running = self.info["limits"]["max_running"]  # a hybrid's states may leave room for fewer than were asked for
        return tokens / seconds, f"{least / seconds:.0%} of the card's limit, with {running} running"

    def chats(self) -> tuple[float, str]:
        _replies(self.url, [self._body(self.work.prompt, 4) for _ in range(self.work.users)], self.work.users)
        return self._rate(self._short_chats(self.work.rounds * self.work.users), self.limits.bandwidth)

    def schemas(self) -> tuple[float, str]:
        """Forced tokens need no step of their own, so only arithmetic sets the limit."""
        options = {"response_format": SCHEMA, "ignore_eos": False}
        return self._rate([self._body(self.work.prompt, 400) | options for _ in range(self.work.users)], math.inf)

    def steady(self, tokens_a_second: float) -> str:
        """Requests come by the clock, whether or not earlier ones have been answered."""
        bodies, arrivals = self._short_chats(2 * self.work.users), []
        start, interval = time.perf_counter(), self.work.answer / tokens_a_second
        with ThreadPoolExecutor(len(bodies)) as pool:
            for number, body in enumerate(bodies):
                time.sleep(max(0.0, start + number * interval - time.perf_counter()))
                arrivals.append(pool.submit(_replies, self.url, [body], 1))
        replies = [arrival.result()[0] for arrival in arrivals]
        first = statistics.median((reply.events or [reply.end])[0] - reply.start for reply in replies)
        gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.events)]
        median, *_, worst = statistics.quantiles(gaps, n=100, method="inclusive")[49:]
        return (
            f"at {1 / interval:,.1f} requests a second, the first token comes after {1000 * first:,.0f} ms at the "
            f"median, and pieces {1000 * median:,.1f} ms apart, or {1000 * worst:,.1f} at the 99th percentile"
        )


def _around(length: int) -> int:
    return random.randint(length // 2, 3 * length // 2)


def _replies(url: str, bodies: list[Body], clients: int) -> list[Reply]:
    try:
        return send(url, bodies, clients)[1]
    except SystemExit as stop:  # which would end a pool's process, and leave the pool waiting
        raise RuntimeError(stop.code) from None
