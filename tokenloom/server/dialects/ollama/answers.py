"""Answers in Ollama's shapes. A whole answer is written by the same code as a stream's lines, so the two agree."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from fastapi import Response
from pydantic import BaseModel
from pydantic_core import from_json

from tokenloom.chat import AnswerReader, End, Reasoning, Text, ToolCall
from tokenloom.engine.output import Finish, Output
from tokenloom.errors import TokenloomError
from tokenloom.server.dialects.ollama.bodies import ChatBody, Generating
from tokenloom.server.dialects.ollama.memory import to_context
from tokenloom.server.dialects.openai.logprobs import ChatScores
from tokenloom.server.dialects.translation import finish_extras
from tokenloom.server.errors import ErrorFormat
from tokenloom.server.events import Json, encode
from tokenloom.server.job import Job
from tokenloom.server.responses import EventResponse, WholeResponse

LINES = "application/x-ndjson"


class OllamaErrorAnswer(BaseModel):
    error: str


class OllamaErrors(ErrorFormat):
    def message(self, error: TokenloomError) -> str:
        """Applications look for Ollama's words, to know that a model is missing."""
        return f"model not found. {error}" if error.code == "model_not_found" else str(error)

    def body(self, error: TokenloomError) -> Json:
        return {"error": self.message(error)}

    def last_events(self, error: TokenloomError) -> bytes:
        return _line(self.body(error))


@dataclass(frozen=True)
class Loan:
    """The model that a request has borrowed, and when."""

    model: str  # as the request spelt it
    arrived: float
    loaded: float

    def durations(self) -> Json:
        total, load = time.monotonic() - self.arrived, self.loaded - self.arrived
        return {"total_duration": _nanoseconds(total), "load_duration": _nanoseconds(load)}


def piece(body: Generating, model: str, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
    head = {"model": model, "created_at": timestamp(time.time())}
    said: Json = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
    if isinstance(body, ChatBody):
        return head | {"message": {"role": "assistant", "content": text} | said, "done": False}
    return head | {"response": text} | said | {"done": False}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Writer:
    """With a `transcript`, the answer's `context` goes on from that."""

    def __init__(
        self,
        body: Generating,
        loan: Loan,
        reader: AnswerReader,
        scores: ChatScores,
        warnings: Sequence[str] = (),
        transcript: list[Json] | None = None,
    ) -> None:
        self._body, self._loan, self._reader, self._scores = body, loan, reader, scores
        self._warnings, self._transcript = list(warnings), transcript
        self._texts: list[str] = []
        self._call: list[ToolCall] = []  # the pieces of one that is being written

    def respond(self, job: Job) -> Response:
        if self._body.stream is False:
            return WholeResponse(job, lambda answers: self._read(answers[0]) | self._ending(answers[0].finish))
        # Clients parse every line, so a silence is broken by a piece with no text.
        return EventResponse(job, self._lines, bytes, lambda: _line(piece(self._body, self._loan.model)), LINES)

    def _lines(self, _: int, output: Output) -> bytes:
        """The last line has no text, since clients stop reading at it."""
        read = self._read(output)
        said = read.get("message", read)
        news = any(map(said.get, ("content", "response", "thinking", "tool_calls"))) or read.get("logprobs")
        lines = _line(read) if news else b""
        if output.finish:
            lines += _line(piece(self._body, self._loan.model) | self._ending(output.finish))
        return lines

    def _read(self, output: Output) -> Json:
        text, thinking, calls = "", "", list[Json]()
        for event in self._reader.read(output):
            match event:
                case Text():
                    text += event.text
                case Reasoning():
                    thinking += event.text
                case ToolCall():
                    if self._call and self._call[0].index != event.index:
                        calls += self._whole_call()
                    self._call.append(event)
                case End() if self._call:
                    calls += self._whole_call()
        self._texts.append(text)
        read = piece(self._body, self._loan.model, text, thinking, calls)
        return read | {"logprobs": self._scores.write(output)["content"]} if output.scores else read

    def _whole_call(self) -> list[Json]:
        """Arguments are an object here, so a call cannot be streamed, and one that was cut off cannot be given."""
        pieces, self._call = self._call, []
        first = pieces[0]
        try:
            arguments = from_json("".join(each.arguments for each in pieces))
        except ValueError:
            self._warnings.append(f"A call of {first.name} was cut off or is not JSON, and was left out.")
            return []
        return [{"id": first.id, "function": {"index": first.index, "name": first.name, "arguments": arguments}}]

    def _ending(self, finish: Finish | None) -> Json:
        assert finish
        ending: Json = {"done": True, "done_reason": finish.finish_reason}
        if self._transcript is not None:
            ending["context"] = to_context([*self._transcript, {"role": "assistant", "content": "".join(self._texts)}])
        usage, timing = finish.usage, finish.timing
        ending |= self._loan.durations() | {
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds((timing.first_token_ms - timing.queue_ms) / 1000),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds((timing.total_ms - timing.first_token_ms) / 1000),
            "seed": finish.seed,
        }
        warnings = [*self._warnings, *finish.warnings]
        return ending | finish_extras(finish) | ({"warnings": warnings} if warnings else {})


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by it


def _line(value: Json) -> bytes:
    return encode(value) + b"\n"
