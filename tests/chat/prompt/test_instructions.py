"""The model reads the schema that its answer must fit."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.chat.scripted import model, tool
from tokenloom.chat.prompt.outline import outline
from tokenloom.errors import RequestError


class Contact(BaseModel):
    name: str
    city: str | None = Field(None, description="Where they live, such as Zürich.\nNull if not stated")


SCHEMA = Contact.model_json_schema()
SHOWN = """Answer with a JSON object (Contact):
- "name" (string)
- "city" (string or null): Where they live, such as Zürich. Null if not stated"""
ASKED = [{"role": "system", "content": "Extract."}, {"role": "user", "content": "Kenji called."}]


def prompt_of(template, messages=ASKED, schema=SCHEMA, **conversation):
    served = model(template, "special")
    return served.vocabulary.decode(
        served.turn(messages, {"json_schema": schema}, **conversation).request.prompt.tokens
    )


@pytest.mark.parametrize("template", ["qwen3", "gemma", "gemma4_v5", "gptoss", "llama3_1", "mistral", "smolvlm"])
def test_the_schema_is_shown_once_and_a_later_turn_begins_as_the_one_before(template):
    messages = [*ASKED, {"role": "assistant", "content": "Who?"}, {"role": "user", "content": "Kenji Sato."}]
    prompt, plain = prompt_of(template, messages), prompt_of(template, messages, None)
    assert prompt.count(SHOWN) == 1
    assert prompt.partition("Extract.")[0] == plain.partition("Extract.")[0]
    assert prompt.partition("Kenji called.")[0] == prompt_of(template).partition("Kenji called.")[0]
    assert prompt_of(template, messages, schema_in_prompt=False) == plain


@pytest.mark.parametrize("pasted", [json.dumps(SCHEMA, ensure_ascii=False), json.dumps(SCHEMA, indent=2), str(SCHEMA)])
@pytest.mark.parametrize("sent", [SCHEMA, openai.pydantic_function_tool(Contact)["function"]["parameters"]])
def test_a_schema_that_the_caller_pasted_in_is_not_shown_again(pasted, sent):
    messages = [{"role": "system", "content": f"Use this:\n{pasted}"}, ASKED[1]]
    assert prompt_of("qwen3", messages, sent) == prompt_of("qwen3", messages, None)


def test_naming_the_properties_is_not_pasting_the_schema():
    assert SHOWN in prompt_of("qwen3", [{"role": "user", "content": 'Give {"name", "city"}, of type string or null.'}])


@pytest.mark.parametrize("schema", [{"type": "object"}, {}, True])
def test_a_request_for_any_json_leaves_the_prompt_alone(schema):
    assert prompt_of("qwen3", schema=schema) == prompt_of("qwen3", schema=None)


def test_the_schema_comes_before_an_answer_that_is_continued_and_needs_no_user():
    prompt = prompt_of("qwen2_5", [ASKED[0], {"role": "assistant", "content": "Here: "}], continue_final_message=True)
    assert SHOWN in prompt and prompt.endswith("Here: ")


def test_a_marker_in_a_schema_is_text():
    served, schema = model("qwen2_5", "special"), {"type": "string", "description": "<think>"}
    tokens = served.turn(ASKED, {"json_schema": schema}).request.prompt.tokens
    assert "<think>" in served.vocabulary.decode(tokens)
    assert served.tokenizer.convert_tokens_to_ids("<think>") not in tokens


def test_a_forced_call_is_shown_its_function_only_by_a_template_that_cannot_show_tools():
    tools = [tool("first", {"port": {"type": "integer"}}), tool("second")]
    named = {"type": "function", "function": {"name": "first"}}
    prompt = prompt_of("phi3", schema=None, tools=tools, tool_choice=named)
    assert json.dumps(tools[0]["function"]) in prompt and "second" not in prompt
    prompt = prompt_of("phi3", schema=None, tools=tools, tool_choice="required")
    assert all(json.dumps(each["function"]) in prompt for each in tools)
    served = model("qwen2_5", "special")
    assert prompt_of("qwen2_5", tools=tools, tool_choice=named) == served.render(
        ASKED, tools, add_generation_prompt=True
    )


class Cat(BaseModel):
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    """A good one."""

    friend: "Dog | None" = None


class Home(BaseModel):
    pets: list[Cat | Dog] = Field(description="All of them")
    guests: dict[str, Cat]
    heating: Literal["gas", "none"]


def test_nested_shared_and_recursive_parts_are_each_told_once():
    assert outline(Home.model_json_schema()).splitlines() == [
        "object (Home):",
        '- "pets" (array of one of these): All of them',
        "  - object: Cat",
        '    - "lives" (integer, optional): {"default": 9, "maximum": 9, "minimum": 1}',
        "  - object: Dog. A good one.",
        '    - "friend" (like "Dog" or null)',
        '- "guests" (object)',
        '  - any other name (like "Cat")',
        '- "heating" ("gas" or "none")',
    ]


def test_a_schema_that_no_list_can_tell_is_shown_as_it_is():
    schema = {"type": "array", "prefixItems": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"description": "An age"}}}
    assert json.dumps(schema) in prompt_of("qwen3", schema=schema)


def test_a_schema_too_deep_to_show_is_refused_by_its_own_name():
    with pytest.raises(RequestError, match=r"json_schema: .*too deep"):
        prompt_of("qwen3", schema={"const": json.loads("[" * 200 + "]" * 200)})
