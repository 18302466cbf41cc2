"""Chat Completions nests what the Responses API, and so `chat`, has flat. `chat` checks the result."""

from typing import Any


def flat_tool(tool: Any) -> Any:
    """A custom tool, or a reference to one. Anything else stays as it is."""
    match tool:
        case {"type": "custom", "custom": {"format": {"type": "grammar", "grammar": dict(grammar)}} as custom}:
            return {**custom, "type": "custom", "format": grammar | {"type": "grammar"}}
        case {"type": "custom", "custom": dict(custom)}:
            return custom | {"type": "custom"}
    return tool


def flat_choice(choice: Any) -> Any:
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(tools)} as allowed}:
            return choice | {"allowed_tools": {**allowed, "tools": list(map(flat_tool, tools))}}
    return flat_tool(choice)


def custom_names(tools: list[dict[str, Any]] | None) -> frozenset[str]:
    """Of tools that have been checked."""
    return frozenset(tool["name"] for tool in map(flat_tool, tools or ()) if tool.get("type") == "custom")
