"""Each field that Anthropic's SDK declares is honoured, cannot change the answer, or is refused by name."""

import pytest
from anthropic.types import MessageCountTokensParams, MessageCreateParams
from anthropic.types import beta as beta_types

from tests.server.judging import CALL, CITY, Hint, judge, observing
from tests.server.sdk import HI, MODEL
from tests.server.sdk_types import Harmless, Honoured, Refused, check_all_judged, prove

BODY = {"model": MODEL, "max_tokens": 200, "messages": HI}
CACHED = Hint({"type": "ephemeral"})
CALLER = Hint({"type": "code_execution_20250825", "tool_id": "t"})
TEXT = {"type": "text", "text": "a"}
PICTURE = {"type": "image", "source": {"type": "url", "url": "u"}}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "a"}}
FOUND = {"type": "search_result", "title": "a", "source": "b", "content": [TEXT]}
USE = {"type": "tool_use", "id": "t", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "t", "content": "done"}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
F, G = ({"type": "custom", "name": name, "input_schema": {"type": "object"}} for name in "fg")
NAMED = {"type": "tool_reference", "name": "f"}
THINKS = {"script": "<think>Hm, so.</think>"}
USER, ASSISTANT, SYSTEM = (f"messages[{role}].content" for role in ("user", "assistant", "system"))
IN_RESULT = f"{USER}[tool_result].content"
EDIT = "context_management.edits"
HOSTED_RESULTS = ["web_search", "web_fetch", "advisor", "code_execution", "bash_code_execution", "tool_search"]
HOSTED_RESULTS += ["text_editor_code_execution"]
HOSTED_TOOLS = {
    "web_search": ["20250305", "20260209", "20260318"],
    "web_fetch": ["20250910", "20260209", "20260309", "20260318"],
    "code_execution": ["20250522", "20250825", "20260120", "20260521"],
    "advisor": ["20260301"],
    "tool_search_tool": ["bm25", "bm25_20251119", "regex", "regex_20251119"],
}
# The client runs these, but only Anthropic's own models know what they take.
TRAINED_TOOLS = {
    "bash": ["20241022", "20250124"],
    "computer": ["20241022", "20250124", "20251124", "toolset_20260801"],
    "text_editor": ["20241022", "20250124", "20250429", "20250728"],
    "browser": ["toolset_20260801"],
    "memory": ["20250818"],
    "wait": ["20261101"],
    "mcp": ["toolset"],
}
# Places that one model of ours reads.
SAME = {
    r"^messages\[system\]\.content\[tool_addition\]\.tool\[tool_definition\]\.definition(?=.)": "tools",
    r"^messages\[assistant\]\.content\[(mcp_)?tool_result\]": f"{USER}[tool_result]",
    r"^messages\[user\]\.content\[mcp_tool_result\]": f"{USER}[tool_result]",
    r"^messages\[assistant\]\.content\[(server|mcp)_tool_use\]": f"{ASSISTANT}[tool_use]",
    rf"(?<=\[assistant\]\.content\[)({'|'.join(HOSTED_RESULTS)})_tool_result": "web_search_tool_result",
    r"^(system|.*\.content)\[text\]": f"{USER}[text]",
    r"^.*\.content\[tool_result\]\.content\[(document|search_result)\](?!\.source\[(base64|url|file))": rf"{USER}[\1]",
    r"^thinking\[adaptive\]\.": "thinking[enabled].",
    r"^tool_choice\[(any|tool)\]\.disable": "tool_choice[auto].disable",
}


def user(*blocks):
    return {"messages": [{"role": "user", "content": [*blocks, TEXT]}]}


def assistant(*blocks):
    return {"messages": [*HI, {"role": "assistant", "content": [*blocks, TEXT]}, *HI]}


def system(message):
    return {"messages": [*HI, {"role": "system", "content": "Now."} | message, *HI], "tools": [F]}


def directive(block):
    return system({"content": [block, TEXT]})


