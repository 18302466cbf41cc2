"""A model's chat template, and what chats do where it fails."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from tokenloom.chat.conversation import EFFORTS, Conversation
from tokenloom.errors import RequestError, StartupError
from tokenloom.tokenizer import Tokenizer
from tokenloom.tokenizer.trial import is_a_name, try_template

# Made up, to learn what a template does.
PROBE_MESSAGE = {"role": "user", "content": "probe_text"}
# What a function may leave out, though some templates fail without it.
_BLANK_FUNCTION = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
BLANK_TOOL = {"type": "function", "function": _BLANK_FUNCTION | {"name": "probe_tool"}}
# The template's own input, and the arguments of transformers' apply_chat_template, which a caller may take them for.
_RESERVED = {
    *("self", "messages", "conversation", "tools", "documents", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "sanitize_control_tokens", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
}
_TYPES = ("string", "number", "integer", "boolean")


class TemplateRefusal(RequestError):
    """A template raised an error on a conversation."""


class Template:
    """The tokenizer's own template, or the one in `file`."""

    def __init__(self, tokenizer: Tokenizer, file: str | None) -> None:
        self._tokenizer = tokenizer
        self._override = None
        if file is not None:
            try:
                self._override = Path(file).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                reason = getattr(error, "strerror", None) or error
                raise StartupError(f"Cannot use --chat-template {file}: {reason}") from None
            try_template(tokenizer, self._override, f"--chat-template {file}")

    @property
    def source(self) -> str | None:
        source = self._override or self._tokenizer.templates.get("default")
        return source if source and not is_a_name(source) else None

    def mentions(self, word: str) -> bool:
        """Whether the word is a string in the template's source, as a role or a level that it knows is."""
        return bool(re.search(f"['\"]{word}['\"]", self.source or ""))

    def render(self, messages: list[Any], tools: list[Any] | None, options: Mapping[str, Any]) -> str:
        if tools and not self._shows_bare_tool:
            tools = [tool | {"function": _BLANK_FUNCTION | tool["function"]} for tool in tools]
        try:
            return self._apply(messages, tools, **options)
        except TemplateSyntaxError as error:
            raise RequestError("messages", f"the model's chat template is not valid Jinja: {error}") from None
        except TemplateRefusal:
            # Templates that write a schema in a notation of their own fail on some of it.
            plainer = [t if self.probe([PROBE_MESSAGE], t["function"]) else _plain_tool(t) for t in tools or ()]
            if plainer == (tools or []):
                raise
        return self._apply(messages, plainer, **options)

    def probe(self, messages: list[Any], function: Mapping[str, Any] = _BLANK_FUNCTION, **options: Any) -> str:
        """The text of made-up messages beside a made-up tool, or nothing if the template refuses them."""
        try:
            return self._apply(
                messages, [{"type": "function", "function": {**function, "name": "probe_tool"}}], **options
            )
        except (TemplateRefusal, TemplateSyntaxError):
            return ""

    def options(self, conversation: Conversation, variables: Mapping[str, Any]) -> dict[str, Any]:
        """The options of `render`. The caller's own `variables` have the last word."""
        for name in variables:
            if not isinstance(name, str) or name in _RESERVED:
                raise RequestError("chat_template_kwargs", f"cannot set {name}.")
        options: dict[str, Any] = {
            "add_generation_prompt": conversation.opens_a_turn,
            "continue_final_message": conversation.continue_final_message,
        }
        effort = conversation.reasoning_effort
        if effort or conversation.thinking_token_budget:
            options |= dict.fromkeys(["enable_thinking", "thinking"], effort != "none")
        if effort:
            options["reasoning_effort"] = self._nearest_effort(effort)
        return options | dict(variables)

    def _nearest_effort(self, effort: str) -> str:
        """Templates refuse, or pass on to the model, a level that it was not trained with."""
        known = [level for level in EFFORTS if self.mentions(level)]
        known = known if len(known) > 1 else ["low", "medium", "high"]
        known = [level for level in reversed(known) if level != "none" or effort == "none"]
        return min(known, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))

    def _apply(self, messages: list[Any], tools: Any = None, /, **options: Any) -> str:
        if tools and self._wants_tools_in_message:
            messages = _with_tools(messages, tools)
        return self._run(messages, tools, options)

    def _run(self, messages: list[Any], tools: Any, options: Mapping[str, Any]) -> str:
        try:
            return self._tokenizer.render(messages, tools, chat_template=self._override, **options)
        except (TemplateSyntaxError, RequestError):
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise TemplateRefusal("messages", f"the chat template refuses this conversation: {error!s:.300}") from None

    @cached_property
    def _wants_tools_in_message(self) -> bool:
        """Phi-4-mini's reads them only from a field of the system message."""
        with suppress(TemplateRefusal, TemplateSyntaxError):
            if "probe_tool" not in self._run([PROBE_MESSAGE], [BLANK_TOOL], {}):
                return "probe_tool" in self._run(_with_tools([PROBE_MESSAGE], [BLANK_TOOL]), None, {})
        return False

    @cached_property
    def _shows_bare_tool(self) -> bool:
        return "probe_tool" in self.probe([PROBE_MESSAGE], {})


def _with_tools(messages: list[Any], tools: list[Any]) -> list[Any]:
    shown = {"tools": json.dumps([tool["function"] for tool in tools], ensure_ascii=False, default=str)}
    if messages[0]["role"] == "system":
        return [{**messages[0], **shown}, *messages[1:]]
    return [{"role": "system", "content": "You are an assistant, and have these tools.", **shown}, *messages]


def _plain_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Each argument has a simple type, and the rest of its schema is told in its description."""

    def told(description: object, rest: Mapping[str, Any]) -> str:
        return f"{description or ''} {json.dumps(rest, ensure_ascii=False, default=str) if rest else ''}".strip()

    def plain(schema: Any) -> dict[str, Any]:
        rest = dict(schema) if isinstance(schema, Mapping) else {}
        kind = rest.pop("type") if rest.get("type") in _TYPES else "object"
        return {"type": kind, "description": told(rest.pop("description", None), rest)}

    function = tool["function"]
    rest = {key: value for key, value in function.get("parameters", {}).items() if key != "type"}
    properties = rest.pop("properties") if isinstance(rest.get("properties"), Mapping) else {}
    parameters = {
        "type": "object",
        "properties": {name: plain(schema) for name, schema in properties.items()},
        "required": rest.pop("required") if isinstance(rest.get("required"), list) else [],
    }
    return tool | {
        "function": function | {"description": told(function.get("description"), rest), "parameters": parameters}
    }
