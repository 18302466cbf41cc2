"""Every field that OpenAI's SDK declares for completions and chat is honoured, harmless or refused."""

from contextlib import nullcontext

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams

from tests.server.sdk import HI, MODEL, THINKING_TEMPLATE, events, post, serving_sdk, writing
from tests.server.sdk_types import Harmless, Honoured, Refused, check_all_judged, prove

BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit", "ttl": "30m"}}
PARTS = [{"type": "text", "text": "a"} | BREAKPOINT]
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}, "strict": True}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}, {"type": "function", "function": {"name": "g"}}]}
CALL_F = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
STREAM = {"stream": True, "stream_options": {"include_usage": True, "include_obfuscation": True}}
FEW_TOKENS = {"logit_bias": {"64": 100, "65": 100, "66": 100}}
SCHEMA = {"name": "n", "description": "d", "schema": {"enum": [1, 2]}, "strict": True}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}
GRAMMAR = {"type": "grammar", "grammar": {"syntax": "lark", "definition": 'start: "a"'}}
UNSHOWN = {"schema_in_prompt": False, "reasoning_effort": "none"}


def said(role, **fields):
    return {"messages": [{"role": role, "content": PARTS} | fields, *HI]}


def part(kind):
    return said("user", content=[{"type": kind, kind: {}}])


def called(call):
    """The second call and result have no ids, so an id that is changed pairs the results the other way round."""
    calls = [{"id": "1"} | call, {"type": "function", "function": {"name": "g", "arguments": "{}"}}]
    results = [{"role": "tool", "tool_call_id": "1", "content": PARTS}, {"role": "tool", "content": "b"}]
    return {"messages": [*HI, {"role": "assistant", "tool_calls": calls}, *results]}


def allowed(mode, name):
    chosen = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
    return TOOLS | {"tool_choice": {"type": "allowed_tools", "allowed_tools": chosen}}


def custom(**fields):
    return {"tools": [{"type": "custom", "custom": {"name": name} | fields} for name in "fg"]}


def text_parts(path, given):
    return {
        f"{path}.content[text].text": Honoured(given, "other"),
        f"{path}.content[text].prompt_cache_breakpoint.mode": Harmless(given),
        f"{path}.content[text].prompt_cache_breakpoint.ttl": Harmless(given),
    }


