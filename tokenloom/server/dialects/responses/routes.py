"""Creating, reading and deleting responses."""

from collections.abc import Callable
from functools import cache
from typing import Any

from fastapi import Request, Response
from pydantic import TypeAdapter

from tokenloom.chat import Conversation
from tokenloom.chat.pictures.sources import sources_in
from tokenloom.engine.output import Output
from tokenloom.errors import RequestError
from tokenloom.server.dialects.openai.logprobs import ChatScores
from tokenloom.server.dialects.responses.answers import Writer, response_of
from tokenloom.server.dialects.responses.bodies import ResponsesBody
from tokenloom.server.dialects.responses.items import Item, Reference
from tokenloom.server.dialects.responses.tools import Tools
from tokenloom.server.dialects.translation import MAY_STREAM, Translation
from tokenloom.server.errors import NotFoundError
from tokenloom.server.events import Json, encode
from tokenloom.server.job import current_ticket
from tokenloom.server.responses import EventResponse, WholeResponse
from tokenloom.server.routing import Router
from tokenloom.server.service import Service, TheService
from tokenloom.server.store import Stored

router = Router(prefix="/v1")

_NAMES = {"messages": "input", "prompt": "input", "reasoning_effort": "reasoning.effort"}
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)  # built at first use, to keep a start short
_GONE = "Responses are kept in memory, for each key, until newer ones need the room or the server restarts."


@router.post("/responses", responses=MAY_STREAM)
async def create_response(body: ResponsesBody, service: TheService) -> Response:
    """Write the assistant's next turn, in OpenAI's Responses API."""
    translation, context = Translation(body, service, names=_NAMES), _Context(body, service)
    translation.limit(body.max_output_tokens, "max_output_tokens")
    scored = bool(body.top_logprobs) or "message.output_text.logprobs" in (body.include or ())
    translation.fields |= {"logprobs": scored, "top_logprobs": body.top_logprobs or 0}
    async with translation.admitted():
        job, turn = await translation.chat(await service.offload(context.conversation))
    scores = ChatScores(service.runtime.vocabulary) if scored else None
    defaults = service.runtime.defaults.settings
    writer = Writer(body, translation.model, turn.reader(), scores, context.tools, defaults, context.keep)
    if body.stream:
        current_ticket.get().last_events = writer.fail
        return EventResponse(job, lambda _, output: writer.write(output), bytes, writer.heartbeat)

    def whole(answers: list[Output]) -> Json:
        writer.write(answers[0])
        return writer.response

    return WholeResponse(job, whole)


@router.post("/responses/input_tokens")
async def count_input_tokens(body: ResponsesBody, service: TheService) -> Json:
    """How many tokens the prompt of such a response has."""
    translation, context = Translation(body, service, names=_NAMES), _Context(body, service)
    with translation.renaming():
        count = await translation.count(await service.offload(context.conversation))
    return {"object": "response.input_tokens", "input_tokens": count}


@router.get("/responses/{response_id}")
async def get_response(response_id: str, service: TheService, request: Request) -> Response:
    """A stored response."""
    if request.query_params.get("stream", "false").lower() != "false":
        raise RequestError("stream", "is not supported for a stored response, whose events are not kept.")
    if not (stored := service.store.get(current_ticket.get().key, response_id)):
        raise _not_found(response_id)
    return Response(stored.response, media_type="application/json")


@router.delete("/responses/{response_id}")
async def delete_response(response_id: str, service: TheService) -> Json:
    """Forget a stored response."""
    if not service.store.delete(current_ticket.get().key, response_id):
        raise _not_found(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


def _not_found(response_id: str) -> NotFoundError:
    return NotFoundError(None, f"Response with id {response_id!r:.80} not found. {_GONE}")


class _Context:
    """What a request takes from the store, and what it leaves there."""

    def __init__(self, body: ResponsesBody, service: Service) -> None:
        ticket = current_ticket.get()
        self._body, self._store, self._key = body, service.store, ticket.key
        self._previous = self._find_previous(body.previous_response_id)
        self._referenced = {item.id: self._find_item(item.id) for item in body.items if isinstance(item, Reference)}
        self._history, self._sees = b"", service.runtime.chat.sees
        self.tools = Tools()
        earlier = [self._previous.history, *self._previous.output.values()] if self._previous else []
        referenced = [self._referenced[item.id] for item in body.items if isinstance(item, Reference)]
        self._config, self._stored_bytes = service.config, sum(map(len, earlier + referenced))
        ticket.body_bytes += self._stored_bytes
        self._past_text = ticket.body_bytes - service.config.max_body_bytes
        self._check_size(service.config.max_picture_bytes)
        service.picture_memory.hold(ticket, max(0, self._past_text - ticket.picture_bytes))

    def conversation(self) -> Conversation:
        """Runs off the event loop."""
        earlier: list[Item] = []
        if previous := self._previous:
            earlier = [
                *_adapter(list[Item]).validate_json(previous.history),
                *map(_adapter(Item).validate_json, previous.output.values()),
            ]
        items = [
            _adapter(Item).validate_json(self._referenced[item.id]) if isinstance(item, Reference) else item
            for item in self._body.items
        ]
        conversation = self._body.conversation(earlier, items, self.tools, self._sees)
        self._check_size(sum(source.size for source in sources_in(conversation.messages)))
        if self._body.store is not False:
            self._history = _adapter(list[Item]).dump_json(earlier + items, by_alias=True, exclude_unset=True)
        return conversation

    def keep(self, response: Json) -> None:
        if self._history:
            output = {item["id"]: encode(item) for item in response["output"]}
            self._store.put(self._key, response["id"], Stored(encode(response), self._history, output))

    def _check_size(self, picture_bytes: int) -> None:
        if self._stored_bytes and self._past_text > picture_bytes:
            limits = f"{self._config.max_body_bytes:,} bytes, and {self._config.max_picture_bytes:,} more for pictures"
            raise RequestError("input", f"with the stored items that it refers to, is over {limits}.")

    def _find_previous(self, name: str | None) -> Stored | None:
        if not name:
            return None
        if stored := self._store.get(self._key, name):
            return stored
        error = RequestError("previous_response_id", f"Previous response with id {name!r:.80} not found. {_GONE}")
        error.code = "previous_response_not_found"
        raise error

    def _find_item(self, name: str) -> bytes:
        stored = self._store.get(self._key, response_of(name))
        if not stored or name not in stored.output:
            raise NotFoundError("input", f"Item with id {name!r:.80} not found. {_GONE}")
        return stored.output[name]
