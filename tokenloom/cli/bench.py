"""`tokenloom bench`: throughput and latency of a running OpenAI-compatible server."""

import argparse
import json
import os
import random
import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from tokenloom.cli.load import Reply, first_model, send_all
from tokenloom.errors import TokenloomError

# Each is one token in common vocabularies, so that a prompt's length needs no tokenizer.
_WORDS = (
    "air book car child city day door eye face fire food friend game hand head home hour house idea job land law life "
    "light line man money month name night part place road room school sea side story sun time town tree water week"
)
_PERCENTILES = (50, 95, 99)
_LATENCIES = {
    "time_to_first_token_ms": "time to first token",
    "inter_token_latency_ms": "between stream events",
    "time_per_output_token_ms": "time per output token",
    "request_latency_ms": "whole request",
}


def _count(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"must be an integer from {low:,} to {high:,}, not {text!r}.")
        return int(text)

    return parse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="sent as a bearer token (default: TOKENLOOM_API_KEY)")
    parser.add_argument("--model", help="the model's name in the API (default: the first that the server lists)")
    for name, default, low, high, about in (
        ("--clients", 8, 1, 4096, "requests under way at once"),
        ("--requests", 32, 1, 10**6, "requests in all"),
        ("--prompt-tokens", 64, 1, 10**6, "random words in each prompt, about one token each"),
        ("--shared-tokens", 0, 0, 10**6, "more words before those, the same in every prompt"),
        ("--max-length", 64, 1, 10**6, "new tokens in each answer"),
    ):
        parser.add_argument(
            name, type=_count(low, high), default=default, metavar="N", help=f"{about} (default: {default})"
        )
    parser.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    parser.add_argument(
        "--seed", type=int, metavar="N", help="for the prompts (default: new ones, which no cache holds)"
    )
    parser.add_argument("--chat", action="store_true", help="use /v1/chat/completions, not /v1/completions")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(arguments: argparse.Namespace) -> None:
    # The variable is the server's too, and may list several keys.
    key = (arguments.api_key or os.environ.get("TOKENLOOM_API_KEY", "").split(",")[0]).strip()
    model = arguments.model or first_model(arguments.url, key)
    generator = random.Random(arguments.seed)

    def words(count: int) -> list[str]:
        return generator.choices(_WORDS.split(), k=count)

    def body(prompt: list[str], new_tokens: int) -> dict[str, Any]:
        text = " ".join(prompt)
        fields = {"messages": [{"role": "user", "content": text}]} if arguments.chat else {"prompt": text}
        return {
            "model": model,
            "max_tokens": new_tokens,
            "temperature": arguments.temperature,
            "ignore_eos": True,
            **fields,
        }

    # Not measured: it pays the server's one-time costs, and finds a wrong name or key at once.
    _, [warm_up] = send_all(arguments.url, [body(words(4), 2)], 1, key)
    if warm_up.error:
        raise TokenloomError(warm_up.error)
    shared = words(arguments.shared_tokens)
    bodies = [body(shared + words(arguments.prompt_tokens), arguments.max_length) for _ in range(arguments.requests)]
    seconds, replies = send_all(arguments.url, bodies, arguments.clients, key)
    errors = [reply.error for reply in replies if reply.error]
    if len(errors) < len(replies):
        report = {"model": model, "clients": min(arguments.clients, len(replies))} | summarize(seconds, replies)
        print(json.dumps(report) if arguments.json else _table(report))
    if errors:
        raise TokenloomError(f"{len(errors):,} of {len(replies):,} requests failed. The first: {errors[0]}")


def summarize(seconds: float, replies: list[Reply]) -> dict[str, Any]:
    """Failed requests are counted, and add nothing to any other figure but the wall time."""
    good = [reply for reply in replies if not reply.error]
    prompt_tokens = sum(reply.usage.get("prompt_tokens", 0) for reply in good)
    output_tokens = sum(reply.usage["completion_tokens"] for reply in good)
    firsts = [(reply, reply.events[0] if reply.events else reply.end) for reply in good]
    return {
        "requests": len(replies),
        "failed": len(replies) - len(good),
        "seconds": round(seconds, 3),
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "requests_per_second": round(len(good) / seconds, 3),
        "prompt_tokens_per_second": round(prompt_tokens / seconds, 1),
        "output_tokens_per_second": round(output_tokens / seconds, 1),
        "time_to_first_token_ms": _percentiles([first - reply.start for reply, first in firsts]),
        "inter_token_latency_ms": _percentiles([b - a for reply in good for a, b in pairwise(reply.events)]),
        "time_per_output_token_ms": _percentiles(
            [(r.end - first) / later for r, first in firsts if (later := r.usage["completion_tokens"] - 1) > 0]
        ),
        "request_latency_ms": _percentiles([reply.end - reply.start for reply in good]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    cuts = statistics.quantiles(seconds, n=100, method="inclusive") if len(seconds) > 1 else seconds * 99
    return {f"p{rank}": round(1000 * cuts[rank - 1], 2) for rank in _PERCENTILES}


def _table(report: dict[str, Any]) -> str:
    def row(label: str, *cells: str) -> str:
        return f"{label:<24}" + "".join(f"{cell:>12}" for cell in cells)

    lines = ["{model}: {requests:,} requests, {clients:,} at a time, in {seconds:,.2f} s".format_map(report), ""]
    lines.append(row("throughput", "total", "a second"))
    lines.append(row("requests", f"{report['requests'] - report['failed']:,}", f"{report['requests_per_second']:,.2f}"))
    for key in ("prompt_tokens", "output_tokens"):
        lines.append(row(key.replace("_", " "), f"{report[key]:,}", f"{report[f'{key}_per_second']:,.1f}"))
    lines += ["", row("latency in ms", *(f"p{rank}" for rank in _PERCENTILES))]
    for key, label in _LATENCIES.items():
        if report[key]:
            lines.append(row(label, *(f"{value:,.1f}" for value in report[key].values())))
    return "\n".join(lines)
