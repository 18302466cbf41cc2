"""Whether the host can keep a fast device busy: 128 streams over HTTP, on a stand-in whose step takes 8 ms."""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time

from benchmarks.harness.comparison import heading, row
from benchmarks.harness.workloads import Body, completion, filler
from benchmarks.serving.stand_in_device import STEP_SECONDS
from tokenloom.cli.served import Served, free_port, launched

STREAMS, PROMPT_TOKENS, NEW_TOKENS = 128, 32, 256
SETTLE_SECONDS, ROUND_SECONDS = 1, 4


def host(arguments: argparse.Namespace) -> None:
    """The share of the time that a stand-in device is busy, and what a streamed token costs the server's process."""
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.serving.stand_in_device", arguments.model, str(port)]
    with launched(f"http://127.0.0.1:{port}", command, "/ready") as server:
        heading(f"{STREAMS} streams, 8 ms a step", "device busy", "range", "tokens/s", "host µs a token")
        for name, fields in (("plain sampling", {}), ("with a repetition penalty", {"repetition_penalty": 1.1})):
            busy, rates, costs = zip(*asyncio.run(_under_load(server, fields, arguments.rounds)), strict=True)
            shares = f"{statistics.median(busy):.1%}", f"{min(busy):.1%} to {max(busy):.1%}"
            row(name, *shares, statistics.median(rates), statistics.median(costs))


async def _under_load(server: Served, fields: Body, rounds: int) -> list[tuple[float, float, float]]:
    """For each round: the device's busy share, tokens a second, and µs of the server's CPU time for a token."""

    async def counters() -> tuple[float, ...]:
        metrics = await asyncio.to_thread(server.metrics)
        steps, tokens = metrics["iteration_tokens_count"], metrics["generation_tokens_total"]
        return time.perf_counter(), steps, tokens, sum(server.process.cpu_times()[:2])

    results = []
    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(_client(server.port, fields, random.Random())) for _ in range(STREAMS)]
        await asyncio.sleep(SETTLE_SECONDS)
        for _ in range(rounds):
            before = await counters()
            await asyncio.sleep(ROUND_SECONDS)
            seconds, steps, tokens, cpu = (new - old for new, old in zip(await counters(), before, strict=True))
            results.append((steps * STEP_SECONDS / seconds, tokens / seconds, 1e6 * cpu / tokens))
        for client in clients:
            client.cancel()
    return results


async def _client(port: int, fields: Body, rng: random.Random) -> None:
    """One request after another. It shares the server's cores, so it reads every byte and parses only the usage."""
    length = rng.randint(1, NEW_TOKENS)  # so that requests come and go throughout, and not in waves
    while True:
        body = completion(filler(rng, PROMPT_TOKENS), length) | fields
        data = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(head % len(data) + data)
            reply = await reader.read()
        finally:
            writer.close()
        if b'"completion_tokens":%d,' % length not in reply:
            raise RuntimeError(f"A stream did not end with its {length} tokens: {reply[-300:]!r}")
        length = NEW_TOKENS
