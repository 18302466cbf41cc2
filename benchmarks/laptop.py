"""What someone with a small machine does: one answer, a prompt and eight answers, on ordinary text and in few bits."""

import argparse
import random
import shlex
import statistics
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks import contenders
from benchmarks.comparison import Measure, heading, in_turns, row
from benchmarks.workloads import Load, completion, send, throughput

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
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


def laptop(arguments: argparse.Namespace) -> None:
    """Each side may serve several files, and in each round counts its best one. Speculation is off."""
    flags = ["--no-speculation", *shlex.split(arguments.flags)]
    models = {Path(file).stem: [file] for file in arguments.gguf} or {"int4": [MODEL, "--quantize", "int4"]}
    with ExitStack() as stack:
        field = {
            f"tokenloom, {name}": stack.enter_context(contenders.tokenloom(*model, *flags))
            for name, model in models.items()
        }
        for name, url, *command in arguments.peer:
            started = command and stack.enter_context(contenders.peer(url, shlex.split(command[0])))
            field[name] = started or contenders.listening(url)
        heading("tokens/s", *field, "our best over the peers' best")
        for name, measure in MEASURES.items():
            rounds = in_turns(name, field.values(), measure, arguments.rounds)
            ratios = [max(each[: len(models)]) / max(each[len(models) :]) for each in rounds if arguments.peer]
            spread = ratios and f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            row(name, *map(statistics.median, zip(*rounds, strict=True)), spread)
        row("peak memory, GB", *((peak := server.peak_bytes()) and peak / 1e9 for server in field.values()), None)
        row("seconds to ready", *(server.ready_seconds for server in field.values()), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", nargs="+", default=[], help=f"the files to serve; if none, {MODEL} in int4")
    parser.add_argument("--flags", default="", help="more flags for tokenloom, such as --flags='--kernels avx2'")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", nargs="+", action="append", default=[], metavar="WORD", help="NAME URL [COMMAND]")
    laptop(parser.parse_args())


if __name__ == "__main__":
    main()
