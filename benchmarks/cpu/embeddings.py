"""Embeddings and reranking against sentence-transformers, side by side, on texts of mixed lengths.

python -m benchmarks.cpu.embeddings [MODEL...] [--texts 512] [--rounds 3] [--dtype float32]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import tokenloom
from tokenloom.host import usable_cores

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
BATCH_SIZES = (8, 32)  # the library's default is 32, and on a CPU fewer can be faster
QUERY = "How does a for loop end early?"


def mixed_texts(count: int) -> list[str]:
    """Passages of Python's own reference, of 4 to 160 words. As in search, most are short."""
    words, chance = [word for text in topics.values() for word in text.split() if word.isalpha()], random.Random(0)
    starts = [chance.randrange(len(words) - 160) for _ in range(count)]
    return [" ".join(words[start : start + round(4 * 40 ** chance.random())]) for start in starts]


def contenders(name: str, dtype: str, threads: int) -> dict[str, Callable[[list[str]], Any]]:
    """Each takes texts, and gives their vectors or scores in order."""
    model = tokenloom.load(name, device="cpu", dtype=dtype, threads=threads)
    options = {"device": "cpu", "model_kwargs": {"dtype": getattr(torch, dtype)}}
    if model._loaded.task == "embed":
        ours, theirs = partial(model.embed, progress=False), SentenceTransformer(name, **options).encode
    else:
        reranker = CrossEncoder(name, **options)

        def ours(texts: list[str]) -> Any:
            return [each["relevance_score"] for each in sorted(model.rerank(QUERY, texts), key=lambda r: r["index"])]

        def theirs(texts: list[str], batch_size: int) -> Any:
            return reranker.predict([(QUERY, text) for text in texts], batch_size=batch_size)

    torch.set_num_threads(threads)
    others = {f"sentence-transformers, batches of {size}": partial(theirs, batch_size=size) for size in BATCH_SIZES}
    return {"tokenloom": ours, **others}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    texts = mixed_texts(arguments.texts)
    for name in arguments.models:
        runs = contenders(name, arguments.dtype, arguments.threads)
        results = {label: np.array(run(texts[:32])) for label, run in runs.items()}  # and a warm-up
        rates: dict[str, list[float]] = {label: [] for label in runs}
        for _ in range(arguments.rounds):
            for label, run in runs.items():
                start = time.perf_counter()
                run(texts)
                rates[label].append(len(texts) / (time.perf_counter() - start))
        print(f"{name}, {arguments.dtype}, {arguments.threads} threads, median of {arguments.rounds} rounds")
        for label, measured in rates.items():
            rate, difference = statistics.median(measured), abs(results[label] - results["tokenloom"]).max()
            ratio = statistics.median(rates["tokenloom"]) / rate
            print(f"  {label:<38}{rate:7.1f} texts/s   tokenloom is {ratio:.2f}x   largest difference {difference:.1e}")


if __name__ == "__main__":
    main()
