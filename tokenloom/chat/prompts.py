"""A conversation as token ids, within bounds of time and memory."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from tokenloom.chat import history
from tokenloom.chat.conversation import Conversation
from tokenloom.chat.formats import CallFormat
from tokenloom.chat.messages import check_messages, texts_of
from tokenloom.chat.results import pair_results
from tokenloom.chat.template import Template, time_limit
from tokenloom.chat.tokenizing import PromptTokenizer, map_text
from tokenloom.chat.tools import check_tools
from tokenloom.errors import ContextLengthError, RequestError
from tokenloom.sampling.vocabulary import TooManyTokens, Vocabulary

_RENDER_SECONDS = 5.0
_UNTIMED_MESSAGES = 64  # no template is slow for so few, and the time limit has a cost of its own


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    tail: str  # the text after the last message, or that message's own if the answer continues it


class Prompts:
    """Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, template: Template) -> None:
        self._vocabulary, self._template, self._tokenizer = vocabulary, template, PromptTokenizer(vocabulary)

    def write(self, conversation: Conversation, calls: CallFormat, limit: float, salt: str | None) -> Prompt:
        """A conversation that is far over `limit` tokens is refused without being read to its end."""
        try:
            return self._write(conversation, calls, limit, salt)
        except TooManyTokens as error:
            raise ContextLengthError(
                "messages",
                f"has at least {error.at_least:,} tokens, more than the context's {limit:,} tokens can hold.",
                context=int(limit),
                prompt_tokens=error.at_least,
            ) from None
        except UnicodeEncodeError:
            raise RequestError("messages", "holds a lone surrogate, which is not text.") from None

    def _write(self, conversation: Conversation, calls: CallFormat, limit: float, salt: str | None) -> Prompt:
        template, vocabulary = self._template, self._vocabulary
        messages, tools = check_messages(conversation.messages), check_tools(conversation.tools)
        messages = pair_results(messages, last_may_wait=not conversation.opens_a_turn)
        # The assistant's own text is left out of this count, since templates drop old reasoning from it.
        given = "".join(text for message in messages if message["role"] != "assistant" for text in texts_of(message))
        given.encode()
        vocabulary.refuse_far_over(limit, given)
        continued = "".join(texts_of(messages[-1]))
        if not template.mentions("developer"):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]

        mark = self._tokenizer.new_mark()
        disguise = partial(self._tokenizer.disguise, mark=mark)
        messages, tools = map_text(messages, disguise, "messages"), map_text(tools, disguise, "tools")
        variables = map_text(conversation.chat_template_kwargs or {}, disguise, "chat_template_kwargs")
        options = template.options(conversation, variables)
        size = len(messages) + sum(len(message.get("tool_calls", ())) for message in messages)
        with time_limit(_RENDER_SECONDS) if size > _UNTIMED_MESSAGES else nullcontext():
            # One tool is enough to put a template in the mode that it has with tools.
            messages = history.fit(
                messages, lambda outline: template.render(outline, tools and tools[:1], **options), calls
            )
            text = template.render(messages, tools, **options)
        text.encode()
        tokens = self._tokenizer.encode(text, mark, limit, salt)
        start = vocabulary.start_tokens
        if conversation.add_special_tokens and tokens[: len(start)] != start:
            tokens = start + tokens
        return Prompt(tokens, continued if conversation.continue_final_message else text[-64:])
