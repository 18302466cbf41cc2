"""What the CPU benchmark sends, to any OpenAI-compatible server."""

import itertools
import json
import random
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

from tokenloom.cli.load import Reply, first_model, send_all

Body = dict[str, Any]

# Each is one token in common vocabularies, so a count of words is a count of tokens.
WORDS = """a about after again all also and any around as at back be because before between both bread but by can city
come could day down each early even field find first for from give good great hand have here house how if in into it
just know light line little long look make many may more most new night now of old on one only or other our out over
people place road same see ship so some song still take that the then there they this time to tree two under up use
very water way we well what when where which while with work world would year you""".split()  # noqa: SIM905

_FIELDS = {
    "customer_name": {"type": "string", "maxLength": 16},
    "order_status": {"enum": ["pending", "shipped", "delivered", "cancelled"]},
    "item_count": {"type": "integer", "minimum": 1, "maximum": 99},
    "express_shipping": {"type": "boolean"},
    "payment_method": {"enum": ["credit_card", "bank_transfer", "cash_on_delivery"]},
    "needs_follow_up": {"type": "boolean"},
}
ORDER = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}

# Real prose that every Python has: the language reference.
PROSE = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "exceptions", "import", "with")).split())


@dataclass(frozen=True)
class Load:
    clients: int
    bodies: list[Body]
    unit: str = "tokens/s"


def filler(rng: random.Random, tokens: int) -> str:
    return " ".join(rng.choice(WORDS) for _ in range(tokens))


def completion(prompt: str, new: int) -> Body:
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0}
    return {"prompt": prompt, "max_tokens": new, "ignore_eos": True} | sampling


def chat(content: str, new: int, **fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": new, "temperature": 0} | fields


def order(rng: random.Random) -> Body:
    """Peers do not show the model its schema, so for equal work nobody does."""
    schema = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}
    return chat(filler(rng, 16) + "\nThe order as JSON.", 160, response_format=schema, schema_in_prompt=False)


def mixed(rng: random.Random, count: int) -> list[Body]:
    shapes = zip(range(count), itertools.cycle([32, 64, 96, 128]), itertools.cycle([48, 64, 80]))
    return [completion(filler(rng, prompt), new) for _, prompt, new in shapes]


def standard_loads(rng: random.Random) -> dict[str, Load]:
    preamble = filler(rng, 512)
    return {
        "solo": Load(1, [completion(filler(rng, 32), 128) for _ in range(3)]),
        "batch": Load(16, mixed(rng, 32)),
        "prefix": Load(8, [completion(f"{preamble} {filler(rng, 16)}", 24) for _ in range(24)], "requests/s"),
        "structured": Load(8, [order(rng) for _ in range(24)], "requests/s"),
        "long": Load(1, [completion(filler(rng, 3000), 64) for _ in range(2)], "requests/s"),
    }


def send(url: str, bodies: list[Body], clients: int = 1) -> tuple[float, list[Reply]]:
    """A fast wrong answer is no result, so every reply is checked."""
    model = first_model(url)
    seconds, replies = send_all(url, [{"model": model} | body for body in bodies], clients)
    for body, reply in zip(bodies, replies, strict=True):
        if reply.error:
            raise SystemExit(f"{url}: {reply.error}")
        if body.get("ignore_eos") and reply.usage["completion_tokens"] != body["max_tokens"]:
            raise SystemExit(f"{url} made {reply.usage['completion_tokens']} tokens of {body['max_tokens']}.")
        if "response_format" in body and json.loads(reply.text).keys() != _FIELDS.keys():
            raise SystemExit(f"{url} broke the schema: {reply.text!r}")
    return seconds, replies


def throughput(url: str, load: Load) -> float:
    seconds, replies = send(url, load.bodies, load.clients)
    return sum(reply.usage["completion_tokens"] if load.unit == "tokens/s" else 1 for reply in replies) / seconds


def standard(name: str) -> Callable[[str, random.Random], float]:
    return lambda url, rng: throughput(url, standard_loads(rng)[name])


def worst_gap(url: str, rng: random.Random) -> float:
    """The 99th percentile of the time between a stream's tokens, in ms, while a 3,000-token prompt is read."""
    streams: list[Reply] = []
    bodies = [completion(filler(rng, 32), 300) for _ in range(4)]
    background = threading.Thread(target=lambda: streams.extend(send(url, bodies, 4)[1]))
    background.start()
    time.sleep(0.5)
    (long,) = send(url, [completion(filler(rng, 3000), 1)])[1]
    background.join()
    gaps = [b - a for s in streams for a, b in itertools.pairwise(s.events) if b > long.start and a < long.end]
    return 1000 * statistics.quantiles(gaps, n=100, method="inclusive")[-1]
