"""A conversation as token ids, within bounds of time and memory."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenloom.chat.conversation import Conversation
from tokenloom.chat.detection import Detected
from tokenloom.chat.formats import HERMES
from tokenloom.chat.messages import check_messages, texts_of
from tokenloom.chat.prompt import history, instructions
from tokenloom.chat.prompt.results import pair_results
from tokenloom.chat.template import BLANK_TOOL, Template
from tokenloom.chat.tokenizing import PromptTokenizer, map_text
from tokenloom.chat.tools import ToolUse, check_tools
from tokenloom.engine.prompt import Prompt
from tokenloom.errors import ContextLengthError, RequestError
from tokenloom.tokenizer.jinja import time_limit
from tokenloom.tokenizer.vocabulary import TooManyTokens, Vocabulary

Message = dict[str, Any]

_RENDER_SECONDS = 5.0
_UNTIMED_MESSAGES = 64  # no template is slow for so few, and the time limit has a cost of its own


@dataclass(frozen=True)
class Rendered:
    prompt: Prompt
    tail: str  # the text after the last message, or that message's own if the answer continues it


class PromptWriter:
    """Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, template: Template, detected: Detected) -> None:
        self._vocabulary, self._template, self._detected = vocabulary, template, detected
        markup = "\n".join([template.source or "", *detected.format.pieces, *detected.format.end_tokens])
        self._tokenizer = PromptTokenizer(vocabulary, markup)

    def write(self, conversation: Conversation, json_schema: Any, limit: float, scope: str) -> Rendered:
        """A conversation that is far over `limit` tokens is refused without being read to its end."""
        try:
            return self._write(conversation, json_schema, limit, scope)
        except TooManyTokens as error:
            raise ContextLengthError(
                "messages",
                f"has at least {error.at_least:,} tokens, more than the context's {limit:,} tokens can hold.",
                context=int(limit),
                prompt_tokens=error.at_least,
            ) from None
        except UnicodeEncodeError:
            raise RequestError("messages", "holds a lone surrogate, which is not text.") from None

    def _write(self, conversation: Conversation, json_schema: Any, limit: float, scope: str) -> Rendered:
        template = self._template
        messages, tools = check_messages(conversation.messages), check_tools(conversation.tools)
        messages = pair_results(messages, last_may_wait=not conversation.opens_a_turn)
        continued, after_tool = "".join(texts_of(messages[-1])), messages[-1]["role"] == "tool"
        if instruction := self._instruction(conversation, messages, tools or [], json_schema):
            whole = len(messages) - conversation.continue_final_message
            messages[:whole] = instructions.with_instruction(messages[:whole], instruction)
        if not template.mentions("developer"):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]

        mark = self._tokenizer.new_mark()
        disguise = partial(self._tokenizer.disguise, mark=mark)
        messages, tools = map_text(messages, disguise, "messages"), map_text(tools, disguise, "tools")
        messages = self._with_own_markers(messages, conversation.continue_final_message, mark)
        variables = map_text(conversation.chat_template_kwargs or {}, disguise, "chat_template_kwargs")
        options = template.options(conversation, variables)
        size = len(messages) + sum(len(message.get("tool_calls", ())) for message in messages)
        with time_limit(_RENDER_SECONDS) if size > _UNTIMED_MESSAGES else nullcontext():
            # One tool is enough to put a template in the mode that it has with tools.
            outline = partial(template.render, tools=tools and [BLANK_TOOL], options=options)
            messages = history.fit(messages, outline, self._detected.format.calls or HERMES)
            text = template.render(messages, tools, options)
        text.encode()
        tokens = self._tokenizer.encode(text, mark, limit, scope)
        start = self._vocabulary.start_tokens
        if conversation.add_special_tokens and tokens[: len(start)] != start:
            tokens = start + tokens
        return Rendered(
            Prompt(tokens, after_tool=after_tool), continued if conversation.continue_final_message else text[-64:]
        )

    def _instruction(
        self, conversation: Conversation, messages: list[Message], tools: list[dict[str, Any]], json_schema: Any
    ) -> str:
        if not conversation.schema_in_prompt:
            return ""
        use = ToolUse.of(conversation)
        if use.forced:
            shown = map_text(tools, str, "tools")
            return "" if self._detected.shows_tools else instructions.for_forced_call(use, shown)
        return instructions.for_schema(map_text(json_schema, str, "json_schema"), messages, use.mode == "auto")

    def _with_own_markers(self, messages: list[Message], continued: bool, mark: str) -> list[Message]:
        """Clients send reasoning back inside the assistant's text, and may begin its answer with any marker."""
        reasoning = self._detected.format.reasoning
        for message in messages:
            if message["role"] == "assistant":
                markup = f"{reasoning.start} {reasoning.end}" if reasoning else ""
                within = None if continued and message is messages[-1] else markup
                reveal = partial(self._tokenizer.reveal_markers, mark=mark, within=within)
                message["content"] = map_text(message["content"], reveal, "messages")
        return messages
