"""How much of a tool's schema is enforced, and who shares what was compiled."""

import pytest
from jsonschema import Draft202012Validator

from tests.chat.scripted import model, tool
from tests.chat.test_custom_tools import EDITS, custom
from tests.chat.test_formats import assistant, parsed, written_by
from tests.constraints.guided import driver
from tokenloom.constraints import limits
from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint

UNIT = {"enum": ["C", "F"]}
FAULTY = [
    ({"type": "string", "enum": []}, "5"),
    ({"enum": []}, "warm"),
    ({"type": "integer", "enum": ["1", "2"]}, 1),
    ({"type": "number", "minimum": 1e300}, 1.5),
    ({"type": "string", "minLength": 20000}, "a"),
    ({"type": "string", "pattern": r"(a)\1"}, "aa"),
    ({"$ref": "other.json"}, [1]),
]


def leave_no_time(patch):
    patch.setattr(limits, "COMPILE_SECONDS", -1)
    patch.setattr(limits.CompileClock, "_GRACE", -1)


def warnings_of(turn):
    return turn.request.compiled.guide(1000, frozenset()).warnings


@pytest.mark.parametrize(("faulty", "value"), FAULTY)
@pytest.mark.parametrize("template", ["qwen3", "nemotron_3_nano"])
def test_beside_a_property_that_cannot_be_enforced_the_rest_is_and_the_answer_says_so(template, faulty, value):
    served, tools = model(template, "special"), [tool("f", {"unit": UNIT, "x": faulty}, ["unit", "x"])]
    turn = served.turn(tools=tools, tool_choice="required", fields={"finish_match": True})
    [warning] = warnings_of(turn)
    assert "tool f" in warning and "#/properties/x" in warning

    def answer(arguments):
        text = written_by(template, "special", assistant([("f", arguments)], reasoning_content="Hm."))
        return parsed(served.wanting(turn, text, 200))[0][1]

    assert answer({"x": value, "unit": "F"}) == {"x": value, "unit": "F"}
    rest = Draft202012Validator({"properties": {"unit": UNIT}, "required": ["unit", "x"]})
    for wrong in ({}, {"unit": "K", "x": value}):
        rest.validate(answer(wrong))
    with pytest.raises(RequestError, match="f is strict"):
        served.turn(tools=[tool("f", {"unit": UNIT, "x": faulty}, ["unit", "x"], strict=True)])


def test_only_the_innermost_faults_are_left_out():
    inner = {"properties": {"next": {"$ref": "#/$defs/a"}, "unit": UNIT, "x": {"enum": []}}, "required": ["unit", "x"]}
    properties = {
        "a": {"$ref": "#/$defs/a"},
        "never": {"enum": []},
        "b": {"items": {"type": "string", "minLength": 1e5}},
    }
    parameters = {"properties": properties, "required": ["a", "b"], "$defs": {"a": inner | {"type": "object"}}}
    warnings = warnings_of(model("qwen3", "bytes").turn(tools=[tool("f", parameters=parameters), tool("g")]))
    assert [each.split()[10] for each in warnings] == ["#/$defs/a/properties/x:", "#/properties/b/items:"]


@pytest.mark.parametrize("parameters", [{"required": ["a"], "maxProperties": 0}, {"default": float("nan")}])
def test_a_schema_of_which_nothing_would_be_left_is_refused(parameters):
    with pytest.raises(RequestError, match=r"^tools: .* of f "):
        model("qwen3", "bytes").turn(tools=[tool("f", parameters=parameters)])


@pytest.mark.parametrize("x", [{}, {"enum": []}])
def test_a_schema_that_runs_out_of_time_is_refused_and_enforced_the_next_time(monkeypatch, x):
    served, tools = model("qwen3", "bytes"), [tool("f", {"late": UNIT, "x": x}, ["late", "x"])]
    with monkeypatch.context() as patch, pytest.raises(RequestError, match=r"schema of f .* takes longer"):
        leave_no_time(patch)
        served.turn(tools=tools)
    turn = served.turn(tools=tools, tool_choice={"type": "function", "function": {"name": "f"}})
    text = written_by("qwen3", "bytes", assistant([("f", {"late": "K", "x": 1})], reasoning_content="Hm."))
    assert parsed(served.wanting(turn, text))[0][1]["late"] in UNIT["enum"]


@pytest.mark.parametrize("scope", [{"tenant": "b"}, {"tenant": "a", "cache_salt": "s"}])
@pytest.mark.parametrize("given", [tool("f", {"private": UNIT}), custom("lark", EDITS), {"const": "private"}])
def test_what_one_scope_has_compiled_is_compiled_anew_for_another(monkeypatch, given, scope):
    def compile_for(fields, *others):
        asked = {"tools": [given, *others]} if "type" in given else {}
        turn = served.turn(**asked, fields=fields | ({} if asked else {"json_schema": given}))
        return turn.request.compiled.guide(100, frozenset())

    served = model("qwen3", "bytes")
    compile_for({"tenant": "a"}, tool("g"))
    leave_no_time(monkeypatch)  # so that only what is cached can be served
    compile_for({"tenant": "a"})
    with pytest.raises(RequestError, match="takes longer"):
        compile_for(scope)


def test_the_layout_of_one_scope_s_answers_is_never_drafted_for_another():
    def guide(scope):
        constraint = Constraint("json_schema", {"type": "array", "items": {"const": "layout"}}, cache_scope=scope)
        return driver().compiler.compile(constraint, budget=99, finish_match=True, end_tokens=frozenset())

    before, tokens = guide("b").draft(8), driver().vocabulary.encode('[\n  "layout"\n]')
    for learner in (guide("a"), guide("a")):
        for token in tokens:
            learner.advance(token)
    assert guide("a").draft(8) == tokens
    assert guide("b").draft(8) == before != tokens
