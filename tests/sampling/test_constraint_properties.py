"""Random constraints against Python's `re` and `jsonschema`, in both directions. Raise SWEEP for a longer search."""

import json
import os
import random
import re

import pytest
from jsonschema import Draft202012Validator

from tests.sampling import generators
from tests.sampling.guided import NAMES, driver, tight_budget

SWEEP = int(os.environ.get("SWEEP", "1"))
pytestmark = pytest.mark.parametrize("name", NAMES)


def rounds(name, count):
    return (random.Random(f"{name}{index}") for index in range(count * SWEEP))


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def matches(kind, value, text):
    return re.fullmatch(value, text) if kind == "regex" else Draft202012Validator(value).is_valid(json.loads(text))


def mutated(text, rng):
    at = rng.randint(0, len(text))
    return text[:at] + rng.choice(["", *'a1 \n"é,K-']) + text[at + rng.randint(0, 1) :]


def test_every_sampled_text_fully_matches_under_python_re(name):
    for rng in rounds(name, 60):
        pattern, _ = generators.pattern(rng)
        prefix = rng.choice([b"", b"", b"", b":", b" the", b"\xf0"])
        budget = tight_budget(driver(name), "regex", pattern, rng, prefix=prefix)
        answer = driver(name).sample("regex", pattern, budget, rng.random(), prefix=prefix)
        assert answer.finished and answer.data.startswith(prefix), pattern
        assert re.fullmatch(pattern, answer.data[len(prefix) :].decode()), pattern


def test_a_text_is_accepted_exactly_when_python_re_matches_it(name):
    for rng in rounds(name, 40):
        pattern, draw = generators.pattern(rng)
        for text in (draw(), mutated(draw(), rng)):
            assert driver(name).accepts("regex", pattern, text) == bool(re.fullmatch(pattern, text)), (pattern, text)


def test_every_sampled_document_is_valid_under_jsonschema(name):
    for rng in rounds(name, 60):
        schema, _ = generators.document(rng)
        budget = tight_budget(driver(name), "json_schema", schema, rng)
        answer = driver(name).sample("json_schema", schema, budget, rng.random())
        assert answer.finished and Draft202012Validator(schema).is_valid(json.loads(answer.text)), (schema, answer.text)


def test_valid_documents_are_accepted_and_invalid_ones_are_not(name):
    for rng in rounds(name, 40):
        schema, value = generators.document(rng)
        validator, other = Draft202012Validator(schema), mutated(compact(value), rng)
        assert validator.is_valid(value)
        assert driver(name).accepts("json_schema", schema, compact(value)), (schema, value)
        if driver(name).accepts("json_schema", schema, other):
            assert validator.is_valid(json.loads(other)), (schema, other)


def test_steering_leaves_the_choices_alone_until_the_budget_is_near(name):
    for rng in rounds(name, 30):
        kind, make = rng.choice([("regex", generators.pattern), ("json_schema", generators.document)])
        value, seed = make(rng)[0], rng.random()
        budget = tight_budget(driver(name), kind, value, rng)
        free = driver(name).sample(kind, value, budget, seed, finish_match=False)
        held = driver(name).sample(kind, value, budget, seed)
        assert not free.steered
        assert held.steered or held.tokens == free.tokens, value
        if free.finished:
            assert matches(kind, value, free.text), value
            # An ending never takes more tokens than bytes, so this budget is never near.
            assert driver(name).sample(kind, value, len(free.data) + 2, seed).tokens == free.tokens, value
