"""What someone with a small machine does: one answer, a prompt and eight answers, on ordinary text and in few bits."""

import argparse
import random
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.harness import contenders
from benchmarks.harness.comparison import Measure, compare, heading, memory_and_start
from benchmarks.harness.workloads import Load, completion, send, throughput

FOUR_BITS = "HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int4"
SUBJECTS = ["tides", "rainbows", "bread", "volcanoes", "vaccines", "bridges", "glaciers", "compasses"]


def one_answer(url: str, rng: random.Random) -> float:
    """Tokens a second, after the first."""
    (reply,) = send(url, [completion(f"Lesson {rng.randrange(1000)}. Here is how {rng.choice(SUBJECTS)} work.", 48)])[1]
    return (reply.usage["completion_tokens"] - 1) / (reply.end - reply.events[0])


def a_prompt(url: str, rng: random.Random) -> float:
    """Tokens read a second, from 300 words. The number in front keeps any prefix cache out of it."""
    seconds, (reply,) = send(url, [completion(f"{rng.randrange(10**6)} {' '.join(topics['naming'].split()[:300])}", 1)])
    return reply.usage["prompt_tokens"] / seconds


def eight_answers(url: str, rng: random.Random) -> float:
    number = rng.randrange(10)
    return throughput(url, Load(8, [completion(f"{number}. A short history of {each}:", 24) for each in SUBJECTS]))


MEASURES: dict[str, Measure] = {"one answer": one_answer, "a prompt": a_prompt, "eight answers": eight_answers}


@contextmanager
def contenders_of(arguments: argparse.Namespace) -> Iterator[dict[str, contenders.Server]]:
    """Ours first, with speculation off. Each side may serve several files, and in each round counts its best one."""
    with ExitStack() as stack:
        field = {
            f"tokenloom, {Path(model).name}": stack.enter_context(
                contenders.tokenloom(*shlex.split(model), "--no-speculation")
            )
            for model in arguments.laptop_models
        }
        field |= {name: stack.enter_context(contenders.peer(*words)) for name, *words in arguments.laptop_peer}
        heading("tokens/s", *field, "our best over the peers' best")
        yield field
        memory_and_start(field.values())


def laptop(arguments: argparse.Namespace) -> None:
    with contenders_of(arguments) as field:
        for name, measure in MEASURES.items():
            compare(name, field.values(), measure, arguments.rounds, ours=len(arguments.laptop_models))
