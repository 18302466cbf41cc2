"""A message and its events. A whole message is built by the code that writes a stream, so the two agree."""

import secrets
from typing import Any

from pydantic_core import from_json

from tokenloom.chat import AnswerReader, End, Reasoning, Text, ToolCall
from tokenloom.engine.output import Finish, Output
from tokenloom.errors import ContextLengthError, TokenloomError
from tokenloom.server.dialects.anthropic.bodies import MessagesBody
from tokenloom.server.dialects.anthropic.signatures import signature
from tokenloom.server.dialects.toolbox import Toolbox
from tokenloom.server.dialects.translation import finish_extras
from tokenloom.server.errors import ErrorFormat
from tokenloom.server.events import Json, named_event

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# For each type of block: the type of its deltas, and their field.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class AnthropicErrors(ErrorFormat):
    def message(self, error: TokenloomError) -> str:
        if isinstance(error, ContextLengthError) and (tokens := error.prompt_tokens) >= error.context:
            # Agents read the numbers, to know how much to cut. A prompt that just fits leaves no room to answer.
            return f"prompt is too long: {tokens} tokens > {min(error.context, tokens - 1)} maximum"
        return str(error)

    def body(self, error: TokenloomError) -> Json:
        detail: Json = {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": self.message(error)}
        if error.param == "thread":  # on this code, the SDK's tool runner goes on with the whole history instead
            detail["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": detail, "request_id": self.request_id}

    def last_events(self, error: TokenloomError) -> bytes:
        return named_event(self.body(error))


class Writer:
    """Builds `message` from an answer's outputs."""

    def __init__(
        self,
        body: MessagesBody,
        model: str,
        reader: AnswerReader,
        prompt_tokens: int,
        tools: Toolbox,
        edits: list[Json],
    ) -> None:
        """`edits` are those that `context_management` made."""
        self.message: Json = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self.message |= {"model": model, "content": [], "stop_reason": None, "stop_sequence": None}
        self.message["usage"] = _usage(prompt_tokens, 0, 0)
        self._body, self._reader, self._tools = body, reader, tools
        self._edits = {"context_management": {"applied_edits": edits}} if body.context_management else {}
        self._hides_reasoning = body.thinking is not None and body.thinking.is_hidden
        self._events: list[bytes] = []
        self._emit("message_start", message=self.message)
        # The block that is being written.
        self._block: Json = {}
        self._pieces: list[str] = []

    def write(self, output: Output) -> bytes:
        """The events for this output, if the message is streamed."""
        for event in self._reader.read(output):
            if not isinstance(event, End):
                self._add(event)
            elif output.finish:
                self._end(event, output.finish)
        return self._flush()

    def heartbeat(self) -> bytes:
        self._emit("ping")
        return self._flush()

    def _add(self, event: Reasoning | Text | ToolCall) -> None:
        block: Json
        match event:
            case Reasoning(piece):
                block = {"type": "thinking", "thinking": "", "signature": ""}
            case Text(piece):
                block = {"type": "text", "text": ""}
            case ToolCall(arguments=piece):
                block = {"type": "tool_use", "id": f"toolu_{event.id}", "name": event.name, "input": {}}
        if block != self._block:
            self._close()
            self._block = block
            self._emit_of_block("start", content_block=block)
        self._pieces.append(piece)
        if piece and not (self._hides_reasoning and block["type"] == "thinking"):
            kind, field = _DELTAS[block["type"]]
            self._emit_of_block("delta", delta={"type": kind, field: piece})

    def _close(self) -> None:
        if not (block := self._block):
            return
        text = "".join(self._pieces)
        if block["type"] == "tool_use":  # of a call that was cut off, this keeps the arguments that are whole
            block["input"] = from_json(text.strip() or "{}", allow_partial=True)
        elif block["type"] == "text":
            block["text"] = text
        else:
            shown, hidden = ("", text) if self._hides_reasoning else (text, "")
            block |= {"thinking": shown, "signature": signature(hidden)}
            self._emit_of_block("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        self._emit_of_block("stop")
        self.message["content"].append(block)
        self._block, self._pieces = {}, []

    def _end(self, end: End, finish: Finish) -> None:
        self._close()
        counts = finish.usage
        if end.reason == "length":
            spent = counts.completion_tokens >= self._body.max_tokens
            reason = "max_tokens" if spent else "model_context_window_exceeded"
        else:
            reason = "tool_use" if end.reason == "tool_calls" else "stop_sequence" if end.stop_sequence else "end_turn"
        ending = {"stop_reason": reason, "stop_sequence": end.stop_sequence if reason == "stop_sequence" else None}
        usage = _usage(counts.prompt_tokens, counts.cached_tokens, counts.completion_tokens)
        usage["output_tokens_details"] = {"thinking_tokens": end.reasoning_tokens}
        extras = self._edits | finish_extras(self._tools.warned(finish))
        self.message |= ending | {"usage": usage} | extras
        self._emit("message_delta", delta=ending, usage=usage, **extras)
        self._emit("message_stop")

    def _emit_of_block(self, name: str, **fields: Any) -> None:
        self._emit(f"content_block_{name}", index=len(self.message["content"]), **fields)

    def _emit(self, name: str, **fields: Any) -> None:
        if self._body.stream:
            self._events.append(named_event({"type": name, **fields}))

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _usage(prompt_tokens: int, cached_tokens: int, new_tokens: int) -> Json:
    """In this protocol, `input_tokens` leaves out those that were read from the cache."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": new_tokens,
    }
