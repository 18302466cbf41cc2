"""What 32 tools cost an agent: a later turn's first token, and free text, beside the same prompt as a completion."""

import argparse
import itertools
import json
import random
import statistics
from collections.abc import Callable
from functools import partial
from urllib.request import Request, urlopen

from benchmarks.harness import contenders
from benchmarks.harness.comparison import heading, row
from benchmarks.harness.workloads import Body, send

MODEL = "ibm-granite/granite-4.0-350m"  # it was trained to call tools, and its template shows them


def tool(verb: str, noun: str) -> Body:
    fields = {f"{noun}_id": {"type": "integer"}, "note": {"type": "string"}, "priority": {"enum": ["low", "high"]}}
    parameters = {"type": "object", "properties": fields, "required": [f"{noun}_id"]}
    function = {"name": f"{verb}_{noun}", "description": f"{verb.title()} one {noun}.", "parameters": parameters}
    return {"type": "function", "function": function}


NOUNS = ["order", "invoice", "customer", "ticket", "shipment", "product", "refund", "coupon"]
TOOLS = list(itertools.starmap(tool, itertools.product(["read", "update", "archive", "share"], NOUNS)))


def second_turn(rng: random.Random) -> Body:
    """After the tools, which the first turn left in the cache, it is new."""
    number = rng.randrange(100_000, 1_000_000)
    function = {"name": "read_order", "arguments": json.dumps({"order_id": number})}
    messages = [
        {"role": "user", "content": "Where is my order?"},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": f"Order {number} left the warehouse on Monday."},
    ]
    return {"messages": messages, "tools": TOOLS}


def tokenize(url: str, body: Body) -> list[int]:
    with urlopen(Request(f"{url}/tokenize", json.dumps(body).encode())) as response:
        return json.load(response)["tokens"]


def as_completion(url: str, chat: Body) -> Body:
    """The same prompt as token ids, which leaves the server nothing to render, tokenize or constrain."""
    return {"prompt": tokenize(url, chat)}


def first_token(url: str, rng: random.Random, repeated: bool) -> list[float]:
    """Milliseconds with the tools and without a constraint. If `repeated`, the whole prompt is in the cache."""
    chat = second_turn(rng)
    bodies = [chat, as_completion(url, chat if repeated else second_turn(rng))]
    replies = send(url, [body | {"max_tokens": 1} for body in bodies[:repeated] + bodies])[1][-2:]
    return [1000 * (reply.end - reply.start) for reply in replies]


def free_text(url: str, rng: random.Random) -> list[float]:
    """Milliseconds for each token after the first, for the same text under auto and without a constraint."""
    topic = rng.choice(["why the sky is blue", "how bread rises", "what a compiler does", "why tides turn"])
    chat = {"messages": [{"role": "user", "content": f"Explain {topic}."}], "tools": TOOLS}
    [opens_a_call] = tokenize(url, {"prompt": "<tool_call>"})
    fields = {"max_tokens": 32, "ignore_eos": True, "temperature": 0, "logit_bias": {opens_a_call: -100}}
    replies = send(url, [body | fields for body in (chat, as_completion(url, chat))])[1]
    if replies[0].text != replies[1].text:
        raise SystemExit(f"The two answers differ: {replies[0].text!r} and {replies[1].text!r}")
    return [1000 * (reply.end - reply.events[0]) / (reply.usage["completion_tokens"] - 1) for reply in replies]


def agents(arguments: argparse.Namespace) -> None:
    measures: dict[str, tuple[Callable[[str, random.Random], list[float]], int]] = {
        "first token, the whole prompt cached": (partial(first_token, repeated=True), 7),
        "first token, a new call and result": (partial(first_token, repeated=False), 5),
        "each token of free text": (free_text, 2),
    }
    rng = random.Random(0)
    with contenders.tokenloom(MODEL, "--no-speculation") as server, server.turn() as url:
        [first] = send(url, [second_turn(rng) | {"max_tokens": 1}])[1]
        heading(f"ms, with a prompt of {first.usage['prompt_tokens']:,} tokens", "32 tools", "no constraint", "ratio")
        for name, (measure, repeats) in measures.items():
            pairs = [measure(url, rng) for _ in range(repeats * arguments.rounds)]
            ratios = [ours / plain for ours, plain in pairs]
            spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            row(name, *map(statistics.median, zip(*pairs, strict=True)), spread)
