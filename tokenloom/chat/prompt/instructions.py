"""Shows the model the form that its answer must take.

A constraint only rules tokens out. A model that has not read the schema learns of each property when it is made to
write it, knows nothing of its description, and invents a value.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenloom.chat.markup import CallFormat
from tokenloom.chat.messages import parts_of, texts_of
from tokenloom.chat.prompt.call_text import write_calls
from tokenloom.chat.prompt.outline import NoOutline, as_json, outline
from tokenloom.chat.tools import ToolUse

Message = dict[str, Any]

_KEY = re.compile(r"""\b(\w+)["']\s*:""")
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4}|\\[nrt])+")
_NOTES = {"title", "description"}  # of the whole schema, where a response format's name goes too
# What an SDK adds to make a schema strict, and what Python spells in another way.
_INCIDENTAL = {"additionalProperties", "additionalProperties:", "required", "required:", "true", "false", "null"}


def for_schema(schema: Any, messages: list[Message], may_call: bool) -> str:
    """Nothing if the schema asks only for JSON, or the caller has pasted it in."""
    if not isinstance(schema, Mapping) or not schema.keys() - {"title"} or schema == {"type": "object"}:
        return ""
    if _is_pasted(schema, messages):
        return ""
    opening = "Unless you call a tool, answer" if may_call else "Answer"
    try:
        return f"{opening} with a JSON {outline(schema)}"
    except NoOutline:
        return f"{opening} with JSON that fits this schema:\n{as_json(schema)}"


def for_forced_call(use: ToolUse, tools: list[dict[str, Any]]) -> str:
    """For a template that cannot show tools, where a forced call is bare JSON."""
    names = {tool.name for tool in use.tools}
    shown = "\n".join(as_json(tool["function"]) for tool in tools if tool["function"]["name"] in names)
    if use.mode == "named":
        return f"Answer with the arguments for this function, as JSON:\n{shown}"
    return f'Answer with a JSON list of calls to these functions, each with a "name" and "arguments":\n{shown}'


def for_tools(tools: list[dict[str, Any]], calls: CallFormat) -> str:
    """For a template that writes calls, and leaves it to the system message to show the tools."""
    listed = "".join(
        f"### {each['name']}\nDescription: {each.get('description', '')}\n\n"
        f"Parameters: {as_json(each.get('parameters', {}))}\n\n"
        for each in (tool["function"] for tool in tools)
    )
    examples = [{"name": f"{place}_tool_name", "arguments": {"parameter": "value"}} for place in ("first", "second")]
    how = "To call one or more of them, write exactly this, with JSON that fits each tool's parameters:"
    return f"## Tools\nYou can call these tools:\n\n{listed}{how}\n{write_calls(calls, examples)}"


def with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """After the caller's own instructions. Models do best with it there, and it stays put from turn to turn."""
    count = next((i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), len(messages))
    if not count:
        return [{"role": "system", "content": instruction}, *messages]
    *before, last = parts_of(messages[count - 1])
    before += [] if "text" in last else [last]
    text = f"{last['text']}\n\n{instruction}" if last.get("text") else instruction
    content = [*before, {"type": "text", "text": text}] if before else text
    return [*messages[: count - 1], messages[count - 1] | {"content": content}, *messages[count:]]


def _is_pasted(schema: Mapping[str, Any], messages: list[Message]) -> bool:
    """Whether one message has all its keys and words. Clients lay it out in their own ways."""
    wanted = _words(as_json({key: schema[key] for key in schema.keys() - _NOTES})) - _INCIDENTAL
    texts = ("\n".join(texts_of(message)) for message in messages if message["role"] not in ("assistant", "tool"))
    return any(wanted <= _words(text) for text in texts if "{" in text and _KEY.search(text))


def _words(text: str) -> set[str]:
    text = _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text)
    return {*re.findall(r"\w+", text), *(f"{key}:" for key in _KEY.findall(text))}
