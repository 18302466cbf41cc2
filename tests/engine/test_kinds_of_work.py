"""Pooling goes through the scheduler that generating does, and any proposer can draft for a generation."""

import random

import numpy as np
import pytest

from tests.engine.stand_in import RecordingModel, engine_for, next_token, run_all, sequence
from tokenloom.engine.engine import Engine
from tokenloom.engine.policy import Policy
from tokenloom.engine.pooling import Pooling
from tokenloom.engine.proposers.costs import DraftCosts
from tokenloom.errors import GenerationError
from tokenloom.kernels.cache import CacheSize


def test_texts_are_pooled_in_chunks_over_the_prefix_cache_and_a_bad_vector_fails_only_its_own():
    model = RecordingModel(choose=lambda tokens: np.array([np.nan if tokens[0] == 2 else sum(tokens)]))
    model.task = "embed"
    engine = Engine(model, 3, Policy(cache=CacheSize(99, 0, 0), max_running=2, step_tokens=20))

    def pool(*texts):
        sequences, outputs = [Pooling(tokens=text, rows=1) for text in texts], {}
        for each in sequences:
            engine.add(each)
        while not engine.idle:
            outputs |= {output.id: output for output in engine.step()}
        return [outputs[each.id] for each in sequences]

    first, bad, last = pool([1] * 50, [2] * 40, [0, 1, 2])
    assert (first.vector.tolist(), last.vector.tolist(), type(bad.error)) == ([50], [3], GenerationError)
    (longer,) = pool([1] * 60)
    assert (longer.vector.tolist(), longer.finish.usage.cached_tokens) == ([60], 48)
    assert not model.faults and engine.stats().cache_usage == 0
    assert max(sum(chunk.stop - chunk.start for chunk in step) for step in model.steps) == 20


class Guesser:
    """Knows what the stand-in will say, and errs on one token in five."""

    fills_step = False

    def __init__(self, seed):
        self.rng, self.followed, self.drafted = random.Random(seed), set(), 0
        self.costs = DraftCosts()

    def propose(self, openings, rows):
        each, (chunk, most) = next(iter(openings.items()))
        tokens = list(each.tokens)
        for _ in range(len(chunk.speculative_tokens) + (count := min(most, rows))):
            tokens.append((next_token(tokens) + (self.rng.random() < 0.2)) % 3)
        self.followed.add(each)
        self.drafted += count
        return {each: tokens[-count:]}

    def release(self, sequence):
        self.followed.discard(sequence)

    def would_draft(self, sequences):
        return True


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_proposer_changes_no_token_and_is_told_of_each_sequence_that_leaves(seed, overlap):
    rng, guesser, answers = random.Random(seed), Guesser(seed), []
    prompts = [rng.choices(range(3), k=rng.randrange(1, 30)) for _ in range(5)]
    for drafts in ({}, {"draft": guesser, "draft_rows": 7}):
        engine = engine_for(blocks=8, max_running=4, step_tokens=32, overlap=overlap, **drafts)
        run_all(engine, *(sequences := [sequence(prompt, 60) for prompt in prompts]))
        answers.append([each.tokens for each in sequences])
    assert answers[0] == answers[1]
    assert engine.preemptions and guesser.drafted and not guesser.followed
