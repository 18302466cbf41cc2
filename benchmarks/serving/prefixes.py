"""--prefix-cache-dir: a long prompt computed and then read back after a restart, and what writing costs a step."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import tokenloom
from benchmarks.harness.comparison import heading, row


def first_token(model: Any, prompt: list[int]) -> tuple[float, Any]:
    began = time.perf_counter()
    answer = model.generate(prompt, max_length=1, logprobs=True)
    return time.perf_counter() - began, answer


def steps(model: Any, prompt: list[int]) -> list[float]:
    """The seconds between the tokens of an answer."""
    times = [time.perf_counter() for _ in model.stream(prompt, max_length=40, eos=[])]
    return np.diff(times[2:-1]).tolist()


def reading_steps(model: Any, prompt: list[int]) -> list[float]:
    """The seconds of each step that reads a prompt."""
    times = [time.perf_counter()]
    model._loaded.worker.on_step = lambda rows: times.append(time.perf_counter())
    model.generate(prompt, max_length=1)
    return np.diff(times).tolist()


def files(folder: str) -> list[Path]:
    return list(Path(folder).glob("prefixes/*.*"))


def wait_for_writer(folder: str) -> None:
    seen = None
    while seen != (seen := set(files(folder))) or any(path.suffix == ".part" for path in seen):
        time.sleep(0.2)


def measure(arguments: argparse.Namespace, folder: str) -> None:
    prompt = random.Random(0).choices(range(100, 20_000), k=arguments.tokens)
    settings = {"prefix_cache_dir": folder, "speculation": False}
    with tokenloom.load(arguments.model, **settings) as model:
        computed, expected = first_token(model, prompt)
    size = sum(path.stat().st_size for path in files(folder))
    with tokenloom.load(arguments.model, **settings) as model:
        restored, answer = first_token(model, prompt)
        heading(f"{arguments.tokens:,} tokens", "computed, s", "from disk, s", "ratio", "same bits", "MB on disk")
        same = answer["logprobs"] == expected["logprobs"]
        row(Path(arguments.model).name, computed, restored, computed / restored, str(same), size / 1e6)
        # The memory has the prompt now. Without its files, all of it is written again while an answer is decoded.
        resting, writing = [], []
        for _ in range(arguments.rounds):
            wait_for_writer(folder)
            resting += steps(model, prompt)
            wait_for_writer(folder)
            for path in files(folder):
                path.unlink()
            writing += steps(model, prompt)
    heading("a decoding step, ms", "nothing to write", "writing", "ratio")
    measures = {"median": statistics.median, "mean": statistics.mean, "95th percentile": lambda x: np.quantile(x, 0.95)}
    for name, of in measures.items():
        row(name, 1000 * of(resting), 1000 * of(writing), f"{of(writing) / of(resting):.3f}")


def measure_reading(arguments: argparse.Namespace, folder: str) -> None:
    """Two engines take turns at new prompts. Each step counts with its median over the rounds."""
    seconds: list[list[list[float]]] = [[], []]
    with (
        tokenloom.load(arguments.model, speculation=False) as plain,
        tokenloom.load(arguments.model, speculation=False, prefix_cache_dir=folder) as writing,
    ):
        for seed in range(1, arguments.rounds + 1):
            prompt = random.Random(seed).choices(range(100, 20_000), k=3000)
            for model, own in zip((plain, writing), seconds, strict=True):
                own.append(reading_steps(model, prompt))
                wait_for_writer(folder)
    without, beside = np.median(seconds, axis=1)
    heading("a prompt's step, ms", "no folder", "writing", "ratio")
    row("mean", 1000 * without.mean(), 1000 * beside.mean(), f"{beside.mean() / without.mean():.3f}")
    worst = (beside / without).argmax()
    row("the most slowed", 1000 * without[worst], 1000 * beside[worst], f"{beside[worst] / without[worst]:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=6)
    with tempfile.TemporaryDirectory() as folder:
        measure(arguments := parser.parse_args(), folder)
        measure_reading(arguments, folder)


if __name__ == "__main__":
    main()
