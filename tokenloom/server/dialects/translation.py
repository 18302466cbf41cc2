"""From a dialect's body to the engine's requests, and from the engine's refusals back to the body's field names."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from tokenloom.chat import Conversation, Turn
from tokenloom.chat.infill import Infill, overrun_stops
from tokenloom.chat.messages import LIMITS
from tokenloom.engine.intake import random_seed
from tokenloom.engine.output import Finish
from tokenloom.engine.request import Request
from tokenloom.errors import FieldName, RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.sampling.params import MAX_STOP_STRINGS, as_list
from tokenloom.server.dialects import peers
from tokenloom.server.errors import PASS_OVER, UNKNOWN_FIELD
from tokenloom.server.events import Json
from tokenloom.server.job import Job
from tokenloom.server.schemas import SamplingBody
from tokenloom.server.service import Service

MAY_STREAM: dict[int | str, Json] = {200: {"content": {"text/event-stream": {}}}}  # for the OpenAPI document


class DialectBody(SamplingBody):
    """A protocol's fields that we do not declare are either hints, or features that we lack."""

    model_config = ConfigDict(extra="allow")  # `check_extras` sorts them

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # they never change an answer
    UNSUPPORTED: ClassVar[dict[str, Any]] = {}  # each with the value at which it asks for nothing

    model: str | None = Field(None, description="The served model's name, or an adapter's.")
    repeat_penalty: float | None = Field(None, description="llama.cpp's and Ollama's name for repetition_penalty.")
    samplers: str | list[str] | None = Field(None, description="llama.cpp's. A filter that is not listed is off.")

    def check_extras(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED or name in peers.UNSUPPORTED:
                if value is not None and not self.asks_for_nothing(name, value):
                    raise RequestError(name, f"is not supported by this server; leave it out. {PASS_OVER}")
            elif name not in self.IGNORED and name not in peers.HINTS:
                raise RequestError(name[:80], UNKNOWN_FIELD)

    def asks_for_nothing(self, name: str, value: Any) -> bool:
        """Whether a feature that we lack would leave this request's answer as it is."""
        if name == "repeat_last_n" and self.either("repetition_penalty", "repeat_penalty")[0] in (None, 1):
            return True
        return value in ([self.UNSUPPORTED[name]] if name in self.UNSUPPORTED else peers.UNSUPPORTED[name])

    def constraints(self) -> dict[str, Constraint]:
        """Those that the body asks for, by the field that does."""
        return {} if self.regex is None else {"regex": Constraint("regex", self.regex)}


class Translation:
    """`fields` become the engine's Request. `names` are the body's names for them, where those differ."""

    def __init__(self, body: DialectBody, service: Service, n: int = 1, names: Mapping[str, str] | None = None) -> None:
        adapter = service.adapter_for(body.model)
        self.runtime = service.runtime
        self.runtime.require("generate")
        body.check_extras()
        self.body, self.service, self.n = body, service, n
        self.model = adapter or service.model_name
        self.fields: dict[str, Any] = body.request_fields() | {"adapter": adapter, "default_do_sample": True}
        self.fields |= {"finish_match": bool(body.finish_match), "stop": body.stop or None, "tenant": service.tenant}
        self.names = dict(names or {})
        self._may_shrink = False
        self.set("repetition_penalty", *body.either("repetition_penalty", "repeat_penalty"))
        if body.samplers is not None:
            off = peers.sampler_fields(body.samplers)
            self.fields |= off | ({"temperature": 0} if body.temperature == 0 else {})
        if self.fields.get("seed") == -1:  # llama.cpp's and vLLM's way to leave it out
            del self.fields["seed"]
        for name, constraint in checked(body.constraints()).items():
            self.set(constraint.kind, constraint.value, name)

    def set(self, field: str, value: Any, name: str) -> None:
        """Fill the Request's `field` on behalf of the body's field `name`."""
        self.fields[field], self.names[field] = value, name

    def limit(self, tokens: int | None, name: str) -> None:
        """End the answer after so many tokens or where the context does, whichever is sooner."""
        self.set("max_length", tokens, name)
        self._may_shrink = True

    def end_at(self, own: Iterable[int], more: Iterable[int] = ()) -> None:
        self.set("eos", [*own, *more], "stop_token_ids")

    def infill(self, suffix: str, name: str, ignore_eos: bool, more_ends: Iterable[int] = ()) -> Infill:
        """End the answer with the gap before `suffix`, the body's field `name`. Returns what writes the prompt."""
        if (infill := self.runtime.infill) is None:
            problem = "cannot be served, because this model has no tokens to fill in the middle. Serve one that has"
            raise RequestError(name, f"{problem}, such as Granite, Qwen Coder or StarCoder.")
        if ignore_eos:
            self.end_at((), more_ends)
        elif not self.body.constraints():  # a constraint decides for itself where its match ends
            self.end_at(infill.end_tokens, more_ends)
            given = as_list(self.body.stop) or []
            if not self.body.include_stop_str_in_output:
                self.fields["stop"] = given + overrun_stops(suffix)[: max(0, MAX_STOP_STRINGS - len(given))]
        self.names["messages"] = self.names.get("prompt", "prompt")
        return infill

    async def complete(self, prompts: list[Any], write: Callable[[Any], list[int]] | None = None) -> Job:
        """Queue n answers to each prompt, or to the tokens that `write` makes of it."""

        def tokenized(prompt: Any) -> Request:
            if write:
                return self._within_context(Request(prompt=write(prompt), **self.fields))
            request = Request(prompt=prompt, **self.fields)
            if self.n == 1:
                return request
            return replace(
                request, prompt=self.runtime.intake.tokenize(prompt, self.body.add_special_tokens is not False)
            )

        return await self._start(len(prompts), lambda: list(map(tokenized, prompts)), plain=not write)

    async def chat(self, conversation: Callable[[], Conversation]) -> tuple[Job, Turn]:
        """Queue n answers to a conversation, which is put together off the event loop."""
        turns: list[Turn] = []
        self.fields.pop("add_special_tokens", None)  # the conversation has it

        def make() -> list[Request]:
            turns.append(self.runtime.chat.prepare(conversation(), default_max_length=None, **self.fields))
            return [self._within_context(turns[0].request)]

        return await self._start(1, make), turns[0]

    async def count(self, conversation: Callable[[], Conversation]) -> int:
        """The tokens of a conversation's prompt, counted off the event loop."""
        try:
            return await self.service.offload(lambda: self.tokens_in(conversation()))
        except RequestError as error:
            raise error.renamed(self.names) from None

    def tokens_in(self, conversation: Conversation) -> int:
        request = Request(prompt="", **self.fields)
        return len(self.runtime.chat.encode(conversation, request.json_schema, request.cache_scope))

    def _within_context(self, request: Request) -> Request:
        room = self.runtime.context - len(request.prompt)
        if self._may_shrink and (request.max_length or 0) > room:
            # With too little room, the engine blames the prompt or min_tokens once there is no limit to blame.
            return replace(request, max_length=room if room >= (request.min_tokens or 1) else None)
        return request

    async def _start(self, count: int, make: Callable[[], list[Request]], plain: bool = False) -> Job:
        """`make` gives a request for each of `count` prompts."""
        blamed = self.names["n"] = "prompt" if count > self.n else "n"
        if (answers := count * self.n) > LIMITS["answers"]:
            raise RequestError(blamed, f"asks for {answers:,} answers, and at most {LIMITS['answers']:,} are allowed.")

        def choices(request: Request) -> list[Request]:
            if self.n == 1:
                return [request]
            seed = random_seed() if request.seed is None else request.seed
            return [replace(request, seed=seed + i) for i in range(self.n)]

        def build() -> list[Request]:
            return [choice for request in make() for choice in choices(request)]

        try:
            job = await self.service.start(answers, build, self.body.timeout, n=self.n, plain=plain)
        except RequestError as error:
            raise error.renamed(self.names) from None
        job.names = self.names
        return job


def checked(constraints: dict[str, Constraint]) -> dict[str, Constraint]:
    """A body's one constraint, if it has one, with a schema that came as text read."""
    if len(constraints) > 1:
        first, second, *_ = constraints
        raise RequestError(second, "cannot be combined with ", FieldName(first), "; give at most one constraint.")
    for name, constraint in constraints.items():
        if constraint.kind == "json_schema" and isinstance(constraint.value, str):
            try:
                schema = json.loads(constraint.value)
            except (ValueError, RecursionError):
                schema = None
            if schema is None:
                raise RequestError(name, "the schema is text that does not hold a JSON object.")
            return {name: Constraint("json_schema", schema)}
    return constraints


def finish_extras(finish: Finish) -> Json:
    """Fields of our own that every dialect adds to its answer, when there is something to say."""
    extras: Json = {"steered": finish.steered, "warnings": list(finish.warnings)}
    return {name: value for name, value in extras.items() if value}
