"""A response and its events. A whole response is built by the code that writes a stream, so the two agree."""

import itertools
import secrets
import time
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from tokenloom.chat import AnswerReader, End, Event, Reasoning, Text, ToolCall
from tokenloom.chat.prompt.results import MissingResultError, UnknownCallError
from tokenloom.engine.output import Finish, Output
from tokenloom.errors import ContextLengthError, TokenloomError
from tokenloom.server.dialects.custom_input import InputDecoder
from tokenloom.server.dialects.openai.logprobs import ChatScores
from tokenloom.server.dialects.parts import Part
from tokenloom.server.dialects.responses.bodies import ResponsesBody
from tokenloom.server.dialects.responses.tools import ToolChoice, Tools, is_hosted
from tokenloom.server.dialects.translation import finish_extras
from tokenloom.server.errors import ErrorFormat
from tokenloom.server.events import Json, named_event

_ID_DIGITS = 32
# For each type of item: the prefix of its id, and the name of its delta and done events.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
    "tool_search_call": ("tsc", None),
}
_EMPTY_CALLS: dict[str, Json] = {
    "function_call": {"arguments": ""},
    "custom_tool_call": {"input": ""},
    "tool_search_call": {"arguments": {}},
}


def response_of(item_id: str) -> str:
    """An item's id begins with the digits of its response's, so the store needs no second index."""
    return "resp_" + item_id.partition("_")[2][:_ID_DIGITS]


class ResponsesErrors(ErrorFormat):
    def message(self, error: TokenloomError) -> str:
        # Agents know these by their words, and then mend or shorten their history.
        if isinstance(error, UnknownCallError):
            return f"No tool call found for function call output with call_id {error.call_ids[0]:.80}."
        if isinstance(error, MissingResultError):
            return f"No tool output found for function call {error.call_ids[0]:.80}."
        overflow = isinstance(error, ContextLengthError)
        return super().message(error) + (" Your input exceeds the context window of this model." if overflow else "")

    def last_events(self, error: TokenloomError, sequence_number: int = 0) -> bytes:
        # The specification has the fields side by side. OpenAI's SDK raises only if they are under `error`.
        body = self.body(error)
        return named_event(body["error"] | body | {"type": "error", "sequence_number": sequence_number})


