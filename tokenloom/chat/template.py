"""A conversation as token ids, through the model's chat template."""

import inspect
import json
import math
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import AddedToken, Tokenizer

from tokenloom.chat.messages import check_messages, check_tools
from tokenloom.errors import RequestError, StartupError
from tokenloom.sampling.vocabulary import Vocabulary

CALL_START, CALL_END = "<tool_call>", "</tool_call>"

# Made-up turns, to learn what a template does with each kind.
_ASKED = {"role": "user", "content": "probe_text"}
_CALL = {"id": "probe0000", "type": "function", "function": {"name": "probe_call", "arguments": {}}}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": "probe0000"}
# What a function may leave out, though some templates fail without it.
_BLANK = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}


class Chat:
    """Thread-safe. `context` lets a conversation that cannot fit be refused before it is tokenized."""

    def __init__(self, vocabulary: Vocabulary, template_file: str | None, context: float = math.inf) -> None:
        self._vocabulary, self._tokenizer, self._context = vocabulary, vocabulary.tokenizer, context
        self._override = None
        if template_file is not None:
            try:
                self._override = Path(template_file).read_text(encoding="utf-8-sig")
                if "probe_text" not in self._render([_ASKED]):
                    raise StartupError(f"--chat-template {template_file} never writes a message's content.")
            except (OSError, UnicodeError, TemplateSyntaxError) as error:
                line = f" (line {error.lineno})" if isinstance(error, TemplateSyntaxError) else ""
                reason = getattr(error, "strerror", None) or error
                raise StartupError(f"Cannot use --chat-template {template_file}{line}: {reason}") from None
            except RequestError:
                pass  # it may want another kind of conversation
        added = self._tokenizer.added_tokens_decoder
        self._special = {token.content: index for index, token in added.items() if index in vocabulary.special}
        self._any_special = re.compile("|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)")

    @property
    def template(self) -> str | None:
        templates = self._override or self._tokenizer.chat_template
        return (templates.get("default") if isinstance(templates, dict) else templates) or None

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn. A special token's text in any argument is plain text."""
        template = self._require_template()
        turns, tools = check_messages(messages), check_tools(tools)
        if add_generation_prompt and continue_final_message:
            raise RequestError("continue_final_message", "cannot be combined with add_generation_prompt: true.")
        reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "self", "messages"}
        for name in reserved.intersection(variables or ()):
            raise RequestError("chat_template_kwargs", f"cannot set {name}.")
        for turn in turns:
            self._adapt(turn, template)
        if tools and not self._shows_bare_tool:
            tools = [tool | {"function": _BLANK | tool["function"]} for tool in tools]

        # The caller's special tokens cross the template as digits, which no filter or JSON writer alters.
        mark = str(10**24 + secrets.randbelow(10**24))
        try:
            turns, tools, variables = _map_text(
                [turns, tools, variables or {}],
                lambda text: self._any_special.sub(lambda found: f"{mark}{self._special[found[0]]:09}", text),
            )
            opening = not continue_final_message and add_generation_prompt is not False
            text = self._render(
                turns, tools, add_generation_prompt=opening, continue_final_message=continue_final_message, **variables
            )
            text.encode()
        except RecursionError:
            raise RequestError("messages", "is nested too deeply.") from None
        except UnicodeEncodeError:
            raise RequestError("messages", "holds a lone surrogate, which is not text.") from None
        except TemplateSyntaxError as error:
            raise RequestError("messages", f"the model's chat template is not valid Jinja: {error}") from None
        if len(text) - text.count(mark) * (len(mark) + 9) > self._context * self._vocabulary.longest:
            raise RequestError("messages", f"has more characters than the context's {self._context:,} tokens can hold.")
        return self._encode_marked(text, mark) if mark in text else self._vocabulary.encode(text, start=False)

    def why_calls_are_unreadable(self) -> str | None:
        """Why a model that is left to decide would not write a call that we can read, if there is a reason."""
        self._require_template()
        if "probe_tool" not in self._shown_call + self._probe([_ASKED]):
            return "this model's chat template cannot show tools"
        if "probe_call" in self._shown_call and not re.search(rf"{CALL_START}\s*\{{[^<]*probe_call", self._shown_call):
            return f"this model's chat template writes calls in another form than JSON in {CALL_START} tags"
        if CALL_START in self._special:
            return f"this model's {CALL_START} is a special token, which has no text in an answer"
        return None

    def _require_template(self) -> str:
        if self.template is None:
            raise RequestError(
                "messages", "this model has no chat template. Give one with --chat-template FILE, or send a prompt."
            )
        return self.template

    def _adapt(self, turn: dict[str, Any], template: str) -> None:
        """Put what the template has no place for where it has one, so that nothing is dropped in silence."""
        if turn["role"] == "developer" and not re.search("['\"]developer['\"]", template):
            turn["role"] = "system"
        if "tool_calls" in turn and "probe_call" not in self._shown_call:
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.pop("tool_calls"))
            turn["content"] = "\n".join([turn["content"], *(f"{CALL_START}\n{c}\n{CALL_END}" for c in calls)]).strip()
        if turn["role"] == "tool" and not self._shows_result:
            turn |= {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}

    def _render(self, turns: list[Any], tools: Any = None, /, **options: Any) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns, tools=tools, chat_template=self._override, tokenize=False, **options
            )
        except TemplateSyntaxError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise RequestError("messages", f"the chat template refuses this conversation: {error!s:.300}") from None
        return text

    def _probe(self, turns: list[Any], function: Mapping[str, Any] = _BLANK) -> str:
        try:
            return self._render(turns, [{"type": "function", "function": {**function, "name": "probe_tool"}}])
        except (RequestError, TemplateSyntaxError):
            return ""

    @cached_property
    def _shown_call(self) -> str:
        return self._probe([_ASKED, _CALLED])

    @cached_property
    def _shows_result(self) -> bool:
        return "probe_result" in self._probe([_ASKED, _CALLED, _RESULT])

    @cached_property
    def _shows_bare_tool(self) -> bool:
        return "probe_tool" in self._probe([_ASKED], {})

    def _encode_marked(self, text: str, mark: str) -> list[int]:
        """Tokenize the whole text at once, so that spaces and merges fall as they would in a clean conversation."""
        plain, alias, ids = self._aliased
        names = {index: name for name, index in self._special.items()}
        text = self._any_special.sub(lambda found: alias + found[0], text)
        tokens = plain.encode(re.sub(rf"{mark}(\d{{9}})", lambda found: names[int(found[1])], text)).ids
        # Some vocabularies also list a special token among their ordinary pieces.
        for token in names.keys() & set(tokens) - ids.keys() - {self._tokenizer.unk_token_id}:
            if len(names[token]) > 1:
                raise RequestError("messages", f"this model's tokenizer cannot write {names[token]} as plain text.")
        return [ids.get(token, token) for token in tokens]

    @cached_property
    def _aliased(self) -> tuple[Any, str, dict[Any, int]]:
        """A tokenizer that knows special tokens only behind a secret prefix; the prefix; and a map to real ids."""
        if (backend := getattr(self._tokenizer, "backend_tokenizer", None)) is None:
            raise RequestError("messages", "holds a special token's text, which this tokenizer cannot keep as text.")
        plain, alias = Tokenizer(backend.model), secrets.token_hex(12)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = {
            index: AddedToken(
                alias + token.content if token.content in self._special else token.content,
                **{flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")},
            )
            for index, token in self._tokenizer.added_tokens_decoder.items()
        }
        plain.add_tokens(list(added.values()))
        return plain, alias, {plain.token_to_id(token.content): index for index, token in added.items()}


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
