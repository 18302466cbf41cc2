"""From a dialect's body to the engine's requests, and from the engine's refusals back to the body's field names."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tokenloom.chat import Conversation, Turn
from tokenloom.chat.infill import Infill, overrun_stops
from tokenloom.chat.messages import LIMITS
from tokenloom.engine.intake import random_seed
from tokenloom.engine.output import Finish
from tokenloom.engine.request import Request
from tokenloom.errors import RequestError
from tokenloom.sampling.params import MAX_STOP_STRINGS, as_list
from tokenloom.server.dialects import peers
from tokenloom.server.dialects.body import DialectBody, checked
from tokenloom.server.events import Json
from tokenloom.server.job import Job, current_ticket
from tokenloom.server.pictures import open_pictures
from tokenloom.server.service import TINY_BODY, Service

MAY_STREAM: dict[int | str, Json] = {200: {"content": {"text/event-stream": {}}}}  # for the OpenAPI document


class Translation:
    """`fields` become the engine's Request. `names` are the body's names for them, where those differ."""

    def __init__(self, body: DialectBody, service: Service, n: int = 1, names: Mapping[str, str] | None = None) -> None:
        adapter = service.adapter_for(body.model)
        self.runtime = service.runtime
        body.check_extras()
        self.body, self.service, self.n = body, service, n
        self.model = adapter or service.model_name
        self.fields: dict[str, Any] = body.request_fields() | {"adapter": adapter, "default_do_sample": True}
        self.fields |= {"finish_match": bool(body.finish_match), "stop": body.stop or None, "tenant": service.tenant}
        self.names = dict(names or {})
        self._may_shrink = self._opened = False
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
        """End the answer after so many tokens or where the context does, whichever is sooner. The prompt is tokens."""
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

    @contextmanager
    def renaming(self) -> Iterator[None]:
        """Errors in the block get the body's names for their fields."""
        try:
            yield
        except RequestError as error:
            raise error.renamed(self.names) from None

    @asynccontextmanager
    async def admitted(self, prompts: int = 1) -> AsyncIterator[None]:
        """Take places in the queue for n answers to each prompt. The block ends with `complete` or `chat`."""
        blamed = self.names["n"] = "prompt" if prompts > self.n else "n"
        if (answers := prompts * self.n) > LIMITS["answers"]:
            raise RequestError(blamed, f"asks for {answers:,} answers, and at most {LIMITS['answers']:,} are allowed.")
        with self.renaming():
            async with self.service.admitted(answers, self.body.timeout):
                yield

    async def complete(self, prompts: list[Any]) -> Job:
        def requests() -> list[Request]:
            return [choice for prompt in prompts for choice in self._choices(Request(prompt=prompt, **self.fields))]

        return await self._submit(await self.service.offload(requests, TINY_BODY if len(prompts) * self.n == 1 else -1))

    async def chat(self, conversation: Conversation) -> tuple[Job, Turn]:
        self.fields.pop("add_special_tokens", None)  # the conversation has it
        chat, conversation = self.runtime.chat, await self.with_pictures(conversation)

        def plan() -> tuple[Turn, list[Request]]:
            turn = chat.plan(conversation, default_max_length=None, **self.fields)
            return turn, self._choices(turn.request)

        def add_pictures(turn: Turn) -> tuple[Turn, list[Request]]:
            whole = chat.add_pictures(turn)
            return whole, self._choices(whole.request)

        turn, requests = await self.service.offload(plan)
        if turn.pixels:
            lane = self.service.lanes.for_pictures(turn.pixels)
            turn, requests = await lane.run(current_ticket.get().key, partial(add_pictures, turn))
        return await self._submit(requests), turn

    async def with_pictures(self, conversation: Conversation) -> Conversation:
        """With its pictures fetched and opened. Whatever comes later is made from the result of the first call."""
        opened, self._opened = self._opened, True
        return conversation if opened else await open_pictures(conversation, self.service)

    async def count(self, conversation: Conversation) -> int:
        return await self.service.offload(partial(self.tokens_in, await self.with_pictures(conversation)))

    def tokens_in(self, conversation: Conversation) -> int:
        """Off the event loop, and after `with_pictures`."""
        request = Request(prompt="", **self.fields)
        return len(self.runtime.chat.encode(conversation, request.json_schema, request.cache_scope))

    def _choices(self, request: Request) -> list[Request]:
        """One for each of a prompt's n answers."""
        if self._may_shrink and (request.max_length or 0) > (room := self.runtime.context - len(request.prompt)):
            # With too little room, the engine blames the prompt or min_tokens once there is no limit to blame.
            request = replace(request, max_length=room if room >= (request.min_tokens or 1) else None)
        if self.n == 1:
            return [request]
        prompt = request.prompt
        if isinstance(prompt, str):  # once for all answers
            prompt = self.runtime.intake.tokenize(prompt, request.add_special_tokens is not False)
        seed = random_seed() if request.seed is None else request.seed
        return [replace(request, prompt=prompt, seed=seed + i) for i in range(self.n)]

    async def _submit(self, requests: list[Request]) -> Job:
        job = await self.service.submit(requests, self.n)
        job.names = self.names
        return job


def finish_extras(finish: Finish) -> Json:
    """Fields of our own that every dialect adds to its answer, when there is something to say."""
    extras: Json = {"steered": finish.steered, "warnings": list(finish.warnings)}
    return {name: value for name, value in extras.items() if value}
