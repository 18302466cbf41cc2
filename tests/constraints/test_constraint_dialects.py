"""Corners of Python's regexes, of JSON Schema and of what pydantic emits: served with their meaning, or refused."""

import datetime
import ipaddress
import json
import re
import uuid
from functools import partial
from typing import Annotated, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import AnyUrl, BaseModel, Field, TypeAdapter

from tests.constraints.guided import driver
from tokenloom.errors import RequestError

PATTERNS = {
    r"\Aa\Z|^b$": ["a", "b", "b\n"],
    r"(^a)?b($|c)": ["ab", "b", "bc", "ac"],
    r"a{1, 3}{|a\ b": ["a{1, 3}{", "a b", "aa{"],
    "(?x) a [ ] b # c": ["a b", "ab"],
    r"[[:alpha:]]|[a&&b]": ["a]", "a", "&", "z"],
    r"(?a)\w\d": ["a1", "é1", "a٣"],
    r"(?i)straße[^k]": ["ſTRAẞEx", "strassex", "straße\u212a"],
    r"(?ia)k": ["K", "\u212a"],
    r"[а-я]{4} \w{3}": ["мира a²_", "мира a\u0301_"],
    r"(?=.*\d)(?!.*aa)\w{3,}": ["ab1", "abc", "aa1", "1a"],
    r"a(?!b$)(?s:.*)": ["ab", "ab\n", "abc", "a"],
}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
SCHEMAS = [
    ({"pattern": "^a|b$"}, ["ac", "cb", "ca", 5]),
    ({"type": "string", "pattern": DECIMAL}, ["-12.5", "0012", ".", "+", "1.234", "123.45"]),
    ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0, 0.5, 1, 1.0, "0.99999999999999999999"]),
    ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [2**63, 2**63 - 1, -(2**63)]),
    ({"type": "number", "maximum": 1e300, "minimum": 0.1}, [0.1, 0.09, 12345.678]),
    ({"enum": [1, "ab", "abc", True, 7], "maxLength": 2, "maximum": 5}, [1, "ab", "abc", True, 7]),
    ({"allOf": [{"const": 1}, {"enum": [True, 1]}]}, [1, True]),
    ({"properties": {"a\n": {"type": "null"}}}, [{"a\n": None}, {"a\n": 1}, {"a": 1}]),
    ({"patternProperties": {"^a$": {"type": "null"}}}, [{"a": None}, {"a": 1}, {"a\n": 1}, {"b": 1}]),
    ({"propertyNames": {"maxLength": 1}, "properties": {"ab": {}}}, [{"a": 1}, {"ab": 1}, {"bc": 1}]),
    ({"items": {"enum": [1, 2, 3]}, "uniqueItems": True, "maxItems": 2}, [[], [2, 1], [1, 1], [1, 2, 3]]),
    ({"oneOf": [{"type": "string"}, {"type": "null"}], "title": "T", "x-guidance": 1}, ["a", None, 1]),
    ({"type": "object", "properties": {"a": {"$ref": "#"}}}, [{"a": {"a": {}}}, {"a": {"a": 1}}]),
    ({"prefixItems": [{"$defs": {"n": {"const": 1}}}], "items": {"$ref": "#/prefixItems/0/$defs/n"}}, [[2, 1], [2, 2]]),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_means_what_it_does_to_python(pattern):
    for text in PATTERNS[pattern]:
        assert driver().accepts("regex", pattern, text) == bool(re.fullmatch(pattern, text)), text
    for seed in range(3):
        assert re.fullmatch(pattern, driver().sample("regex", pattern, 10, seed).text)


@pytest.mark.parametrize(("schema", "values"), SCHEMAS, ids=str)
def test_a_schema_means_what_it_does_to_jsonschema(schema, values):
    validator = Draft202012Validator(schema)
    for value in values:
        text = value if str(value).startswith("0.9") else json.dumps(value, separators=(",", ":"))
        assert driver().accepts("json_schema", schema, text) == validator.is_valid(json.loads(text)), text
    for seed in range(3):
        validator.validate(json.loads(driver().sample("json_schema", schema, 10, seed).text))


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    kittens: list["Cat"]


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: Annotated[float, Field(gt=0, le=90.5)] | None


PYDANTIC = [
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[str, Field(pattern=r"^[a-z]+-\d+$", min_length=9, max_length=12)],
    tuple[datetime.date, datetime.time, datetime.datetime, datetime.timedelta],
    tuple[uuid.UUID, ipaddress.IPv4Address, ipaddress.IPv6Address, AnyUrl],
    dict[Literal["x", "y"], set[Literal["a", "b"]]],
]