class Writer:
    """Builds `response` from an answer's outputs. `on_end` gets it when it is complete, before the client does."""

    def __init__(
        self,
        body: ResponsesBody,
        model: str,
        reader: AnswerReader,
        scores: ChatScores | None,
        tools: Tools,
        defaults: Json,
        on_end: Callable[[Json], None],
    ) -> None:
        """`defaults` are the checkpoint's sampling settings."""
        self._digits = secrets.token_hex(_ID_DIGITS // 2)
        self.response = _opening(f"resp_{self._digits}", body, model, defaults)
        self._reader, self._scores, self._on_end, self._streams = reader, scores, on_end, body.stream
        self._tools = tools
        self._numbers = itertools.count()
        self._events: list[bytes] = []
        self._begun = False
        self._unsent_scores: list[Json] = []
        # The item that is being written.
        self._item: Json = {}
        self._pieces: list[str] = []
        self._item_scores: list[Json] = []
        self._input = InputDecoder()

    def write(self, output: Output) -> bytes:
        """The events for this output, if the response is streamed."""
        self._begin()
        if self._scores:
            self._unsent_scores += self._scores.write(output)["content"]
        for event in self._reader.read(output):
            if not isinstance(event, End):
                self._add(event)
            elif output.finish:
                self._end(event, output.finish)
        return self._flush()

    def heartbeat(self) -> bytes:
        """Codex gives up on a stream that has had no event for five minutes, and a comment does not count."""
        if self._begun and self.response["status"] == "in_progress":
            self._emit("in_progress", response=self.response)
        self._begin()
        return self._flush()

    def fail(self, error: TokenloomError) -> bytes:
        self._begin()
        self._events.append(ResponsesErrors().last_events(error, next(self._numbers)))
        code = "invalid_prompt" if error.status == 400 else "server_error"
        self.response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        self._emit("failed", response=self.response)
        return self._flush()

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._emit("created", response=self.response)
            self._emit("in_progress", response=self.response)

    def _add(self, event: Event) -> None:
        match event:
            case Reasoning(text):
                self._open("reasoning", summary=[], content=[])
                self._extend(text)
            case Text(text):
                self._open("message", role="assistant", content=[])
                scores, self._unsent_scores = self._unsent_scores, []
                self._item_scores += scores
                self._extend(text, logprobs=scores)
            case ToolCall():
                whose = dict(self._tools.call_items[event.name])
                kind = whose.pop("type")
                self._open(kind, call_id=f"call_{event.id}", **whose, **_EMPTY_CALLS[kind])
                self._extend(self._input.push(event.arguments) if kind == "custom_tool_call" else event.arguments)

    def _open(self, kind: str, **fields: Any) -> None:
        """Begin such an item, unless it is the one that is being written."""
        if (self._item.get("type"), self._item.get("call_id")) == (kind, fields.get("call_id")):
            return
        self._close("completed")
        index = len(self.response["output"])
        self._item = {
            "id": f"{_ITEMS[kind][0]}_{self._digits}{index:x}",
            "type": kind,
            "status": "in_progress",
        } | fields
        self._place = {"item_id": self._item["id"], "output_index": index}
        self._emit("output_item.added", output_index=index, item=self._item)
        if kind not in _EMPTY_CALLS:
            self._place["content_index"] = 0
            self._emit("content_part.added", **self._place, part=self._part(""))

    def _extend(self, delta: str, **fields: Any) -> None:
        if delta:
            self._pieces.append(delta)
            if name := _ITEMS[self._item["type"]][1]:
                self._emit(f"{name}.delta", **self._place, delta=delta, **fields)

    def _part(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._item_scores}

    def _close(self, status: str) -> None:
        if not (item := self._item):
            return
        text, done = "".join(self._pieces), f"{_ITEMS[item['type']][1]}.done"
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit(done, **self._place, name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            item["input"] = text
            self._emit(done, **self._place, input=text)
        elif item["type"] == "tool_search_call":
            item["arguments"] = from_json(text.strip() or "{}", allow_partial=True)
        else:
            item["content"] = [part := self._part(text)]
            self._emit(done, **self._place, **{name: part[name] for name in ("text", "logprobs") if name in part})
            self._emit("content_part.done", **self._place, part=part)
        item["status"] = status
        self._emit("output_item.done", output_index=self._place["output_index"], item=item)
        self.response["output"].append(item)
        self._item, self._pieces, self._item_scores, self._input = {}, [], [], InputDecoder()

    def _end(self, end: End, finish: Finish) -> None:
        status = "incomplete" if end.reason == "length" else "completed"
        if end.reason == "stop" or self._item.get("type") == "message":
            self._add(Text(""))  # an empty answer is a message too, and the end token has a log-probability
        self._close(status)
        usage = finish.usage
        self.response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        ending = {"incomplete_details": {"reason": "max_output_tokens"}}
        self.response |= ending if status == "incomplete" else {"completed_at": int(time.time())}
        self.response |= {"status": status} | finish_extras(self._tools.warned(finish))
        self._on_end(self.response)
        self._emit(status, response=self.response)

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self._streams:
            event = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
            self._events.append(named_event(event))

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _opening(name: str, body: ResponsesBody, model: str, defaults: Json) -> Json:
    """A response with no output yet. It repeats the request's settings."""
    text = body.text.model_dump(by_alias=True, exclude_none=True) if body.text else {}
    if text.setdefault("format", {"type": "text"})["type"] == "json_schema":
        text["format"].setdefault("name", "response")
    choice = body.tool_choice or "auto"
    repeated = ("instructions", "max_output_tokens", "previous_response_id", "top_logprobs")
    return {
        "id": name,
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(("usage", "error", "incomplete_details", "completed_at")),
        **{field: getattr(body, field) for field in repeated},
        "temperature": defaults.get("temperature", 1.0) if body.temperature is None else body.temperature,
        "top_p": defaults.get("top_p", 1.0) if body.top_p is None else body.top_p,
        "tools": [_as_given(tool) for tool in body.tools or () if not is_hosted(tool)],  # those may hold credentials
        "tool_choice": _as_given(choice) if isinstance(choice, ToolChoice) else choice,
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": text,
        "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
        "metadata": body.metadata or {},
        "store": body.store is not False,
        "background": False,
        "truncation": "disabled",
    }


def _as_given(part: Part) -> Json:
    return part.model_dump(by_alias=True, exclude_unset=True)
