"""From a body to the engine's requests, and from the engine's refusals back to the body's field names."""

import json
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from tokenloom.chat.messages import LIMITS
from tokenloom.engine.intake import random_seed
from tokenloom.engine.request import Request
from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.server.dialects.openai.bodies import OpenAIBody, check_model
from tokenloom.server.job import Job
from tokenloom.server.schemas import SamplingBody
from tokenloom.server.service import Service

_SHARED = SamplingBody.model_fields.keys() & {field.name for field in fields(Request)} - {"regex"}


class Translation:
    def __init__(self, body: OpenAIBody, service: Service) -> None:
        check_model(body.model, service.model_name)
        body.check_extras()
        self.body, self.service = body, service
        self.n = body.n or 1
        self.fields: dict[str, Any] = {name: getattr(body, name) for name in _SHARED}
        self.fields |= {"do_sample": True, "finish_match": bool(body.finish_match), "stop": body.stop or None}
        self.names: dict[str, str] = {}  # the body's, where they differ from the Request's
        self.set("max_length", body.max_tokens, "max_tokens")
        if body.ignore_eos or body.stop_token_ids:
            own = () if body.ignore_eos else service.runtime.vocabulary.end_tokens
            self.set("eos", [*own, *(body.stop_token_ids or ())], "stop_token_ids")

    def set(self, field: str, value: Any, name: str) -> None:
        """Fill the Request's `field` on behalf of the body's field `name`."""
        self.fields[field], self.names[field] = value, name

    def constrain(self, constraints: dict[str, Constraint]) -> None:
        if len(constraints) > 1:
            first, second, *_ = constraints
            raise RequestError(second, f"cannot be combined with {first}; give at most one constraint.")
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

    async def start(self, count: int, prompts: Callable[[], list[Any]]) -> Job:
        """Queue n answers to each of `count` prompts. `prompts` runs off the event loop, and may add fields."""
        blamed = "prompt" if count > self.n else "n"
        if count * self.n > LIMITS["answers"]:
            raise RequestError(
                blamed, f"asks for {count * self.n:,} answers, and at most {LIMITS['answers']:,} are allowed."
            )
        self.names["n"] = blamed

        def build() -> list[Request]:
            requests = []
            for prompt in prompts():
                first = Request(prompt=prompt, **self.fields)
                tokens = self.service.runtime.intake.tokenize(prompt)
                seed = random_seed() if first.seed is None else first.seed
                requests += [replace(first, prompt=tokens, seed=seed + i) for i in range(self.n)]
            return requests

        try:
            return await self.service.start(count * self.n, build, self.body.timeout)
        except RequestError as error:
            raise error.renamed(self.names) from None
