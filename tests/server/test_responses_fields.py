"""Each field that OpenAI's SDK declares for a response is honoured, cannot change the answer, or is refused by name."""

import pytest
from openai.types.beta import response_create_params as beta_params
from openai.types.responses import InputTokenCountParams, ResponseCreateParams

from tests.server.judging import CALL, CITY, Hint, judge, observing
from tests.server.sdk import HI, MODEL
from tests.server.sdk_types import Harmless, Honoured, Refused, check_all_judged, prove

BODY = {"model": MODEL, "input": "Hi", "max_output_tokens": 200}
ID, DONE = Harmless("id_1"), Harmless("completed")
CALLER = Hint({"type": "program", "caller_id": "a"})
AGENT = Refused({"agent_name": "a"})
MESSAGE = {"type": "message", "role": "user", "content": "a"}
TEXT = {"type": "input_text", "text": "a"}
THOUGHT = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
ASKED = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
ANSWERED = {"type": "function_call_output", "call_id": "c", "output": "done"}
SEARCHED = {"type": "tool_search_call", "call_id": "c", "arguments": {}}
F, G = ({"type": "function", "name": name} for name in "fg")
FOUND = {"type": "tool_search_output", "call_id": "c", "tools": [F]}
CUSTOM = {"type": "custom", "name": "f"}
SEARCH = {"type": "tool_search", "execution": "client"}
FORMAT = {"type": "json_schema", "schema": {"const": 1}}
MEDIA = ["input_image", "input_file", "input_audio"]
HOSTED_CALLS = ["code_interpreter", "file_search", "image_generation", "mcp", "web_search"]
BUILT_IN_CALLS = ["apply_patch", "clock", "computer", "local_shell", "shell"]
OTHER_ITEMS = ["compaction", "compaction_trigger", "current_time_reminder", "reasoning_deadline", "agent_message"]
OTHER_ITEMS += ["mcp_approval_request", "mcp_approval_response", "mcp_list_tools", "program", "program_output"]
OTHER_ITEMS += [
    f"{tool}_call{end}" for tool in ("video_metadata", "video_read", "multi_agent") for end in ("", "_output")
]
HOSTED_TOOLS = ["clock", "code_interpreter", "file_search", "image_generation", "mcp", "programmatic_tool_calling"]
HOSTED_TOOLS += ["web_search", "web_search_2025_08_26", "web_search_preview", "web_search_preview_2025_03_11"]
# The client runs these, but only OpenAI's own models know what they take.
TRAINED_TOOLS = ["apply_patch", "computer", "computer_use_preview", "local_shell", "shell", "video_read"]
FORCED = ["apply_patch", "code_interpreter", "computer", "computer_use", "computer_use_preview", "file_search", "mcp"]
FORCED += ["image_generation", "programmatic_tool_calling", "shell", "web_search_preview"]
FORCED += ["web_search_preview_2025_03_11"]
# Places that one model of ours reads.
SAME = {
    r"^input\[(additional_tools|tool_search_output)\]\.tools(?=\[)": "tools",
    r"^tools\[namespace\]\.tools(?=\[)": "tools",
    r"^input\[custom_tool_call_output\]": "input[function_call_output]",
    r"^input\[custom_tool_call\](?=\.(?!input))": "input[function_call]",
    r"^input\[function_call_output\]\.output\[input_text\]": "input[message].content[input_text]",
    r"^input\[message\]\.content\[output_text\]": "input[message].content[input_text]",
    r"^tools\[custom\](?=\.(name|allowed_callers|async|defer_loading))": "tools[function]",
    r"^input\[(?!configuration_update)\w+\]\.agent": "input[message].agent",
}


def items(*given):
    return {"input": [*HI, *given, *HI]}


def said(part):
    return items(MESSAGE | {"content": [part]})


def tools(*given):
    return {"tools": list(given)}


def under(name, **more):
    return lambda value: {name: value} | more


def formatted(form):
    return {"text": {"format": form}, "reasoning": {"effort": "none"}, "script": "{}"}


def chosen(choice, *given):
    return {"tool_choice": choice, "script": CALL, "reasoning": {"effort": "none"}} | tools(*given)


def custom_call(form):
    script = '<tool_call>{"name": "f", "arguments": {"input": "b"}}</tool_call>'
    return tools(CUSTOM | {"format": form}) | {"script": script}


def built_in(tool, call, output):
    return items(
        {"type": f"{tool}_call", "call_id": "c"} | call, {"type": f"{tool}_call_output", "call_id": "c"} | output
    )


