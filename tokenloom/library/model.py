"""A model in the caller's own process, behind the same engine as the server's."""

import os
import weakref
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokenloom.chat import Conversation, End, Event, Reasoning, Text, ToolCall, Turn, gather
from tokenloom.config import DEFAULT_MODEL, EngineConfig
from tokenloom.engine.output import Output, join
from tokenloom.engine.pooler import Pooler
from tokenloom.engine.request import Request
from tokenloom.errors import RequestError, UnavailableError
from tokenloom.library.arguments import (
    CHAT_FIELDS,
    CONVERSATION_FIELDS,
    GENERATE_FIELDS,
    at_index,
    given_fields,
    is_several,
    plain,
)
from tokenloom.library.running import outputs_of, request_of, whole_answers
from tokenloom.models.checkpoints.source import remembering
from tokenloom.runtime.runtime import Runtime

Json = dict[str, Any]

_EVENT_TYPES = {Text: "text", Reasoning: "reasoning", ToolCall: "tool_call"}


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> "Model":
    """Load whatever `tokenloom serve` can. `settings` are that command's flags for the model, as in dtype="float32"."""
    with remembering({}):  # an encoder of pictures is read at the first picture, and must be of this commit
        return Model(Runtime(EngineConfig(model=os.fspath(model), **settings)))


class Model:
    """What `tokenloom.load` returns. Threads may share it, and their prompts are batched together.

    A prompt is text, a list of token ids, or a list of chat messages. Fields and answers are those of /generate.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._loaded: Runtime | None = runtime
        # The worker's thread would otherwise hold the weights for ever.
        self._stop = weakref.finalize(self, runtime.unload)

    def generate(self, prompt: Any, *, progress: bool = True, **fields: Any) -> Any:
        """The answer to one prompt, as a dict. For a list of prompts, run as a batch, a list of answers in order."""
        runtime, fields, prompt = (
            self._runtime("generate", fields),
            given_fields(fields, GENERATE_FIELDS),
            plain(prompt),
        )
        if not is_several(prompt):
            return whole_answers(runtime, [_request(runtime, prompt, fields)], progress=False)[0].as_json()
        requests = []
        for index, each in enumerate(prompt):
            with at_index(index):
                requests.append(_request(runtime, plain(each), fields))
                _check_ahead(runtime, requests[-1])
        return [answer.as_json() for answer in whole_answers(runtime, requests, progress)]

    def stream(self, prompt: Any, **fields: Any) -> Generator[Json, None, None]:
        """The answer to one prompt, as events with `text` and `token_ids`. Leaving early stops the work."""
        runtime = self._runtime("generate", fields)
        request = request_of(runtime, _request(runtime, plain(prompt), given_fields(fields, GENERATE_FIELDS)))

        def events() -> Generator[Json, None, None]:
            with closing(outputs_of(self._runtime("generate", fields), [request])) as outputs:
                for _, output in outputs:
                    yield output.as_json()

        return events()

    def chat(self, messages: Any, *, progress: bool = True, **fields: Any) -> Any:
        """The assistant's next turn, whose `message` has the content, the reasoning and the tool calls apart.

        Messages, `tools` and `tool_choice` are in OpenAI's shapes. A list of conversations gives a list of answers.
        """
        runtime, fields, messages = (
            self._runtime("generate", fields),
            given_fields(fields, CHAT_FIELDS),
            plain(messages),
        )
        if not is_several(messages):
            turn = _turn(runtime, messages, fields)
            return _chat_answer(turn, whole_answers(runtime, [turn], progress=False)[0])
        turns = []
        for index, each in enumerate(messages):
            with at_index(index):
                turns.append(_turn(runtime, plain(each), fields))
                _check_ahead(runtime, turns[-1])
        return list(map(_chat_answer, turns, whole_answers(runtime, turns, progress)))

    def stream_chat(self, messages: Any, **fields: Any) -> Generator[Json, None, None]:
        """One turn, as events whose `type` is reasoning, text or tool_call. The last, `end`, has chat's answer."""
        runtime = self._runtime("generate", fields)
        turn = runtime.chat.add_pictures(_turn(runtime, plain(messages), given_fields(fields, CHAT_FIELDS)))

        def events() -> Generator[Json, None, None]:
            reader, parts, seen = turn.reader(), [], []
            with closing(outputs_of(self._runtime("generate", fields), [turn.request])) as outputs:
                for _, output in outputs:
                    parts.append(output)
                    for event in reader.read(output):
                        seen.append(event)
                        if isinstance(event, End):
                            yield {"type": "end", **_chat_json(seen, join(parts))}
                        else:
                            yield {"type": _EVENT_TYPES[type(event)], **asdict(event)}

        return events()

    def embed(
        self,
        texts: Any,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool | int | None = None,
        adapter: str | None = None,
        progress: bool = True,
    ) -> NDArray[np.float32]:
        """One text's vector or, for a list of texts, an array [texts, dimensions]."""
        runtime, texts = self._runtime("embed"), plain(texts)
        pooler = _pooler(runtime, prompt_name, truncate, adapter, dimensions)
        several = is_several(texts)
        try:
            requests = pooler.embedding_requests(texts if several else [texts])
        except RequestError as error:
            raise error.renamed({"input": "texts"}) from None
        vectors = [pooler.vector(each) for each in whole_answers(runtime, requests, progress and several, "text")]
        array = np.array(vectors, np.float32).reshape(len(vectors), dimensions or pooler.pipeline.dimensions)
        return array if several else array[0]

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        truncate: bool | int | None = None,
        adapter: str | None = None,
        progress: bool = False,
    ) -> list[Json]:
        """Each document's `index` and `relevance_score`, best first."""
        runtime, texts = self._runtime("rerank"), plain(documents)
        if not isinstance(texts, list):
            raise RequestError("documents", "must be a list of texts.")
        if top_n is not None and (type(top_n) is not int or top_n < 0):
            raise RequestError("top_n", "must be an integer, 0 or more.")
        pooler = _pooler(runtime, prompt_name, truncate, adapter)
        return pooler.ranking(whole_answers(runtime, pooler.rerank_requests(query, texts), progress, "text"), top_n)

    def close(self) -> None:
        """Stop all work and free the model's memory."""
        self._loaded = None
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _runtime(self, task: str, fields: Json | None = None) -> Runtime:
        if self._loaded is None:
            raise UnavailableError("The model has been closed.")
        self._loaded.require(task)
        return self._loaded.adapted((fields or {}).get("adapter"))


