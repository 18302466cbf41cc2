"""Answers in OpenAI's shapes. A whole answer is written by the same code as a stream's chunks, so the two agree."""

import secrets
import time
from collections.abc import Sequence

from fastapi import Response

from tokenloom.chat import End, Event, Reasoning, Text, ToolCall, Turn
from tokenloom.chat.prompt.results import MissingResultError, UnknownCallError
from tokenloom.engine.output import Output
from tokenloom.errors import TokenloomError
from tokenloom.server.dialects.custom_input import InputDecoder
from tokenloom.server.dialects.openai.bodies import ChatBody, OpenAIBody
from tokenloom.server.dialects.openai.logprobs import ChatScores, TextScores
from tokenloom.server.dialects.translation import finish_extras
from tokenloom.server.errors import ErrorFormat
from tokenloom.server.events import DONE, Json, encode, event
from tokenloom.server.job import Job
from tokenloom.server.responses import EventResponse, WholeResponse

_GAP = secrets.token_hex(16)  # stands for the text, in a chunk that is written once and used for every token


class ChatErrors(ErrorFormat):
    def message(self, error: TokenloomError) -> str:
        """Agents look for OpenAI's words, to know that they must mend their history."""
        if isinstance(error, MissingResultError):
            return (
                f"{error} An assistant message with 'tool_calls' must be followed by tool messages responding to each "
                "'tool_call_id'. The following tool_call_ids did not have response messages: "
                f"{', '.join(error.call_ids):.400}"
            )
        if isinstance(error, UnknownCallError):
            return (
                f"{error} Invalid parameter: messages with role 'tool' must be a response to a preceding message with "
                f"'tool_calls'. 'tool_call_id' of {error.call_ids[0]!r:.80} not found in 'tool_calls' of previous "
                "message."
            )
        return super().message(error)


class TextChoice:
    """Writes one answer of a completion."""

    reasoning_tokens = 0

    def __init__(self, index: int, echo: str, scores: TextScores | None) -> None:
        self._index, self._echo, self._scores = index, echo, scores

    def whole(self, output: Output) -> Json:
        text, self._echo = self._echo + output.text, ""
        choice = self.plain(text) | {"logprobs": self._scores and self._scores.write(output)}
        if finish := output.finish:
            choice |= {"finish_reason": finish.finish_reason, "seed": finish.seed}
        return choice

    def chunk(self, output: Output) -> Json | str:
        """What the output adds, or only its text if that is all."""
        return self.whole(output) if output.finish or self._echo or self._scores else output.text

    def plain(self, text: str) -> Json:
        return {"index": self._index, "text": text, "logprobs": None, "finish_reason": None}


class ChatChoice:
    """Writes one answer of a chat. `custom` names the tools whose input is text."""

    def __init__(self, index: int, turn: Turn, custom: frozenset[str], scores: ChatScores | None) -> None:
        self._index, self._reader, self._may_call, self._scores = index, turn.reader(), turn.may_call, scores
        self._custom, self._calls = custom, 0
        self._input: InputDecoder | None = None  # if the last call is of a custom tool
        self.reasoning_tokens = 0

    def whole(self, output: Output) -> Json:
        choice = self._write(self._reader.read(output), output)
        message = choice["message"] = {"role": "assistant", "content": None, "refusal": None} | choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        return choice

    def opening(self) -> Json:
        """A chunk of its own, since OpenAI's SDK counts the log-probabilities of a first chunk twice."""
        return self.plain("") | {"delta": {"role": "assistant", "content": None if self._may_call else ""}}

    def chunk(self, output: Output) -> Json | str:
        """What the output adds, or only its text if that is all."""
        events = self._reader.read(output)
        if not self._scores:
            if not events:
                return ""
            if len(events) == 1 and isinstance(events[0], Text):
                return events[0].text
        return self._write(events, output)

    def plain(self, text: str) -> Json:
        delta = {"content": text} if text else {}
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _write(self, events: list[Event], output: Output) -> Json:
        choice: Json = self.plain("") | {"logprobs": self._scores and self._scores.write(output)}
        delta: Json = choice["delta"]
        for each in events:
            match each:
                case Text(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text):
                    delta["reasoning_content"] = delta.get("reasoning_content", "") + text
                case ToolCall():
                    self._add_call(delta.setdefault("tool_calls", []), each)
                case End() if output.finish:
                    choice |= {"finish_reason": each.reason, "seed": output.finish.seed}
                    self.reasoning_tokens = each.reasoning_tokens
                    if not self._calls:
                        delta.setdefault("content", "")
        return choice

    def _add_call(self, calls: list[Json], piece: ToolCall) -> None:
        if is_new := piece.index == self._calls:
            self._calls += 1
            self._input = InputDecoder() if piece.name in self._custom else None
        kind, field = ("custom", "input") if self._input else ("function", "arguments")
        if is_new:
            calls.append({"index": piece.index, "id": piece.id, "type": kind, kind: {"name": piece.name, field: ""}})
        elif not calls:
            calls.append({"index": piece.index, kind: {field: ""}})
        calls[-1][kind][field] += self._input.push(piece.arguments) if self._input else piece.arguments


