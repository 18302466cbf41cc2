"""Real servers on small random models: whether their answers are right, and the same under any load."""

import json
import random
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tokenloom.cli.selftest.models import checkpoint
from tokenloom.cli.selftest.report import Finding
from tokenloom.cli.selftest.shapes import SMALL_MODELS
from tokenloom.cli.selftest.worker import attempt, read_log
from tokenloom.cli.served import Served, served
from tokenloom.config import EngineConfig
from tokenloom.kernels.comparing import MismatchError

Body = dict[str, Any]

# The longest prompt, and the users beside it. A card's takes several steps, and many splits of attention.
_LOADS = {"cpu": (1100, 12), "cuda": (9000, 48)}
_TOLERANCE = 0.06  # of the median log-probability. The largest says little, since rounding may swap two experts.
_ANSWER = 24


def start_server(folder: str, config: EngineConfig, *flags: str) -> AbstractContextManager[Served]:
    own = ["--device", config.device, "--kernels", config.kernels, "--no-weight-cache", "--log-format", "text"]
    return served(folder, [*own, *(["--threads", str(config.threads)] if config.threads else []), *flags])


def started(name: str, server: Served) -> Finding:
    """A card's own start-up check has passed by now, and has logged what it found."""
    info = server.json("/info")
    warned = re.findall(r"^(?:WARNING|ERROR): (.*)", log := read_log(server.log_path), re.MULTILINE)
    summary = f"ready in {server.ready_seconds:.0f} s on the {info['kernels']} kernels"
    details = log.partition("Ready at ")[0]
    return Finding(f"{name}, start", "warning" if warned else "passed", ". ".join([summary, *warned[:1]]), details)


def attempts(name: str, server: Served, checks: Mapping[str, Callable[[str], Iterable[Finding]]]) -> Iterator[Finding]:
    """Each check is called with its full name. A failure comes with the server's log, and the next is still tried."""
    for what, check in checks.items():
        full = f"{name}, {what}"
        yield from attempt(full, partial(check, full), partial(read_log, server.log_path))


def check_server(name: str, config: EngineConfig) -> Iterator[Finding]:
    (longest, users), shape = _LOADS[config.device], SMALL_MODELS[name]
    # Left to itself, the cache would take the card from the server beside it.
    with checkpoint(shape, "cpu") as folder, start_server(folder, config, "--cache-tokens", "65536") as server:
        yield started(name, server)
        checks = {
            "answers": partial(matches_transformers, server, folder),
            "schema": partial(keeps_schema, server),
            "repeatable": partial(repeats, server, longest, users),
        }
        yield from attempts(name, server, checks)


def _request(server: Served, length: int, seed: int) -> Body:
    prompt = random.Random(seed).choices(range(server.json("/info")["vocabulary_size"] - 1), k=length)
    return {"prompt": prompt, "max_length": _ANSWER, "eos": [], "logprobs": True, "seed": seed, "do_sample": True}


def matches_transformers(server: Served, folder: str, name: str) -> Iterator[Finding]:
    network, errors = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for length in (3, 600):
        body = _request(server, length, seed=length)
        answer = server.json("/generate", body)
        with torch.inference_mode():
            logits = network(torch.tensor([body["prompt"] + answer["token_ids"][:-1]])).logits[0, length - 1 :]
        expected = logits.log_softmax(-1)[range(_ANSWER), answer["token_ids"]]
        errors.append((torch.tensor(answer["logprobs"]) - expected).abs().median().item())
        if not errors[-1] <= _TOLERANCE:
            problem = f"after {length} tokens, log-probabilities are {errors[-1]:.3f} off transformers' at the median"
            raise MismatchError(f"{problem}, where {_TOLERANCE} is allowed")
    yield Finding(name, "passed", f"log-probabilities {max(errors):.3f} off transformers' in float32, at the median")


