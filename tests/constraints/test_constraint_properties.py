"""Random constraints against Python's `re` and `jsonschema`, in both directions. Raise SWEEP for a longer search."""

import json
import os
import random
import re

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for

from tests.constraints import generators
from tests.constraints.guided import NAMES, driver, needed_budget, tight_budget
from tokenloom.errors import RequestError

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


def free_answer(rng):
    """A constraint, and a match of it that a model might write."""
    if rng.random() < 0.3:
        pattern, draw = generators.pattern(rng)
        return "regex", pattern, draw()
    schema, value = generators.document(rng)
    return "json_schema", schema, generators.laid_out(value, rng)


def test_a_free_answer_that_matches_keeps_its_tokens_however_the_model_splits_it(name):
    model = driver(name)
    for rng in rounds(name, 40):
        kind, value, text = free_answer(rng)
        tokens = model.split(text, rng)
        assert model.follow(kind, value, tokens, finish_match=rng.random() < 0.5) == tokens, (value, text)


def test_on_a_budget_of_just_its_tokens_a_free_answer_is_kept_or_openly_steered_to_a_match(name):
    model = driver(name)
    for rng in rounds(f"exact {name}", 15):
        kind, value, text = free_answer(rng)
        tokens = model.split(text, rng)
        if not tokens or needed_budget(model, kind, value) > len(tokens):
            continue
        guide, answer = model.guide(kind, value, len(tokens)), []
        while not guide.finished and answer == tokens[: len(answer)]:
            answer += guide.advance(tokens[len(answer)])
        while not guide.finished:  # fixed text was written in fewer tokens, which left some to spend
            answer += guide.advance(int(model.allowed(guide)[-1]))
        assert len(answer) <= len(tokens) and matches(kind, value, model.spell(answer).decode()), (value, text)
        assert answer == tokens or guide.steered or model.spell(answer) == text.encode(), (value, text)


def test_where_two_texts_are_left_every_split_is_kept_on_a_budget_of_just_its_tokens(name):
    model = driver(name)
    for rng in rounds(name, 15):
        texts = [free_answer(rng)[2] or "a" for _ in range(2)]
        for tokens in (model.split(texts[0], rng), list(model.compiler.spelling.fewest(texts[0].encode()))):
            assert model.follow("choice", texts, tokens, len(tokens)) == tokens, texts


def test_these_free_answers_keep_their_tokens_on_a_budget_of_just_those(name):
    """Fixed examples, which guard the quality of the search for an ending. It does not find every one."""
    model = driver(name)
    for rng in (random.Random(f"{name}{index}") for index in range(40)):
        kind, value, text = free_answer(rng)
        tokens = list(model.compiler.spelling.tokenize(text.encode()))
        assert model.follow(kind, value, tokens, len(tokens)) == tokens, (value, text)


def test_the_models_layout_needs_no_more_budget_than_compact_json(name):
    for rng in rounds(name, 15):
        schema, _ = generators.document(rng)
        budget = needed_budget(driver(name), "json_schema", schema, whitespace="compact")
        answer = driver(name).sample("json_schema", schema, budget, rng.random())
        assert answer.finished and matches("json_schema", schema, answer.text), (schema, answer.text)


def test_keywords_that_are_enforced_in_part_give_only_valid_answers_in_every_draft(name):
    answered = 0
    for rng in rounds(name, 50):
        draft = rng.choice(list(generators.DRAFTS))
        schema = {"$schema": generators.DRAFTS[draft], **generators.tangle(rng, draft)}
        try:
            budget = tight_budget(driver(name), "json_schema", schema, rng) + 10
        except RequestError as error:
            assert "matches no text" in error.problem, schema
            continue
        answered += 1
        for _ in range(3):
            answer = driver(name).sample("json_schema", schema, budget, rng.random())
            assert answer.finished and validator_for(schema)(schema).is_valid(json.loads(answer.text)), (schema, answer)
    assert answered >= 30 * SWEEP


def test_a_draft_gets_the_masks_that_its_tokens_would_meet_and_changes_nothing(name):
    model = driver(name)
    for rng in rounds(name, 15):
        kind, value, text = free_answer(rng)
        tokens, guide = model.split(text, rng), model.guide(kind, value)
        guide.draft(8)
        for token, mask in zip(tokens, guide.masks(tokens), strict=False):
            assert np.array_equal(mask, guide.mask()), (value, text)
            assert guide.advance(token) == [token]