class Writer:
    """Writes a job's answers, with one of `choices` for each."""

    def __init__(self, job: Job, body: OpenAIBody, model: str, choices: Sequence[TextChoice | ChatChoice]) -> None:
        self._job, self._body, self._choices = job, body, choices
        self._is_chat = isinstance(body, ChatBody)
        prefix, kind = "cmpl", "text_completion"
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: Json = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind}
        self._head |= {"created": int(time.time()), "model": model}
        options = body.stream_options
        self._usage_at_end = bool(options and options.include_usage)
        self._usage_throughout = bool(options and options.continuous_usage_stats)
        self._only_text = not (self._usage_throughout or body.return_token_ids)
        self._frames: dict[int, list[bytes]] = {}  # for each answer, a chunk's bytes before and after its text
        self._unsent_prompts = dict(enumerate(job.prompts)) if body.return_token_ids else {}
        self._opened = not self._is_chat
        self._new_tokens = self._cached_tokens = 0

    def respond(self) -> Response:
        if self._body.stream:
            return EventResponse(self._job, self._write, self._end)
        return WholeResponse(self._job, self._whole)

    def _whole(self, answers: list[Output]) -> Json:
        whole: Json = {**self._head, "choices": []}
        for index, answer in enumerate(answers):
            self._new_tokens += len(answer.token_ids)
            self._add_choice(whole, self._choices[index].whole(answer), answer)
        return whole | {"usage": self._usage()}

    def _write(self, index: int, output: Output) -> bytes:
        if not self._opened:  # only now, because some clients time the first token by the first chunk
            return self._open() + self._write(index, output)
        self._new_tokens += len(output.token_ids)
        written = self._choices[index].chunk(output)
        if not isinstance(written, str):
            return self._chunk(written, output)
        if not (written or self._body.return_token_ids):
            return b""
        if not self._only_text:
            return self._chunk(self._choices[index].plain(written), output)
        if index not in self._frames:
            self._frames[index] = self._chunk(self._choices[index].plain(_GAP)).split(encode(_GAP))
        return encode(written).join(self._frames[index])

    def _open(self) -> bytes:
        self._opened = True
        return b"".join(self._chunk(choice.opening()) for choice in self._choices if isinstance(choice, ChatChoice))

    def _end(self) -> bytes:
        return event({**self._head, "choices": [], "usage": self._usage()}) + DONE if self._usage_at_end else DONE

    def _chunk(self, choice: Json, output: Output | None = None) -> bytes:
        chunk: Json = {**self._head, "choices": []}
        self._add_choice(chunk, choice, output)
        if self._usage_at_end or self._usage_throughout:
            chunk["usage"] = self._usage() if self._usage_throughout else None
        return event(chunk)

    def _add_choice(self, answer: Json, choice: Json, output: Output | None) -> None:
        answer["choices"].append(choice)
        if prompt := self._unsent_prompts.pop(choice["index"], None):  # these stand where vLLM puts them
            (answer if self._is_chat else choice)["prompt_token_ids"] = prompt
        if output and self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        if output and (finish := output.finish):
            choice |= finish_extras(finish)
            if "warnings" in choice:
                answer["warnings"] = choice.pop("warnings")
            if choice["index"] % (self._body.n or 1) == 0:  # a prompt counts once, however many answers it has
                self._cached_tokens += finish.usage.cached_tokens

    def _usage(self) -> Json:
        prompt, new = self._job.prompt_tokens, self._new_tokens
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        usage["prompt_tokens_details"] = {"cached_tokens": self._cached_tokens}
        if self._is_chat:
            reasoning = sum(choice.reasoning_tokens for choice in self._choices)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage
