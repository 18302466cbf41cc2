"""A conversation as token ids, within bounds of time and memory."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenloom.chat.conversation import Conversation
from tokenloom.chat.detection import Detected
from tokenloom.chat.formats import HERMES
from tokenloom.chat.messages import check_messages, pictures_of, texts_of
from tokenloom.chat.pictures.sources import open_all
from tokenloom.chat.prompt import history, instructions
from tokenloom.chat.prompt.results import pair_results
from tokenloom.chat.template import BLANK_TOOL, Template
from tokenloom.chat.tokenizing import PromptTokenizer, map_text
from tokenloom.chat.tools import ToolUse, check_tools
from tokenloom.engine.prompt import Prompt
from tokenloom.errors import ContextLengthError, RequestError
from tokenloom.models.vision.picture import Picture, Vision
from tokenloom.tokenizer.jinja import time_limit
from tokenloom.tokenizer.vocabulary import TooManyTokens, Vocabulary

Message = dict[str, Any]

_RENDER_SECONDS = 5.0
_UNTIMED_MESSAGES = 64  # no template is slow for so few, and the time limit has a cost of its own


@dataclass(frozen=True)
class Rendered:
    prompt: Prompt
    tail: str  # the text after the last message, or that message's own if the answer continues it
    pictures: list[Picture]  # the prompt has their tokens, and no spans yet
    pixels: int  # that it takes to decode them


class PromptWriter:
    """Thread-safe."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: Template,
        detected: Detected,
        vision: Vision | None = None,
        media_hosts: Collection[str] = (),
    ) -> None:
        self._vision, self._media_hosts = vision, media_hosts
        self._placeholder = vision.placeholder if vision else ""
        self._vocabulary, self._template, self._detected = vocabulary, template, detected
        markup = "\n".join([template.source or "", *detected.format.pieces, *detected.format.end_tokens])
        self._tokenizer = PromptTokenizer(vocabulary, markup, self._placeholder, vision.markers if vision else ())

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
        given = open_all(conversation.messages, self._media_hosts) if self._vision else conversation.messages
        messages, tools = check_messages(given), check_tools(conversation.tools)
        messages = pair_results(messages, last_may_wait=not conversation.opens_a_turn)
        continued, after_tool = "".join(texts_of(messages[-1])), messages[-1]["role"] == "tool"
        if conversation.continue_final_message and pictures_of(messages[-1]):
            raise RequestError("continue_final_message", "cannot go on with a message that has a picture.")
        _instruct(conversation, messages, self._instruction(conversation, messages, tools or [], json_schema))
        if not template.mentions("developer"):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]

        mark = self._tokenizer.new_mark()
        disguise = partial(self._tokenizer.disguise, mark=mark)
        messages, tools = map_text(messages, disguise, "messages"), map_text(tools, disguise, "tools")
        pictures = self._parts_for_template(messages, mark)
        messages = self._with_own_markers(messages, conversation.continue_final_message, mark)
        calls = self._detected.format.calls or HERMES
        if tools and calls.explained and not self._detected.template_shows_tools:
            _instruct(conversation, messages, instructions.for_tools(tools, calls))  # now, so that its markers are real
        variables = map_text(conversation.chat_template_kwargs or {}, disguise, "chat_template_kwargs")
        options = template.options(conversation, variables)
        size = len(messages) + sum(len(message.get("tool_calls", ())) for message in messages)
        with time_limit(_RENDER_SECONDS) if size > _UNTIMED_MESSAGES else nullcontext():
            # One tool is enough to put a template in the mode that it has with tools.
            outline = partial(template.render, tools=tools and [BLANK_TOOL], options=options)
            messages = history.fit(messages, outline, calls, self._placeholder)
            text = template.render(messages, tools, options)
        text.encode()
        shown = [pictures[part["index"]] for message in messages for part in pictures_of(message)] if pictures else []
        tail = continued if conversation.continue_final_message else text[-64:]
        text, seen = self._with_picture_tokens(text, shown) if shown else (text, [])
        tokens = self._tokenizer.encode(text, mark, limit, scope)
        start = self._vocabulary.start_tokens
        if conversation.add_special_tokens and tokens[: len(start)] != start:
            tokens = start + tokens
        pixels = sum(part["image"].width * part["image"].height for part in shown)
        return Rendered(Prompt(tokens, after_tool=after_tool), tail, seen, pixels)

    def _parts_for_template(self, messages: list[Message], mark: str) -> list[Message]:
        """Takes the pictures out of disguised messages, and returns them. Each leaves its index behind."""
        pictures: list[Message] = []
        for parts in (message["content"] for message in messages if isinstance(message["content"], list)):
            for at, part in enumerate(parts):
                if "text" not in part:
                    parts[at] = {"type": "image", "index": len(pictures)}
                    pictures.append(part)
            if len(texts := [part for part in parts if "text" in part]) > 1:
                for part, text in zip(
                    texts, self._tokenizer.keep_apart([each["text"] for each in texts], mark), strict=True
                ):
                    part["text"] = text
        return pictures

    def _with_picture_tokens(self, text: str, parts: list[Message]) -> tuple[str, list[Picture]]:
        """In the text, as transformers' processors do it, so that the tokens around each picture are the same."""
        from tokenloom.chat.pictures.files import in_low_detail

        assert self._vision
        pictures = [in_low_detail(part["image"]) if part["detail"] == "low" else part["image"] for part in parts]
        first, *following = text.split(self._placeholder)
        if len(following) != len(pictures):
            raise RequestError("messages", f"the chat template writes {len(following)} of {len(pictures)} pictures.")
        pairs = zip(map(self._vision.text, pictures), following, strict=True)
        return first + "".join(tokens + after for tokens, after in pairs), pictures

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


def _instruct(conversation: Conversation, messages: list[Message], instruction: str) -> None:
    if instruction:
        whole = len(messages) - conversation.continue_final_message
        messages[:whole] = instructions.with_instruction(messages[:whole], instruction)
