"""How many of a folder's JSON Schemas are served, and whether `jsonschema` accepts random answers to them.

python -m benchmarks.quality.schemas FOLDER
"""

import argparse
import json
import random
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from referencing import Registry
from transformers import AutoTokenizer

from tokenloom.constraints import Compiler
from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.tokenizer.foreign import adopt
from tokenloom.tokenizer.vocabulary import Vocabulary


def timed(seconds, function, *arguments):
    start = time.thread_time()
    result = function(*arguments)
    seconds.append(time.thread_time() - start)
    return result


def walk(guide, vocabulary, favourites, rng, steps):
    """A random answer. It leans to quotes and commas, so that it gets through many properties."""
    tokens = list(guide.begin())
    while not guide.finished:
        seconds = []
        mask = timed(seconds, guide.mask)
        bits = np.ones(vocabulary.size) if mask is None else np.unpackbits(mask.view(np.uint8), bitorder="little")
        liked = [token for token in favourites if bits[token]]
        token = int(rng.choice(liked if liked and rng.random() < 0.6 else np.flatnonzero(bits)))
        tokens += timed(seconds, guide.advance, token)
        steps.append(sum(seconds))
    return b"".join(vocabulary.pieces[token] for token in tokens).decode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--walks", type=int, default=3, help="for each schema")
    parser.add_argument("--tokens", type=int, default=150, help="that a walk may spend beyond the shortest answer")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)  # `re` has opinions on some of the patterns

    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    vocabulary = Vocabulary(adopt(tokenizer), len(tokenizer))
    compiler = Compiler(vocabulary)
    favourites = [vocabulary.pieces.index(bytes([mark])) for mark in b'",{[']
    paths, seconds, steps, invalid, failed = sorted(arguments.folder.rglob("*.json")), [], [], 0, 0
    for path in paths:
        schema = json.loads(path.read_bytes())
        try:
            grammar = timed(seconds, compiler.grammar, Constraint("json_schema", schema))
        except RequestError as error:
            print(f"refused {path}: {error}")
            continue
        validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())  # which fetches nothing
        for index in range(arguments.walks):
            try:
                budget = len(grammar.ending(b"")) + arguments.tokens
                guide = grammar.guide(budget=budget, finish_match=True, end_tokens=vocabulary.end_tokens)
                text = walk(guide, vocabulary, favourites, random.Random(f"{path.name}{index}{arguments.seed}"), steps)
            except RequestError as error:
                failed += 1
                print(f"failed {path}: {error}")
                continue
            if error := next(validator.iter_errors(json.loads(text)), None):
                invalid += 1
                print(f"invalid {path}: {error.json_path}: {error.message:.200}")
    print(f"{len(seconds)} of {len(paths)} schemas served.")
    print(f"Of {len(seconds) * arguments.walks} random answers, {invalid} were invalid and {failed} failed on the way.")
    print(f"Compiling took {1000 * statistics.median(seconds):.0f} ms at the median and {max(seconds):.2f} s at most.")
    median, slow = 1000 * np.quantile(steps, [0.5, 0.99])
    print(f"A step took {1000 * np.mean(steps):.2f} ms on average, {median:.2f} at the median and {slow:.1f} at p99.")


if __name__ == "__main__":
    main()
