"""From a dialect's body to the engine's requests, and from the engine's refusals back to the body's field names."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from tokenloom.chat.messages import LIMITS
from tokenloom.engine.intake import random_seed
from tokenloom.engine.request import Request
from tokenloom.errors import FieldName, RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.server.job import Job
from tokenloom.server.schemas import SamplingBody
from tokenloom.server.service import Service


class DialectBody(SamplingBody):
    """A protocol's fields that we do not declare are either hints, or features that we lack."""

    model_config = ConfigDict(extra="allow")  # `check_extras` sorts them

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # they never change an answer
    UNSUPPORTED: ClassVar[dict[str, Any]] = {}  # each with the value at which it asks for nothing

    model: str | None = Field(None, description="The served model's name, or an adapter's.")

    def check_extras(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED:
                if value is not None and value != self.UNSUPPORTED[name]:
                    raise RequestError(name, "is not supported by this server; leave it out.")
            elif name not in self.IGNORED:
                raise RequestError(name[:80], "is not a field of this route.")

    def constraints(self) -> dict[str, Constraint]:
        """Those that the body asks for, by the field that does."""
        return {} if self.regex is None else {"regex": Constraint("regex", self.regex)}


class Translation:
    """`fields` become the engine's Request. `names` are the body's names for them, where those differ."""

    def __init__(self, body: DialectBody, service: Service, n: int = 1) -> None:
        adapter = service.adapter_for(body.model)
        self.runtime = service.runtime
        self.runtime.require("generate")
        body.check_extras()
        self.body, self.service, self.n = body, service, n
        self.model = adapter or service.model_name
        self.fields = body.request_fields() | {"adapter": adapter, "default_do_sample": True}
        self.fields |= {"finish_match": bool(body.finish_match), "stop": body.stop or None}
        self.names: dict[str, str] = {}
        self.constrain(body.constraints())

    def set(self, field: str, value: Any, name: str) -> None:
        """Fill the Request's `field` on behalf of the body's field `name`."""
        self.fields[field], self.names[field] = value, name

    def constrain(self, constraints: dict[str, Constraint]) -> None:
        if len(constraints) > 1:
            first, second, *_ = constraints
            raise RequestError(second, "cannot be combined with ", FieldName(first), "; give at most one constraint.")
        for name, constraint in constraints.items():
            value = constraint.value
            if constraint.kind == "json_schema" and isinstance(value, str):
                try:
                    value = json.loads(value)
                except (ValueError, RecursionError):
                    value = None
                if value is None:
                    raise RequestError(name, "the schema is text that does not hold a JSON object.")
            self.set(constraint.kind, value, name)

    async def complete(self, prompts: list[Any]) -> Job:
        """Queue n answers to each prompt."""

        def tokenized(prompt: Any) -> Request:
            request = Request(prompt=prompt, **self.fields)
            if self.n == 1:
                return request
            return replace(
                request, prompt=self.runtime.intake.tokenize(prompt, self.body.add_special_tokens is not False)
            )

        return await self._start(len(prompts), lambda: list(map(tokenized, prompts)))

    async def _start(self, count: int, make: Callable[[], list[Request]]) -> Job:
        """`make` runs off the event loop, and gives a request for each of `count` prompts."""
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
            job = await self.service.start(answers, build, self.body.timeout, self.n)
        except RequestError as error:
            raise error.renamed(self.names) from None
        job.names = self.names
        return job