VERDICTS = {
    **judge(
        "",
        dict,
        {"script": "Hello"},
        model=Refused("other"),
        instructions=Honoured("Be brief."),
        max_output_tokens=Honoured(2, 3),
        stream=Honoured(True),
        store=Honoured(False),
        metadata=Honoured({"a": "b"}),
        include=Honoured(["message.output_text.logprobs"]),
        top_logprobs=Honoured(1, 2),
        previous_response_id=Refused("resp_1", "not found"),
        access_programs=Hint({"cyber": "standard"}),
        background_options=Hint({"completion_window": "soonest"}),
        image=Hint({"context_compression": "auto"}),
        storage_routing=Hint({"routing_key": "a"}),
        stream_options=Hint({"include_obfuscation": False}),
        max_tool_calls=Harmless(1),  # of hosted tools
        prompt_cache_key=Harmless("a"),
        prompt_cache_retention=Harmless("24h"),
        safety_identifier=Harmless("a"),
        service_tier=Harmless("flex"),
        user=Harmless("a"),
        betas=Harmless(["a"]),
        background=Refused(True),
        context_management=Refused([{"type": "compaction"}]),
        conversation=Refused("conv_1"),
        moderation=Refused({"model": "a"}),
        multi_agent=Refused({"enabled": True}),
        personality=Refused("friendly"),
        prompt=Refused({"id": "a"}),
        truncation=Refused("auto"),
    ),
    **judge("", dict, {"script": None, "max_output_tokens": 8}, temperature=Honoured(0, 2), top_p=Honoured(0.01, 1)),
    "parallel_tool_calls": Honoured(tools(F) | {"parallel_tool_calls": False, "script": 2 * CALL}),
    **judge(
        "prompt_cache_options",
        under("prompt_cache_options"),
        {},
        comparison_response_id=Harmless("a"),
        mode=Harmless("explicit"),
        ttl=Harmless("12h"),
        prewarm=Refused(True),
    ),
    **judge(
        "reasoning",
        under("reasoning", **items(THOUGHT, MESSAGE | {"role": "assistant"})),
        {},
        effort=Honoured("low"),
        context=Honoured("current_turn", "all_turns"),
        summary=Harmless("auto"),
        generate_summary=Harmless("auto"),
        mode=Refused("pro"),
        experimental=Refused({"persistent": {"deadline": "24h"}}),
    ),
    "text.verbosity": Harmless({"text": {"verbosity": "low"}}),
    "text.format[text]": Harmless(formatted({"type": "text"})),
    "text.format[json_object]": Honoured(formatted({"type": "json_object"}) | {"script": "a", "max_output_tokens": 4}),
    **judge(
        "text.format[json_schema]",
        formatted,
        FORMAT,
        schema=Honoured({"const": 1}, {"const": 2}),
        name=Honoured("a"),
        description=Honoured("a"),
        strict=Harmless(True),  # a schema is always enforced
    ),
    # Items
    **judge(
        "input[message]",
        lambda message: {"input": [message, *HI]},
        MESSAGE,
        role=Honoured("user", "system"),
        content=Honoured("a", "b"),
        id=ID,
        status=DONE,
        phase=Harmless("commentary"),
        agent=AGENT,
    ),
    **judge(
        "input[message].content[input_text]",
        said,
        TEXT,
        text=Honoured("a", "b"),
        prompt_cache_breakpoint=Hint({"mode": "explicit"}),
        annotations=Hint([{"type": "url_citation"}]),
        logprobs=Hint([{"token": "a"}]),
    ),
    "input[message].content[refusal].refusal": Honoured(said({"type": "refusal", "refusal": "No."}), "Never."),
    **{f"input[message].content[{kind}]": Refused(said({"type": kind})) for kind in [*MEDIA, "input_video_reference"]},
    **judge(
        "input[reasoning]",
        lambda thought: items(thought, MESSAGE | {"role": "assistant"}),
        {"type": "reasoning"},
        id=ID,
        status=DONE,
        encrypted_content=Harmless("a"),
    ),
    **{
        f"input[reasoning].{field}[{kind}].text": Honoured(
            items({"type": "reasoning", field: [{"type": kind, "text": "a"}]}), "b"
        )
        for field, kind in [("content", "reasoning_text"), ("summary", "summary_text")]
    },
    **judge(
        "input[function_call]",
        lambda call: items(call, ANSWERED),
        ASKED,
        call_id=Refused("other", "No tool call found"),  # one that pairs with no output
        name=Honoured("f", "g"),
        namespace=Honoured("a"),
        arguments=Honoured('{"a": 1}', "{}"),
        id=ID,
        status=DONE,
        caller=CALLER,
        **{"async": Refused(True)},
    ),
    "input[custom_tool_call].input": Honoured(
        items({"type": "custom_tool_call", "call_id": "c", "name": "f", "input": "a"}, ANSWERED), "b"
    ),
    **judge(
        "input[function_call_output]",
        lambda output: items(ASKED, output),
        ANSWERED,
        call_id=Refused("other"),
        output=Honoured("a", "b"),
        status=Honoured("incomplete", "completed"),
        id=ID,
        caller=CALLER,
    ),
    **judge(
        "input[function_call_output]",
        items,
        {"type": "function_call_output", "name": "f", "output": "a"},
        name=Honoured("f", "g"),
        namespace=Honoured("a"),
    ),
    **{
        f"input[function_call_output].output[{kind}]": Honoured(
            items(ASKED, ANSWERED | {"output": [{"type": kind}]}), inside=True
        )
        for kind in MEDIA
    },
    **judge(
        "input[tool_search_call]",
        lambda call: items(call, FOUND),
        SEARCHED,
        call_id=Refused("other", "No tool call found"),
        arguments=Honoured({"query": "a"}),
        execution=Harmless("client"),
        id=ID,
        status=DONE,
    ),
    **judge(
        "input[tool_search_output]",
        lambda output: items(SEARCHED, output),
        FOUND,
        call_id=Refused("other"),
        tools=Honoured([F], [G]),
        execution=Harmless("client"),
        id=ID,
        status=DONE,
    ),
    **judge(
        "input[additional_tools]",
        items,
        {"type": "additional_tools", "tools": [F]},
        tools=Honoured([F], [G]),
        role=Harmless("developer"),
        id=ID,
    ),
    **judge(
        "input[configuration_update]",
        items,
        {"type": "configuration_update"},
        id=ID,
        agent=AGENT,
        text=Refused({"format": FORMAT}),
        tools=Refused({"replace": []}),
    ),
    **judge(
        "input[configuration_update].reasoning",
        lambda reasoning: items({"type": "configuration_update", "reasoning": reasoning}),
        {},
        effort=Honoured("low"),
        experimental=Refused({"persistent": {}}),
    ),
    "input[item_reference].id": Refused(items({"type": "item_reference", "id": "msg_1"}), "not found"),
    # The model is shown whatever fields these have.
    **{
        f"input[{tool}_call]": Honoured(items(call | {"status": "failed"}), call | {"status": "completed"}, inside=True)
        for tool in HOSTED_CALLS
        for call in [{"type": f"{tool}_call", "id": "c"}]
    },
    **{
        f"input[{tool}_{kind}]": Honoured(body, body["input"][at] | {"any": "b"}, inside=True)
        for tool in BUILT_IN_CALLS
        for body in [built_in(tool, {"any": "a"}, {"any": "a"})]
        for at, kind in [(1, "call"), (2, "call_output")]
    },
    **{f"input[{kind}]": Refused(items({"type": kind})) for kind in OTHER_ITEMS},
    # Tools
    **judge(
        "tools[function]",
        lambda tool: tools(tool, SEARCH),
        F,
        name=Honoured("f", "g"),
        description=Honoured("a"),
        parameters=Honoured(CITY),
        output_schema=Honoured(CITY),
        strict=Honoured(True),
        defer_loading=Honoured(True),
        allowed_callers=Refused(["programmatic"]),
        **{"async": Refused(True)},
    ),
    "tools[custom].description": Honoured(tools(CUSTOM | {"description": "a"})),
    "tools[custom].format[text]": Harmless(custom_call({"type": "text"})),
    **judge(
        "tools[custom].format[grammar]",
        custom_call,
        {"type": "grammar", "syntax": "regex", "definition": 'start: "a"'},
        definition=Honoured("a", "b"),
        syntax=Honoured("lark", "regex"),
    ),
    **judge(
        "tools[namespace]",
        tools,
        {"type": "namespace", "name": "a", "tools": [F]},
        name=Honoured("a", "b"),
        description=Honoured("a"),
        tools=Honoured([F], [G]),
    ),
    **judge(
        "tools[tool_search]",
        tools,
        SEARCH,
        execution=Honoured("client", "server"),
        description=Honoured("a"),
        parameters=Honoured(CITY),
    ),
    # The answer warns that the model was not shown it.
    **{f"tools[{kind}]": Honoured(tools({"type": kind}), inside=True) for kind in HOSTED_TOOLS},
    **{f"tools[{kind}]": Refused(tools({"type": kind})) for kind in TRAINED_TOOLS},
    "tool_choice[function].name": Honoured(chosen(dict(F), F, G), "g"),
    "tool_choice[custom].name": Honoured(
        chosen(
            CUSTOM,
            *(
                CUSTOM | {"name": name, "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
                for name in "fg"
            ),
        ),
        "g",
    ),
    **judge(
        "tool_choice[allowed_tools]",
        lambda choice: chosen(choice, F, G) | {"script": "", "parallel_tool_calls": False},
        {"type": "allowed_tools", "mode": "required", "tools": [F]},
        mode=Honoured("required", "auto"),
        tools=Honoured([F], [G]),
    ),
    **{f"tool_choice[{kind}]": Refused(chosen({"type": kind}, F)) for kind in FORCED},
}


def gist(response):
    output = [{name: value for name, value in item.items() if not name.endswith("id")} for item in response["output"]]
    return output, [response.get(name) for name in ("status", "warnings", "metadata", "store")]


@pytest.fixture(scope="module")
def observe(tiny_llama, tmp_path_factory):
    with observing(tiny_llama, tmp_path_factory.mktemp("responses"), "/v1/responses", gist) as observe:
        yield observe


def test_every_field_of_the_sdk_has_a_verdict():
    check_all_judged(ResponseCreateParams | beta_params.ResponseCreateParams | InputTokenCountParams, VERDICTS, SAME)


@pytest.mark.parametrize("path", VERDICTS)
def test_the_server_does_as_the_verdict_says(observe, path):
    prove(path, VERDICTS[path], BODY, observe)