@pytest.mark.parametrize("annotation", PYDANTIC, ids=range(len(PYDANTIC)))
def test_what_pydantic_emits_is_answered_with_what_it_reads(annotation):
    adapter = TypeAdapter(annotation)
    schema = adapter.json_schema()
    for seed in range(6):
        text = driver().sample("json_schema", schema, 90, seed).text
        Draft202012Validator(schema).validate(json.loads(text))
        adapter.validate_json(text)


def test_required_properties_keep_their_order_and_compact_json_has_no_whitespace():
    schema = {"properties": {"z": {}, "a": {}}, "required": ["a", "z"]}
    accepts = partial(driver().accepts, "json_schema", schema, whitespace="compact")
    assert accepts('{"z":1,"a":2}')
    assert not any(map(accepts, ('{"a":2,"z":1}', '{"z": 1,"a":2}', ' {"z":1,"a":2}')))


@pytest.mark.parametrize(
    ("kind", "value", "reason"),
    [
        ("regex", r"(a+)b\1", "back-reference"),
        ("regex", r"(a)?(?(1)b|c)", "conditional"),
        ("regex", r"a(?<=a)", "lookbehind"),
        ("regex", r"((?!ab).)*", "lookahead"),
        ("regex", r"a*+b", "possessive"),
        ("regex", r"(?>a)", "atomic"),
        ("regex", r"a\b", "word boundary"),
        ("regex", r"a$b", "anchor"),
        ("regex", r"(a", "not a valid"),
        ("regex", r"a{99999999999999999999}", "not a valid"),
        ("regex", r"\ud800|[^\s\S]", "matches no text"),
        ("regex", "\ud800", "surrogate"),
        ("regex", 5, "must be text"),
        ("choice", [], "at least one"),
        ("choice", "ab", "list"),
        ("choice", ["a", 1], "list"),
        ("json_schema", "{}", "object or a boolean"),
        ("json_schema", False, "matches no text"),
        ("json_schema", {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "matches no text"),
        ("json_schema", {"maximum": float("nan")}, "not JSON"),
        ("json_schema", {"const": 10**5000}, "not JSON"),
        ("json_schema", {"const": {1}}, "not JSON"),
        ("json_schema", {"const": "\ud800"}, "surrogate"),
        ("json_schema", {"type": "text"}, "type must be"),
        ("json_schema", {"minLength": -1}, "minLength"),
        ("json_schema", {"multipleOf": 0}, "multipleOf"),
        ("json_schema", {"items": 3}, "object or a boolean"),
        ("json_schema", {"minProperties": 2}, "minProperties"),
        ("json_schema", {"pattern": r"(a)\1"}, "pattern.*back-reference"),
        ("json_schema", {"oneOf": [{"type": "integer"}, {"type": "integer"}]}, "matches no text"),
        ("json_schema", {"properties": {"a/b": {"items": {"type": "text"}}}}, "at #/properties/a~1b/items/type: "),
        ("json_schema", {"anyOf": [{"pattern": "ab(?<=b)"}]}, "at #/anyOf/0/pattern: .* at position 2 "),
        ("json_schema", {"patternProperties": {"a)": {}}}, "at #/patternProperties: .* at position 1"),
        ("regex", r"[\b]\\b\b", "at position 7 "),
        ("regex", "ab(c", "at position 2"),
        ("grammar", 'start: A\nA: "a" /b(/', "at line 2, column 8: .* at position 1"),
        ("grammar", "start: /a/ A # b\nA: /b/ )", "line 2, column 8"),
        ("json_schema", {"$ref": "other.json"}, "into this schema"),
        ("json_schema", {"$ref": "#/$defs/gone"}, "nothing"),
        ("json_schema", {"$ref": "#"}, "itself"),
        ("grammar", "start: missing", "missing"),
        ("grammar", 'start: /a+/ "nam" name nam\nname: "b"', 'line 1, column 24: unknown name: "nam"'),
        ("grammar", "start: <[0]>", "special token"),
        ("grammar", "start: %json {}", "%json"),
        ("grammar", "start: /a(?!b)/", "lookahead"),
        ("grammar", 'start: A\nA: "a" A', "contains itself"),
        ("grammar", 'start: start "a"', "no way"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(kind, value, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        driver().guide(kind, value)
    assert refusal.value.param == kind
