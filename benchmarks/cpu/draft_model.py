"""What a draft model gains."""

import argparse
import random

from benchmarks.cpu.laptop import SUBJECTS, eight_answers
from benchmarks.harness import contenders
from benchmarks.harness.comparison import compare, heading
from benchmarks.harness.workloads import chat, send
from tokenloom.config import DEFAULT_MODEL

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def draft_model(arguments: argparse.Namespace) -> None:
    """SmolLM2-135M drafting for SmolLM2-1.7B, beside no speculation at all."""
    texts: dict[str, str] = {}

    def prose(url: str, rng: random.Random) -> float:
        """The whole request counts, since the draft model has to read the prompt too."""
        question = f"Explain how {rng.choice(SUBJECTS)} work."
        seconds, (reply,) = send(url, [chat(question, 64)])
        if texts.setdefault(question, reply.text) != reply.text:
            raise SystemExit(f"The draft model changed the answer to {question!r}.")
        return reply.usage["completion_tokens"] / seconds

    with (
        contenders.tokenloom(MODEL, "--no-prefix-cache", "--draft-model", DEFAULT_MODEL) as drafting,
        contenders.tokenloom(MODEL, "--no-prefix-cache", "--no-speculation") as plain,
    ):
        heading("tokens/s", "with a draft model", "without", "ratio")
        compare("one greedy answer in prose", [drafting, plain], prose, arguments.rounds)
        compare("eight sampled answers", [drafting, plain], eight_answers, arguments.rounds)
