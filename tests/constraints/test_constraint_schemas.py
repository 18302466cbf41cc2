"""What real schemas need: the model's layout, their own draft and dialect, and keywords that are enforced in part."""

import json
from functools import partial

import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for

from tests.constraints.generators import DRAFTS
from tests.constraints.guided import driver

PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "tags": {"items": {"type": "integer"}}}}


def accepts(schema, text, **options):
    return driver().accepts("json_schema", schema, text, **options)


@pytest.mark.parametrize("schema", [PERSON, {"type": "object"}], ids=["a schema", "any object"])
def test_json_keeps_the_models_layout_unless_compact_is_asked_for(schema):
    dumps = partial(json.dumps, {"name": "Bob", "tags": [1, 2]})
    for text in (dumps(), "\n" + dumps(indent=4), dumps(indent="\t").replace("\n", "\r\n")):
        assert accepts(schema, text) and not accepts(schema, text, whitespace="compact"), text


def test_a_model_that_wants_only_whitespace_gets_little_of_it():
    model = driver()
    spaces = {token for piece, token in model.ids.items() if piece.isspace()}
    guide, tokens = model.guide("json_schema", {"const": {"a": [1, 2]}}, finish_match=False), []
    while not guide.finished:
        allowed = model.allowed(guide).tolist()
        tokens += guide.advance(max(spaces.intersection(allowed), default=allowed[0]))
    text = model.spell(tokens).decode()
    assert json.loads(text) == {"a": [1, 2]}
    assert "\n\n\n" not in text.replace("\r", "") and " " * 33 not in text and "\t" * 9 not in text


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\d{3}$", ["123"], ["٣٣٣", "123\n"]),
        (r"^\w+$", ["a_1"], ["é"]),
        (r"^\D$", ["a"], ["٣", "3"]),
        (r"^.$", ["é"], ["\r", "\u2028"]),
        (r"^(?<word>\p{Lu}\p{Ll}+)$", ["Éva"], ["éva"]),
    ],
)
def test_a_schemas_pattern_allows_only_what_both_ecma_262_and_python_do(pattern, good, bad):
    schema = {"type": "string", "pattern": pattern}
    assert [text for text in good + bad if accepts(schema, json.dumps(text, ensure_ascii=False))] == good


NUMBER = {"$ref": "#/definitions/n", "maximum": 5, "definitions": {"n": {"type": "integer"}}}
KIND = {"properties": {"kind": {"enum": ["a", "b"]}, "n": {"type": "integer"}}, "required": ["kind"]}
SHAPES = {"properties": {"radius": {}, "side": {}}, "oneOf": [{"required": ["radius"]}, {"required": ["side"]}]}
SCHEMAS = [
    (4, {"minimum": 1, "exclusiveMinimum": True}, [1, 2]),
    (4, {"type": "integer", "contains": {}, "if": {}, "then": {"minimum": 5}}, [1, "a"]),
    (7, NUMBER, [9, "a"]),
    (2019, NUMBER, [9, 5, "a"]),
    (7, {"items": [{"type": "null"}], "additionalItems": False, "prefixItems": [False]}, [[None], [None, 1], [1]]),
    (7, {"dependencies": {"a": ["b"]}, "dependentRequired": {"b": ["c"]}}, [{"a": 1}, {"a": 1, "b": 2}, {"b": 2}]),
    (2020, {"type": "string", "format": "colour"}, ["anything", 1]),
    (2020, SHAPES, [{"radius": 1}, {"side": 1}, {"radius": 1, "side": 1}, {}]),
    (2020, {"oneOf": [{"type": "integer", "maximum": 5}, {"type": "integer", "minimum": 3}]}, [2, 4, 6]),
    (2020, {"type": "string", "not": {"enum": ["no", "none"]}}, ["no", "non", "none", "nones"]),
    (
        2020,
        KIND | {"if": {"properties": {"kind": {"const": "a"}}}, "then": {"required": ["n"]}},
        [{"kind": "a"}, {"kind": "a", "n": 1}, {"kind": "b"}],
    ),
    (2020, {"items": {"type": "string"}, "uniqueItems": True}, [["a b", "ab", "a"], ["a", "b", "a"]]),
    (2020, {"items": {"type": "number"}, "uniqueItems": True}, [[1, 12, 1.5], [1, 1.0], [12, 1, 12]]),
    (2020, {"items": {"enum": [[1, [1, 1]], 2]}, "uniqueItems": True}, [[[1, [1, 1]], 2], [[1, [1, 1]]] * 2]),
    (2020, {"type": "array", "contains": {"const": 1}}, [[1, 2], [2], []]),
    (2020, {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, [{"a": 1}, {"b": 1}]),
]


@pytest.mark.parametrize(("draft", "schema", "values"), SCHEMAS, ids=str)
def test_a_schema_means_what_it_does_in_its_own_draft(draft, schema, values):
    schema = {"$schema": DRAFTS[draft], **schema}
    for value in values:
        assert accepts(schema, json.dumps(value)) == validator_for(schema)(schema).is_valid(value), value


def test_a_long_ending_is_kept_within_a_tight_budget():
    """The ending is written and tokenized again at each step, which has to fit in a step's share of time."""
    inner = {"type": "object", "required": [f"field_{letter}" for letter in "abcdefghijklmnopqrst"]}
    names = [f"part_{first}{second}" for first in "abcd" for second in "abcde"]
    schema = {"type": "object", "properties": dict.fromkeys(names, inner), "required": names}
    text = json.dumps({name: dict.fromkeys(inner["required"], 0) for name in names})
    answer = driver().write("json_schema", schema, text, budget=2600)
    assert answer.finished and answer.steered
    Draft202012Validator(schema).validate(json.loads(answer.text))


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"name": "string"}, 'any JSON value. "name" is not a keyword'),
        ({"type": "object", "name": {"type": "string"}}, 'any object. "name" is not a keyword'),
        ({"title": "Person"}, "any JSON value"),
        ({"type": "object"}, None),
        (PERSON | {"x-order": 1}, None),
    ],
)
def test_a_schema_that_says_nothing_is_served_with_a_warning(schema, words):
    warnings = driver().guide("json_schema", schema).warnings
    assert [words in warning for warning in warnings] == ([True] if words else [])
