"""A model in the caller's own process, behind the same engine as the server's."""

import os
import queue
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import fields as fields_of
from dataclasses import replace
from typing import Any, Self

from tqdm.auto import tqdm

from tokenloom.config import DEFAULT_MODEL, EngineConfig
from tokenloom.engine.output import Output, join
from tokenloom.engine.request import Request
from tokenloom.engine.worker import Admission
from tokenloom.errors import OverloadedError, RequestError, UnavailableError
from tokenloom.runtime import Runtime

# The fields of /generate: the others of a Request serve the OpenAI routes.
FIELDS = {each.name for each in fields_of(Request)} - {
    "prompt",
    "top_logprobs",
    "prompt_logprobs",
    "default_max_length",
}
# Over HTTP the schema checks these types. Request checks the rest.
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("do_sample", "finish_match", "token_healing", "echo", "logprobs"), (bool, "True or False")),
    **dict.fromkeys(("regex", "grammar"), (str, "text")),
    "logit_bias": (Mapping, "a dict from token id to bias"),
    "json_schema": (Mapping | bool, "a dict, such as a pydantic model's model_json_schema()"),
    "choice": (list | tuple, "a list of texts"),
}


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> "Model":
    """Load a Hub name or a folder. `settings` are the model's flags of `tokenloom serve`, as in dtype="float32"."""
    return Model(Runtime(EngineConfig(model=os.fspath(model), **settings)))


class Model:
    """What `tokenloom.load` returns. Threads may share it, and their prompts are batched together.

    A prompt is text, a list of token ids, or a list of chat messages. Fields and answers are those of /generate.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._loaded: Runtime | None = runtime
        # The worker's thread would otherwise hold the weights for ever.
        self._stop = weakref.finalize(self, runtime.close)

    def generate(self, prompt: Any, *, progress: bool = True, **fields: Any) -> Any:
        """The answer to one prompt, as a dict. For a list of prompts, run as a batch, a list of answers in order."""
        fields, prompt = _given(fields), _plain(prompt)
        if not isinstance(prompt, list) or (prompt and isinstance(prompt[0], int | Mapping)):
            return self._answers([self._request(prompt, fields)], progress=False)[0]
        return self._answers([self._checked(index, each, fields) for index, each in enumerate(prompt)], progress)

    def stream(self, prompt: Any, **fields: Any) -> Generator[dict[str, Any], None, None]:
        """The answer to one prompt, as events with `text` and `token_ids`. Leaving early stops the work."""
        request = self._request(_plain(prompt), _given(fields))

        def events() -> Generator[dict[str, Any], None, None]:
            with closing(self._run([request])) as outputs:
                for _, output in outputs:
                    yield output.as_json()

        return events()

    def close(self) -> None:
        """Stop all work and free the model's memory."""
        self._stop()
        self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _runtime(self) -> Runtime:
        if self._loaded is None:
            raise UnavailableError("The model has been closed.")
        return self._loaded

    def _request(self, prompt: Any, fields: dict[str, Any]) -> Request:
        if not isinstance(prompt, str | list):
            raise RequestError("prompt", f"must be text, token ids or chat messages, not {type(prompt).__name__}.")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
            prompt = self._runtime.chat.encode(prompt)
        return Request(prompt=prompt, **fields)

    def _checked(self, index: int, prompt: Any, fields: dict[str, Any]) -> Request:
        """A bad prompt is refused before hours go into those ahead of it. Constraints are too large to build ahead."""
        try:
            request = self._request(_plain(prompt), fields)
            self._runtime.intake.prepare(replace(request, regex=None, json_schema=None, choice=None, grammar=None))
        except RequestError as error:
            raise RequestError(error.param, f"{error.problem} (At index {index} of the prompts.)") from None
        return request

    def _answers(self, requests: list[Request], progress: bool) -> list[dict[str, Any]]:
        parts: dict[int, list[Output]] = {}
        answers: dict[int, dict[str, Any]] = {}
        bar = tqdm(total=len(requests), unit="prompt", disable=not progress)
        with bar, closing(self._run(requests)) as outputs:
            for index, output in outputs:
                parts.setdefault(index, []).append(output)
                if output.finish:
                    answers[index] = join(parts.pop(index)).as_json()
                    bar.update()
        return [answers[index] for index in range(len(requests))]

    def _run(self, requests: list[Request]) -> Generator[tuple[int, Output], None, None]:
        """Each output with its request's index, as they come. Just enough are queued to keep the batch full."""
        runtime = self._runtime
        pending = deque(enumerate(requests))
        inbox: queue.SimpleQueue[list[Output]] = queue.SimpleQueue()
        places: dict[int, Admission] = {}
        indices: dict[int, int] = {}  # by sequence
        try:
            while pending or places:
                while pending and len(places) < 2 * runtime.policy.max_running:
                    try:
                        places[pending[0][0]] = runtime.worker.admit(1)
                    except OverloadedError:
                        if not places:
                            raise
                        break
                    index, request = pending.popleft()
                    sequence = runtime.intake.prepare(request)
                    indices[sequence.id] = index
                    places[index].submit([sequence], inbox.put)
                for output in inbox.get():
                    if output.error:
                        raise output.error
                    if output.finish:
                        places.pop(indices[output.id]).close()
                    yield indices[output.id], output
        finally:
            for place in places.values():
                place.close()


def _plain(prompt: Any) -> Any:
    """Tensors, arrays, tuples and generators as lists. Bytes are left to be refused, or they would pass for ids."""
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes | bytearray | Mapping):
        return [each.tolist() if hasattr(each, "tolist") else each for each in prompt]
    return prompt


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    for name, value in fields.items():
        if name not in FIELDS:
            raise RequestError(name, f"is not a field. The fields are {', '.join(sorted(FIELDS))}.")
        if value is not None and name in _TYPES and not isinstance(value, _TYPES[name][0]):
            raise RequestError(name, f"must be {_TYPES[name][1]}.")
    given = {name: value for name, value in fields.items() if value is not None}
    Request(prompt="", **given)  # so that a bad value is not blamed on the first prompt
    return given