def _pooler(
    runtime: Runtime, prompt_name: str | None, truncate: int | None, adapter: str | None, dimensions: int | None = None
) -> Pooler:
    truncate = runtime.config.truncate_inputs if truncate is None else truncate
    return Pooler(
        pipeline=runtime.pipeline,
        context=runtime.context,
        prompt_name=prompt_name,
        truncate=truncate,
        dimensions=dimensions,
        adapter=adapter,
    )


def _request(runtime: Runtime, prompt: Any, fields: Json) -> Request | Turn:
    if not isinstance(prompt, str | list):
        raise RequestError("prompt", f"must be text, token ids or chat messages, not {type(prompt).__name__}.")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
        return runtime.chat.plan(Conversation(messages=prompt), as_text=True, **fields)
    return Request(prompt=prompt, **fields)


def _turn(runtime: Runtime, messages: Any, fields: Json) -> Turn:
    if not isinstance(messages, list):
        raise RequestError("messages", 'must be a list, as in [{"role": "user", "content": "Hello!"}].')
    conversation = Conversation(
        messages=messages, **{name: fields[name] for name in fields.keys() & CONVERSATION_FIELDS}
    )
    others = {name: value for name, value in fields.items() if name not in CONVERSATION_FIELDS}
    return runtime.chat.plan(conversation, default_max_length=None, **others)


def _check_ahead(runtime: Runtime, asked: Request | Turn) -> None:
    """A bad prompt is refused before hours go into those ahead of it. Constraints are too large to build ahead."""
    request = request_of(runtime, asked)
    runtime.intake.prepare(replace(request, regex=None, json_schema=None, choice=None, grammar=None, compiled=None))


def _chat_answer(turn: Turn, output: Output) -> Json:
    return _chat_json(turn.read(output), output)


def _chat_json(events: list[Event], output: Output) -> Json:
    message = gather(events)
    answer: Json = output.as_json() | {"text": message.content, "finish_reason": message.end.reason}
    answer["usage"]["reasoning_tokens"] = message.end.reasoning_tokens
    return {"message": message.as_json(), **answer}
