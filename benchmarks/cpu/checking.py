"""What it costs to check drafts: a whole step with them, over a plain step, in turns within one answer.

usage: python -m benchmarks.cpu.checking MODEL [--depth TOKENS] [--tokens N]
"""

import argparse
import random
import time
from collections import defaultdict
from statistics import mean, median

from tokenloom.config import EngineConfig
from tokenloom.engine.engine import Engine
from tokenloom.engine.proposers.costs import DraftCosts
from tokenloom.engine.request import Request
from tokenloom.runtime.runtime import Runtime

LENGTHS = (0, 1, 3, 7)
RUN = 12  # steps with one length of draft, since a step's cost depends a little on those before it


class Script:
    """Drafts an answer that is known, and errs at a random place in each draft, or not at all."""

    fills_step, untouched_bytes = False, 0

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.length, self.costs, self._rng = tokens, 0, DraftCosts(), random.Random(0)

    def propose(self, openings, rows):
        ((sequence, _),) = openings.items()
        draft, wrong = self.tokens[len(sequence.tokens) :][: self.length], self._rng.randint(0, self.length)
        return {sequence: [token ^ (index == wrong) for index, token in enumerate(draft)]} if draft else {}

    def would_draft(self, sequences):
        return True

    def release(self, sequence):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=64, help="the prompt's length")
    parser.add_argument("--tokens", type=int, default=700, help="the answer's")
    arguments = parser.parse_args()
    runtime = Runtime(EngineConfig(model=arguments.model, cache_tokens=arguments.depth + arguments.tokens + 4096))
    prompt = random.Random(0).choices(range(100, runtime.vocabulary.size), k=arguments.depth)
    request = Request(prompt=prompt, max_length=arguments.tokens, eos=[], temperature=1.0, seed=0)
    script, seconds = Script([]), defaultdict(list)
    engine = Engine(runtime.model, runtime.vocabulary.size, runtime.policy, script)
    for timed in (False, True):
        engine.add(sequence := runtime.intake.prepare(request))
        steps = 0
        while not engine.idle:
            script.length, steps = LENGTHS[steps // RUN % len(LENGTHS)], steps + 1
            decodes, began = len(sequence.tokens) > len(prompt), time.perf_counter()
            engine.step()
            if timed and decodes:
                seconds[engine.step_rows - 1].append(time.perf_counter() - began)
        if timed and script.tokens != sequence.tokens:
            raise SystemExit("The drafts changed the answer.")
        script.tokens = sequence.tokens
    runtime.close()
    print("drafts  steps  median ms  ratio  mean ms  ratio")
    for length in LENGTHS:
        cells = (
            f"{1000 * of(seconds[length]):9.2f} {of(seconds[length]) / of(seconds[0]):6.2f}" for of in (median, mean)
        )
        print(f"{length:6} {len(seconds[length]):6} ", *cells)


if __name__ == "__main__":
    main()