def keeps_schema(server: Served, name: str) -> Iterator[Finding]:
    fields = {"word": {"type": "string", "pattern": "^[a-f]{9}$"}, "count": {"enum": [17, 230]}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    text = server.json("/generate", {"prompt": "a", "json_schema": schema, "do_sample": True, "seed": 0})["text"]
    got = json.loads(text)
    if got.keys() != fields.keys() or not re.fullmatch("[a-f]{9}", got["word"]) or got["count"] not in (17, 230):
        raise MismatchError(f"{text!r} does not match its schema")
    yield Finding(name, "passed", "a sampled answer matches")


def repeats(server: Served, longest: int, users: int, name: str) -> Iterator[Finding]:
    """Tokens and log-probabilities must keep every bit, whichever steps compute them."""
    info = server.json("/info")
    if not info["repeatable"]:
        summary = f"the server does not promise it on the {info['kernels']} kernels"
        yield Finding(name, "warning" if info["kernels"] == "reference" else "failed", summary)
        return
    bodies = [_request(server, length, seed) for seed, length in enumerate((1, 17, 130, 600, longest, 40))]
    bodies[-1] |= {"logit_bias": {"70": 100, "71": 100}, "max_length": 4 * _ANSWER}  # it repeats itself, so gets drafts

    def ask(salt: str, index: int) -> Body:
        return server.json("/generate", bodies[index] | {"cache_salt": f"{salt} {index}"})

    indexes = range(len(bodies))
    alone = [ask("alone", index) for index in indexes]
    drafted = sum(count for key, count in server.metrics().items() if key.startswith("spec_decode_num_draft_tokens"))
    cached = [ask("alone", index) for index in indexes]
    others = {
        "from the prefix cache": cached,
        f"beside {users} users": _under_load(server, users, [partial(ask, "loaded", index) for index in indexes]),
        "read as a prompt": [_scored(server, body, answer) for body, answer in zip(bodies, alone, strict=True)],
    }
    for how, answers in others.items():
        for body, one, other in zip(bodies, alone, answers, strict=True):
            _require_same(f"The answer to {len(body['prompt']):,} tokens, {how},", one, other)
    if not any(answer["usage"]["cached_tokens"] for answer in cached):
        raise MismatchError("no prompt was found in the prefix cache")
    if info["speculation"] and not drafted:
        raise MismatchError("an answer that repeats itself got no drafts")
    ways = ", ".join([f"alone with {drafted:.0f} drafted tokens" if drafted else "alone", *others])
    yield Finding(name, "passed", f"{len(bodies)} answers to up to {longest:,} tokens are bit-equal {ways}")


def _require_same(what: str, one: Body, other: Body) -> None:
    ours, theirs = ([*zip(each["token_ids"], each["logprobs"], strict=True)] for each in (one, other))
    for index, (first, second) in enumerate(zip(ours, theirs, strict=True)):
        if first != second:
            raise MismatchError(f"{what} has {second} as its token {index} and log-probability, and alone {first}")


def _scored(server: Served, body: Body, answer: Body) -> Body:
    tokens = answer["token_ids"]
    scoring = {"prompt": body["prompt"] + tokens, "max_tokens": 0, "echo": True, "logprobs": 0, "cache_salt": "scored"}
    scores = server.json("/v1/completions", scoring)["choices"][0]["logprobs"]["token_logprobs"]
    return {"token_ids": tokens, "logprobs": scores[-len(tokens) :]}


def _under_load(server: Served, users: int, asks: Sequence[Callable[[], Body]]) -> list[Body]:
    """The users ask again and again, from before the first of `asks` until after the last."""
    under_way, done = threading.Event(), threading.Event()

    def user(number: int) -> None:
        try:
            body = _request(server, 5 + 13 * number % 70, 100 + number) | {"max_length": 4 + 7 * number % _ANSWER}
            while not done.is_set():
                server.json("/generate", body | {"cache_salt": str(random.random())})
                under_way.set()
        finally:
            under_way.set()

    with ThreadPoolExecutor(users + len(asks)) as pool:
        try:
            load = [pool.submit(user, number) for number in range(users)]
            under_way.wait()
            answers = [future.result() for future in [pool.submit(ask) for ask in asks]]
        finally:
            done.set()
    for future in load:
        future.result()
    return answers