CALLED = called({"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}})
CUSTOM_CALLED = called({"type": "custom", "custom": {"name": "f", "input": "a"}})
OLDER_CALL = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": 1}'}}
OLDER = {"messages": [*HI, OLDER_CALL, {"role": "function", "name": "f", "content": "a"}]}
BY_NAME = {"messages": [*CALLED["messages"][:2], *({"role": "function", "name": n, "content": n} for n in "fh")]}
TWO_ASSISTANTS = {"messages": [*HI, *({"role": "assistant", "name": n, "content": "a"} for n in ("Al", "Bo")), *HI]}
CACHE_OPTIONS = {"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}}

SHARED = {
    "model": Refused({"model": "another"}),
    "frequency_penalty": Honoured(FEW_TOKENS | {"frequency_penalty": -2}),
    "presence_penalty": Honoured(FEW_TOKENS | {"presence_penalty": -2}),
    "logit_bias": Honoured(FEW_TOKENS),
    "max_tokens": Honoured({}, 3),
    "n": Honoured({"n": 2}),
    "seed": Honoured({}, 1),
    "stop": Honoured(FEW_TOKENS | {"stop": ["a", "b", "c"]}),
    "stream": Honoured({"stream": True}),
    "stream_options.include_usage": Honoured(STREAM),
    "stream_options.include_obfuscation": Harmless(STREAM),
    "temperature": Honoured({"temperature": 0}),
    "top_p": Honoured({"top_p": 0.01}),
    "user": Harmless({"user": "ada"}),
}
COMPLETIONS = SHARED | {
    "prompt": Honoured({}, "Ho"),
    "best_of": Refused({"best_of": 2}),
    "echo": Honoured({"echo": True}),
    "logprobs": Honoured({"logprobs": 1}),
    "suffix": Refused({"suffix": "a"}),
}
CHAT = SHARED | {
    **text_parts("messages[system]", said("system")),
    **text_parts("messages[developer]", said("developer")),
    **text_parts("messages[user]", said("user")),
    **text_parts("messages[assistant]", said("assistant")),
    **text_parts("messages[tool]", CALLED),
    **{f"messages[{role}].name": Honoured(said(role, name="Ada")) for role in ("system", "developer", "user")},
    **{f"messages[user].content[{kind}]": Refused(part(kind)) for kind in ("image_url", "input_audio", "file")},
    "messages[assistant].name": Honoured(TWO_ASSISTANTS, "Cy"),
    "messages[assistant].audio": Refused(said("assistant", audio={"id": "a"})),
    "messages[assistant].refusal": Honoured(said("assistant", refusal="No.")),
    "messages[assistant].content[refusal].refusal": Honoured(
        said("assistant", content=[{"type": "refusal", "refusal": "No."}]), "Never."
    ),
    "messages[assistant].function_call.name": Honoured(OLDER, "g"),
    "messages[assistant].function_call.arguments": Honoured(OLDER, "{}"),
    "messages[assistant].tool_calls[function].id": Honoured(CALLED, "2"),
    "messages[assistant].tool_calls[function].function.name": Honoured(CALLED, "h"),
    "messages[assistant].tool_calls[function].function.arguments": Honoured(CALLED, "{}"),
    "messages[assistant].tool_calls[custom].id": Honoured(CUSTOM_CALLED, "2"),
    "messages[assistant].tool_calls[custom].custom.name": Honoured(CUSTOM_CALLED, "h"),
    "messages[assistant].tool_calls[custom].custom.input": Honoured(CUSTOM_CALLED, "b"),
    "messages[tool].tool_call_id": Honoured(CALLED, "2"),
    "messages[function].name": Honoured(BY_NAME, "g"),
    "messages[function].content": Honoured(OLDER, "b"),
    "max_completion_tokens": Honoured({"max_tokens": None, "max_completion_tokens": 2}, 3),
    "logprobs": Honoured({"logprobs": True}),
    "top_logprobs": Honoured({"logprobs": True, "top_logprobs": 2}),
    "reasoning_effort": Honoured({"reasoning_effort": "none"}),
    "response_format[text]": Harmless({"response_format": {"type": "text"}}),
    "response_format[json_object]": Honoured({"response_format": {"type": "json_object"}}),
    "response_format[json_schema].json_schema.name": Honoured(FORMAT),
    "response_format[json_schema].json_schema.description": Honoured(FORMAT),
    "response_format[json_schema].json_schema.schema": Honoured(FORMAT | UNSHOWN, {"const": 3}),
    "response_format[json_schema].json_schema.strict": Harmless(FORMAT),  # it is always enforced
    "tools[function].function.name": Honoured(TOOLS, "h"),
    "tools[function].function.description": Honoured(TOOLS),
    "tools[function].function.parameters": Honoured(TOOLS),
    "tools[function].function.strict": Honoured(TOOLS),
    "tools[custom].custom.name": Honoured(custom(), "h"),
    "tools[custom].custom.description": Honoured(custom(description="d")),
    "tools[custom].custom.format[text]": Harmless(custom(format={"type": "text"})),
    "tools[custom].custom.format[grammar].grammar.definition": Honoured(custom(format=GRAMMAR), 'start: "b"'),
    "tools[custom].custom.format[grammar].grammar.syntax": Honoured(custom(format=GRAMMAR), "regex"),
    "tool_choice": Honoured(TOOLS | {"tool_choice": "none", "writes": CALL_F, "max_tokens": 60}),
    "tool_choice[function].function.name": Honoured(
        TOOLS | {"tool_choice": {"type": "function", "function": {"name": "f"}}, "max_tokens": 60}, "g"
    ),
    "tool_choice[custom].custom.name": Honoured(
        custom() | {"tool_choice": {"type": "custom", "custom": {"name": "f"}}, "max_tokens": 60}, "g"
    ),
    "tool_choice[allowed_tools].allowed_tools.mode": Honoured(allowed("required", "f") | {"writes": "Hi"}, "auto"),
    "tool_choice[allowed_tools].allowed_tools.tools": Honoured(
        allowed("required", "f") | {"max_tokens": 60}, [{"type": "function", "function": {"name": "g"}}]
    ),
    "parallel_tool_calls": Honoured(TOOLS | {"parallel_tool_calls": False, "writes": CALL_F * 2, "max_tokens": 120}),
    "audio": Refused({"audio": {"format": "wav", "voice": "ash"}}),
    "modalities": Refused({"modalities": ["text", "audio"]}),
    "functions": Refused({"functions": [{"name": "f"}]}),
    "function_call": Refused({"function_call": "auto"}),
    "moderation": Refused({"moderation": {"model": "m"}}),
    "web_search_options": Refused({"web_search_options": {}}),
    "metadata": Harmless({"metadata": {"a": "b"}}),
    "prediction[content]": Harmless({"prediction": {"type": "content", "content": PARTS}}, inside=True),
    "prompt_cache_key": Harmless({"prompt_cache_key": "a"}),
    "prompt_cache_options.mode": Harmless(CACHE_OPTIONS),
    "prompt_cache_options.ttl": Harmless(CACHE_OPTIONS),
    "prompt_cache_retention": Harmless({"prompt_cache_retention": "24h"}),
    "safety_identifier": Harmless({"safety_identifier": "a"}),
    "service_tier": Harmless({"service_tier": "flex"}),
    "store": Harmless({"store": True}),
    "verbosity": Harmless({"verbosity": "low"}),
}
BODY = {"model": MODEL, "seed": 0, "max_tokens": 12, "return_token_ids": True}


@pytest.fixture(scope="module")
def observe(tiny_llama):
    def observe(given):
        """`writes` is no field, but what the model is made to write."""
        body = {name: value for name, value in given.items() if name != "writes"}
        if body.get("stream"):
            chunks = events(served, body)
            tokens = [token for chunk in chunks for choice in chunk["choices"] for token in choice.get("token_ids", ())]
            return 200, (tokens, sorted(chunks[-1]))
        with writing(served, given["writes"]) if "writes" in given else nullcontext():
            response = post(served, body)
        answer = response.json()
        if response.is_error:
            return response.status_code, answer["error"]["message"]
        for choice in answer["choices"]:
            for call in choice.get("message", {}).get("tool_calls", ()):
                del call["id"]
        return 200, (answer.get("prompt_token_ids"), answer["choices"])

    with serving_sdk(tiny_llama, chat_template=THINKING_TEMPLATE) as served:
        yield observe


def test_every_field_of_the_sdk_has_a_verdict():
    check_all_judged(CompletionParams, COMPLETIONS)
    check_all_judged(ChatParams, CHAT)


def test_a_field_without_a_verdict_is_found():
    with pytest.raises(AssertionError, match=r"messages\[user\]\.name"):
        check_all_judged(ChatParams, {path: each for path, each in CHAT.items() if path != "messages[user].name"})


@pytest.mark.parametrize("path", COMPLETIONS)
def test_a_completion_s_field_does_what_its_verdict_says(observe, path):
    prove(path, COMPLETIONS[path], BODY | {"prompt": "Hi"}, observe)


@pytest.mark.parametrize("path", CHAT)
def test_a_chat_s_field_does_what_its_verdict_says(observe, path):
    prove(path, CHAT[path], BODY | {"messages": HI}, observe)
