"""Answers in OpenAI's shapes. A whole answer is written by the same code as a stream's chunks, so the two agree."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from fastapi import Response

from tokenloom.engine.output import Finish, Output
from tokenloom.server.dialects.openai.bodies import ChatBody, OpenAIBody, StreamOptions
from tokenloom.server.dialects.openai.calls import Reader
from tokenloom.server.dialects.openai.logprobs import ChatScores, TextScores
from tokenloom.server.events import DONE, event
from tokenloom.server.job import Job
from tokenloom.server.responses import EventResponse, WholeResponse

Json = dict[str, Any]


class TextChoice:
    def __init__(self, index: int, echo: str, scores: TextScores | None) -> None:
        self._index, self._echo, self._scores = index, echo, scores

    def whole(self, output: Output) -> Json:
        text, self._echo = self._echo + output.text, ""
        logprobs = self._scores and self._scores.write(output)
        return {"index": self._index, "text": text, "logprobs": logprobs, **_ending(output.finish)}

    def chunk(self, output: Output) -> Json | None:
        return self.whole(output) if output.text or output.finish or self._echo or self._scores else None


class ChatChoice:
    def __init__(self, index: int, reader: Reader | None, scores: ChatScores | None) -> None:
        self._index, self._reader, self._scores = index, reader, scores
        self._called = False

    def whole(self, output: Output) -> Json:
        choice = self._write(output)
        message = choice["message"] = {"role": "assistant", "content": None, "refusal": None} | choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        return choice

    def opening(self) -> Json:
        """A chunk of its own, since OpenAI's SDK counts the log-probabilities of a first chunk twice."""
        delta = {"role": "assistant", "content": None if self._reader else ""}
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def chunk(self, output: Output) -> Json | None:
        choice = self._write(output)
        return choice if choice["delta"] or output.finish or self._scores else None

    def _write(self, output: Output) -> Json:
        delta: Json = {}
        text, calls = self._reader.read(output.text, output.finish is not None) if self._reader else (output.text, [])
        if calls:
            delta["tool_calls"], self._called = calls, True
        if text or (output.finish and not self._called):
            delta["content"] = text
        logprobs = self._scores and self._scores.write(output)
        return {"index": self._index, "delta": delta, "logprobs": logprobs, **_ending(output.finish, self._called)}


def _ending(finish: Finish | None, called: bool = False) -> Json:
    if finish is None:
        return {"finish_reason": None}
    reason = "tool_calls" if called and finish.finish_reason == "stop" else finish.finish_reason
    return {"finish_reason": reason, "seed": finish.seed} | ({"steered": True} if finish.steered else {})


class Tally:
    """A request's usage so far. A prompt counts once, however many answers it has."""

    def __init__(self, job: Job, n: int) -> None:
        self._n = n
        self._prompt, self._new, self._cached = sum(map(len, job.prompts[::n])), 0, 0

    def add(self, index: int, output: Output) -> None:
        self._new += len(output.token_ids)
        if output.finish and index % self._n == 0:
            self._cached += output.finish.usage.cached_tokens

    def as_json(self) -> Json:
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._new,
            "total_tokens": self._prompt + self._new,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }


def respond(job: Job, body: OpenAIBody, model: str, choices: Sequence[TextChoice | ChatChoice]) -> Response:
    """`choices` write the job's answers, one each."""
    prefix, kind = "cmpl", "text_completion"
    if isinstance(body, ChatBody):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}
    tally, options = Tally(job, body.n or 1), body.stream_options or StreamOptions.model_construct()

    def whole(answers: list[Output]) -> Json:
        for index, answer in enumerate(answers):
            tally.add(index, answer)
        written = [choice.whole(answer) for choice, answer in zip(choices, answers, strict=True)]
        return {**head, "choices": written, "usage": tally.as_json()}

    def chunk(choice: Json) -> Json:
        written: Json = {**head, "choices": [choice]}
        if options.include_usage or options.continuous_usage_stats:
            written["usage"] = tally.as_json() if options.continuous_usage_stats else None
        return written

    # These wait for the first output, because some clients time the first token by the first chunk.
    openings = [choice.opening() for choice in choices if isinstance(choice, ChatChoice)]

    def write(index: int, output: Output) -> bytes:
        events = b"".join(event(chunk(opening)) for opening in openings)
        openings.clear()
        tally.add(index, output)
        written = choices[index].chunk(output)
        return events + event(chunk(written)) if written else events

    def end() -> bytes:
        return event({**head, "choices": [], "usage": tally.as_json()}) + DONE if options.include_usage else DONE

    return EventResponse(job, write, end) if body.stream else WholeResponse(job, whole)