def exchange(use=USE, result=RESULT):
    return {"messages": [*HI, {"role": "assistant", "content": [THOUGHT, use]}, {"role": "user", "content": [result]}]}


def returned(block):
    return exchange(result=RESULT | {"content": [block]}) | {"tools": [F | {"defer_loading": True}]}


def tools(tool):
    return {"tools": [tool]}


def edited(edit):
    """Four turns, each with reasoning and a call."""
    turns = [
        exchange(USE | {"id": n, "input": {"n": n}}, RESULT | {"tool_use_id": n, "content": 50 * n}) for n in "abcd"
    ]
    messages = [message for turn in turns for message in turn["messages"]]
    return {"messages": messages, "context_management": {"edits": [edit]}}


def under(name, **more):
    return lambda value: {name: value} | more


CLEAR_USES = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 1}}
CLEAR_THINKING = {"type": "clear_thinking_20251015"}
USES, THINKING = f"{EDIT}[{CLEAR_USES['type']}]", f"{EDIT}[{CLEAR_THINKING['type']}]"


def amount(path, kind, edit, value, other):
    name = path.rpartition(".")[2]
    given = edited(edit | {name: {"type": kind, "value": value}})
    return {f"{path}[{kind}].value": Honoured(given, other)}


VERDICTS = {
    **judge(
        "",
        dict,
        {"script": "Hello"},
        model=Refused("other"),
        max_tokens=Honoured(2, 3),
        stop_sequences=Honoured(["ll"]),
        stream=Honoured(True),
        system=Honoured("Be brief."),
        cache_control=CACHED,
        metadata=Hint({"user_id": "a"}),
        diagnostics=Hint({"previous_message_id": "a"}),
        billing_policy=Hint({"type": "billing_policy"}),
        fallbacks=Hint([{"model": "other"}]),  # for when a model declines on grounds of policy
        fallback_credit_token=Hint({"token": "a"}),
        inference_geo=Harmless("us"),
        service_tier=Harmless("auto"),
        speed=Harmless("fast"),
        server_timeout_minutes=Harmless(15),
        betas=Harmless(["a"]),
        user_profile_id=Harmless("a"),
        workspace_id=Harmless("a"),
        compaction=Refused({"type": "summarize"}),
        container=Refused("a"),
        mcp_servers=Refused([{"type": "url"}]),
        resumption=Refused({"type": "enabled"}),
        thread=Refused({"type": "create"}),
    ),
    # Messages
    **judge(
        f"{USER}[text]",
        user,
        TEXT,
        text=Honoured("b", "c"),
        cache_control=CACHED,
        citations=Hint([{"type": "char_location", "cited_text": "a"}]),
    ),
    **judge(
        f"{USER}[document]",
        user,
        DOCUMENT,
        title=Honoured("b"),
        context=Honoured("b"),
        cache_control=CACHED,
        citations=Refused({"enabled": True}),
    ),
    **judge(
        f"{USER}[document].source[text]",
        lambda source: user(DOCUMENT | {"source": source}),
        DOCUMENT["source"],
        data=Honoured("b", "c"),
        media_type=Harmless("text/plain"),
    ),
    f"{USER}[document].source[content].content[image]": Refused(
        user(DOCUMENT | {"source": {"type": "content", "content": [PICTURE]}})
    ),
    f"{USER}[document].source[content].content": Honoured(
        user(DOCUMENT | {"source": {"type": "content", "content": [TEXT]}}), "b"
    ),
    **{
        path: verdict
        for kind in ("base64", "url", "file")
        for file in [DOCUMENT | {"source": {"type": kind}}]
        for path, verdict in {
            f"{USER}[document].source[{kind}]": Refused(user(file), "document"),
            f"{IN_RESULT}[document].source[{kind}]": Honoured(returned(file), DOCUMENT["source"], inside=True),
        }.items()
    },
    **judge(
        f"{USER}[search_result]",
        user,
        FOUND,
        title=Honoured("c"),
        source=Honoured("c"),
        content=Honoured([TEXT], []),
        cache_control=CACHED,
        citations=Refused({"enabled": True}),
    ),
    **judge(
        f"{USER}[tool_result]",
        lambda result: exchange(result=result),
        RESULT,
        tool_use_id=Refused("other"),  # one that pairs with no call
        content=Honoured("a"),
        is_error=Honoured(True),
        status=Honoured("failed", "completed"),
        toolset_name=Harmless("a"),
        cache_control=CACHED,
    ),
    f"{IN_RESULT}[image]": Honoured(returned(PICTURE), inside=True),
    f"{IN_RESULT}[browser_state]": Refused(returned({"type": "browser_state"})),
    **judge(
        f"{IN_RESULT}[tool_reference]",
        returned,
        {"type": "tool_reference", "tool_name": "f"},
        tool_name=Honoured("f", "g"),
        cache_control=CACHED,
    ),
    **judge(
        f"{ASSISTANT}[tool_use]",
        exchange,
        USE,
        id=Refused("other", "tool_use"),
        name=Honoured("f", "g"),
        input=Honoured({"a": 1}, {}),
        toolset_name=Honoured("a"),
        server_name=Honoured("a"),
        caller=CALLER,
        cache_control=CACHED,
    ),
    **judge(
        f"{ASSISTANT}[web_search_tool_result]",
        lambda result: assistant(USE | {"type": "server_tool_use"}, result),
        RESULT | {"type": "web_search_tool_result"},
        tool_use_id=Refused("other"),
        content=Honoured({"error_code": "unavailable"}, {}, inside=True),
        caller=CALLER,
        cache_control=CACHED,
    ),
    **judge(
        f"{ASSISTANT}[thinking]",
        assistant,
        THOUGHT | {"thinking": ""},
        thinking=Honoured("a", "b"),
        signature=Honoured("dG9rZW5sb29tSG0u"),
    ),
    f"{ASSISTANT}[redacted_thinking]": Hint(assistant({"type": "redacted_thinking", "data": "a"})),
    f"{USER}[image]": Refused(user(PICTURE)),  # by this model, which cannot see
    f"{ASSISTANT}[fallback]": Hint(assistant({"type": "fallback", "from": {"model": "a"}})),
    **{
        f"{USER}[{kind}]": Refused(user({"type": kind}))
        for kind in [
            "thinking",
            "redacted_thinking",
            "fallback",
            "tool_use",
            "server_tool_use",
            "mcp_tool_use",
        ]
        + [f"{tool}_tool_result" for tool in HOSTED_RESULTS]
    },
    **{f"{ASSISTANT}[{kind}]": Refused(assistant({"type": kind})) for kind in ("image", "document", "search_result")},
    **{
        f"{place}[{kind}]": Refused(wrap({"type": kind}))
        for place, wrap in [(USER, user), (ASSISTANT, assistant)]
        for kind in ("container_upload", "compaction", "mcp_tool_listing", "tool_addition", "tool_removal")
    },
    **judge("messages[system]", system, {}, content=Honoured("a", "b"), clear_at=Honoured("next_user_message")),
    "messages[system].output_config.effort": Honoured(system({"output_config": {"effort": "low"}})),
    f"{SYSTEM}[tool_addition].tool[tool_definition].definition": Honoured(
        directive({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": G}}), F
    ),
    **{
        f"{SYSTEM}[{change}].{field}": verdict
        for change in ("tool_addition", "tool_removal")
        for block in [{"type": change, "tool": NAMED}]
        for field, verdict in {
            "cache_control": Hint(directive(block | {"cache_control": CACHED.given})),
            "tool[tool_reference].name": Honoured(
                directive(block) | {"tools": [F | {"defer_loading": change == "tool_addition"}, G]}, "g"
            ),
            **{
                f"tool[{kind}]": Refused(directive(block | {"tool": {"type": kind}}), "tool")
                for kind in ("mcp_tool_reference", "mcp_toolset_reference")
            },
        }.items()
    },
    # Tools
    **judge(
        "tools[custom]",
        tools,
        F,
        name=Honoured("f", "g"),
        description=Honoured("a"),
        input_schema=Honoured(CITY, {"type": "object"}, inside=True),
        input_examples=Honoured([{"a": 1}]),
        strict=Honoured(True),
        defer_loading=Honoured(True),
        allowed_callers=Refused(["code_execution_20250825"]),
        eager_input_streaming=Harmless(True),
        cache_control=CACHED,
    ),
    **{
        # The answer warns that the model was not shown it.
        f"tools[{name}_{version}]": Honoured(tools({"type": f"{name}_{version}", "name": name}), inside=True)
        for name, versions in HOSTED_TOOLS.items()
        for version in versions
    },
    **{
        f"tools[{name}_{version}]": Refused(tools({"type": f"{name}_{version}"}))
        for name, versions in TRAINED_TOOLS.items()
        for version in versions
    },
    "tool_choice[none]": Honoured({"tools": [F], "tool_choice": {"type": "none"}, "script": CALL}),
    "tool_choice[any]": Honoured({"tools": [F], "tool_choice": {"type": "any"}, "max_tokens": 60}),
    "tool_choice[tool].name": Honoured(
        {"tools": [F, G], "tool_choice": {"type": "tool", "name": "f"}, "script": CALL}, "g"
    ),
    "tool_choice[auto].disable_parallel_tool_use": Honoured(
        {"tools": [F], "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}, "script": 2 * CALL}
    ),
    # Reasoning and output
    **{
        f"thinking[{kind}]": Honoured({"thinking": {"type": kind}})
        for kind in ("adaptive", "disabled", "between_tools")
    },
    **judge(
        "thinking[enabled]",
        under("thinking", **THINKS),
        {"type": "enabled"},
        budget_tokens=Honoured(2),
        display=Honoured("omitted"),
        block_binding=Hint({"prefix_mismatch_behavior": "error"}),
    ),
    **judge(
        "output_config",
        under("output_config"),
        {},
        effort=Honoured("low"),
        task_budget=Refused({"type": "tokens", "total": 9}),
    ),
    "output_config.format[json_schema].schema": Honoured(
        {
            "output_config": {"format": {"type": "json_schema", "schema": {"const": 1}}},
            "thinking": {"type": "disabled"},
        },
        {"const": 2},
    ),
    # Context management
    **judge(USES, edited, CLEAR_USES, clear_tool_inputs=Honoured(True), exclude_tools=Honoured(["f"])),
    **amount(f"{USES}.trigger", "tool_uses", CLEAR_USES, 3, 4),
    **amount(f"{USES}.trigger", "input_tokens", CLEAR_USES, 100, 1000),
    **amount(f"{USES}.keep", "tool_uses", CLEAR_USES, 1, 2),
    **amount(f"{USES}.clear_at_least", "input_tokens", CLEAR_USES, 1, 100),
    **amount(f"{THINKING}.keep", "thinking_turns", CLEAR_THINKING, 1, 2),
    f"{THINKING}.keep[all]": Honoured(edited(CLEAR_THINKING | {"keep": {"type": "all"}})),
    f"{EDIT}[compact_20260112]": Refused(edited({"type": "compact_20260112"})),
}


def gist(message):
    blocks = [{name: value for name, value in block.items() if name != "id"} for block in message["content"]]
    return blocks, message["stop_reason"], message.get("warnings")


@pytest.fixture(scope="module")
def observe(tiny_llama, tmp_path_factory):
    with observing(tiny_llama, tmp_path_factory.mktemp("anthropic"), "/v1/messages", gist) as observe:
        yield observe


def test_every_field_of_the_sdk_has_a_verdict():
    declared = MessageCreateParams | beta_types.MessageCreateParams
    check_all_judged(declared | MessageCountTokensParams | beta_types.MessageCountTokensParams, VERDICTS, SAME)


@pytest.mark.parametrize("path", VERDICTS)
def test_the_server_does_as_the_verdict_says(observe, path):
    prove(path, VERDICTS[path], BODY, observe)
