"""The order of an object's members, against `jsonschema` and the rule as the docs state it."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from tests.chat.scripted import model, tool
from tests.chat.test_formats import ONE_OF_EACH, ONE_OF_EACH_NOTATION, assistant, parsed, written_by
from tests.constraints.guided import driver, tight_budget
from tests.constraints.test_constraint_properties import rounds

VALUES = {"string": "x y", "integer": 12, "null": None}


def object_schema(rng, size):
    names = [rng.choice(["k", "key_", "é"]) + str(index) for index in rng.sample(range(size), size)]
    properties = {name: {"type": rng.choice(list(VALUES))} for name in names}
    required = rng.sample(names, rng.randint(0, min(size, 3)))
    schema = {"type": "object", "properties": properties, "required": required}
    schema["additionalProperties"] = rng.choice([False, {"type": "null"}])
    if rng.random() < 0.4:
        schema["minProperties"] = rng.randint(0, min(size, len(required) + 2))
    if rng.random() < 0.4:
        schema["maxProperties"] = max(schema.get("minProperties", 0), len(required)) + rng.randint(0, 2)
    return schema


def text_of(schema, keys):
    values = (VALUES[schema["properties"].get(key, {"type": "null"})["type"]] for key in keys)
    return "{" + ", ".join(f'"{key}": {json.dumps(value)}' for key, value in zip(keys, values, strict=True)) + "}"


def is_in_order(schema, keys):
    """Named keys come once, the required in the schema's order, and an unnamed key only where the object could end."""
    named, required = schema["properties"], [name for name in schema["properties"] if name in schema["required"]]
    unnamed = next((at for at, key in enumerate(keys) if key not in named), None)
    if unnamed is not None and (set(required) - set(keys[:unnamed]) or unnamed + 1 < schema.get("minProperties", 0)):
        return False
    return all(keys.count(key) == 1 for key in keys if key in named) and [k for k in keys if k in required] == required


def test_the_models_own_order_loses_no_optional_property():
    schema = {"properties": {"age": {"type": "integer"}, "city": {"type": "string"}, "name": {"type": "string"}}}
    tokens = driver().vocabulary.encode('{"name": "Maria Lopez", "age": 34, "city": "Madrid"}')
    for closed in ({}, {"additionalProperties": False}, {"required": ["city"]}):
        assert driver().follow("json_schema", schema | closed, tokens) == tokens


@pytest.mark.parametrize(("size", "count"), [(3, 30), (70, 5)])
def test_an_object_is_accepted_exactly_when_it_is_valid_and_in_order(size, count):
    verdicts = set()
    for rng in rounds("order", count):
        schema = object_schema(rng, size)
        names = list(schema["properties"])
        for _ in range(8):
            keys = [name for name in names if name in schema["required"] and rng.random() < 0.9]
            for key in rng.choices([*names[:2], *names[-3:], "other"], k=rng.randint(0, 3)):
                keys.insert(rng.randint(0, len(keys)), key + "_" * (key == "other") * len(keys))
            text = text_of(schema, keys)
            right = Draft202012Validator(schema).is_valid(json.loads(text)) and is_in_order(schema, keys)
            assert driver().accepts("json_schema", schema, text) == right, (schema, text)
            verdicts.add(right)
    assert verdicts == {True, False}


@pytest.mark.parametrize(("size", "count"), [(4, 20), (70, 4)])
def test_a_random_object_is_valid_and_in_order_on_any_budget(size, count):
    for rng in rounds("budget", count):
        schema = object_schema(rng, size)
        budget = tight_budget(driver(), "json_schema", schema, rng) + rng.choice([0, 200])
        answer = driver().sample("json_schema", schema, budget, rng.random())
        keys = [key for key, _ in json.loads(answer.text, object_pairs_hook=list)]
        assert Draft202012Validator(schema).is_valid(json.loads(answer.text)), (schema, answer.text)
        assert answer.finished and is_in_order(schema, keys), (schema, answer.text)


def test_a_wide_object_ends_after_its_last_property_whatever_the_model_wants():
    properties = {f"p{index}": {"type": "string"} for index in range(70)}
    schema, model = {"type": "object", "properties": properties, "additionalProperties": False}, driver()
    text = json.dumps(dict.fromkeys(reversed(properties), "a"))
    guide = model.guide("json_schema", schema, finish_match=False)
    tokens = [taken for token in model.vocabulary.encode(text[:-2]) for taken in guide.advance(token)]
    tokens += guide.advance(model.ids[b'",'])
    assert model.ids[b","] not in model.allowed(guide)
    assert model.spell(tokens + guide.advance(model.ids[b"}"])).decode() == text and guide.finished


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_a_calls_arguments_come_in_any_order_but_never_twice_or_not_at_all(template):
    served, rng = model(template, "special"), random.Random(template)
    properties = {f"a{index}": {"type": "string" if index % 2 else "integer"} for index in range(70)}
    # 70 are more than llguidance remembers.
    wide = [(list(properties), list(properties))] if template in ONE_OF_EACH_NOTATION else []
    for names, required in [(list(properties)[-7:], ["a68", "a69"]), *wide]:
        tools = [tool("f", {name: properties[name] for name in names}, required)]
        arguments = {name: "x" if int(name[1:]) % 2 else 7 for name in rng.sample(names, len(names))}
        text = written_by(template, "special", assistant([("f", arguments)], reasoning_content="Hm."))
        turn = served.turn(tools=tools)
        answer = served.wanting(turn, text, 4000)
        assert answer.tokens == served.vocabulary.encode(text, start=False)
        assert parsed(answer) == [("f", arguments)]

        few = written_by(template, "special", assistant([("f", {"a67": "x", "a69": "x"})], reasoning_content="Hm."))
        turn = served.turn(tools=tools, fields={"finish_match": True})
        for wrong in (few, few.replace("a67", "a69")):
            answer = served.wanting(turn, wrong, len(text) + 50)
            keys = [key for key, _ in json.loads(answer.calls[0][1], object_pairs_hook=list)]
            assert len(set(keys)) == len(keys) and set(required) <= set(keys) <= set(names)
