"""Creating, reading and deleting responses."""

import json

from fastapi import APIRouter, Response

from tokenloom.chat import Conversation
from tokenloom.engine.output import Output
from tokenloom.errors import RequestError
from tokenloom.server.dialects.openai.logprobs import ChatScores
from tokenloom.server.dialects.responses.answers import Writer, response_of
from tokenloom.server.dialects.responses.bodies import ResponsesBody
from tokenloom.server.dialects.translation import MAY_STREAM, Translation
from tokenloom.server.errors import NotFoundError
from tokenloom.server.events import Json, encode
from tokenloom.server.job import current_ticket
from tokenloom.server.responses import EventResponse, WholeResponse
from tokenloom.server.service import Service, TheService
from tokenloom.server.store import Stored

router = APIRouter(prefix="/v1")

_NAMES = {"messages": "input", "prompt": "input", "reasoning_effort": "reasoning.effort"}
_GONE = "Responses are kept in memory, for each key, until newer ones need the room or the server restarts."


@router.post("/responses", responses=MAY_STREAM)
async def create_response(body: ResponsesBody, service: TheService) -> Response:
    """Write the assistant's next turn, in OpenAI's Responses API."""
    translation, context = Translation(body, service, names=_NAMES), _Context(body, service)
    translation.limit(body.max_output_tokens, "max_output_tokens")
    scored = bool(body.top_logprobs) or "message.output_text.logprobs" in (body.include or ())
    translation.fields |= {"logprobs": scored, "top_logprobs": body.top_logprobs or 0}
    job, turn = await translation.chat(context.conversation)
    scores = ChatScores(service.runtime.vocabulary) if scored else None
    writer = Writer(body, translation.model, turn.reader(), scores, context.keep)
    if body.stream:
        current_ticket.get().last_events = writer.fail
        return EventResponse(job, lambda _, output: writer.write(output), bytes)

    def whole(answers: list[Output]) -> Json:
        writer.write(answers[0])
        return writer.response

    return WholeResponse(job, whole)


@router.post("/responses/input_tokens")
async def count_input_tokens(body: ResponsesBody, service: TheService) -> Json:
    """How many tokens the prompt of such a response has."""
    count = await Translation(body, service, names=_NAMES).count(_Context(body, service).conversation)
    return {"object": "response.input_tokens", "input_tokens": count}


@router.get("/responses/{response_id}")
async def get_response(response_id: str, service: TheService) -> Response:
    """A stored response."""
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
        self._referenced = {index: self._find_item(item) for index, item in enumerate(body.items) if _refers(item)}
        self._history = b""
        earlier = [self._previous.history, *self._previous.output.values()] if self._previous else []
        ticket.body_bytes += sum(map(len, [*earlier, *self._referenced.values()]))
        if ticket.body_bytes > (limit := service.config.max_body_bytes):
            raise RequestError("input", f"with the stored items that it refers to, is over {limit:,} bytes.")

    def conversation(self) -> Conversation:
        """Runs off the event loop."""
        previous, referenced = self._previous, self._referenced
        earlier = [*json.loads(previous.history), *map(json.loads, previous.output.values())] if previous else []
        items = [json.loads(referenced[i]) if i in referenced else item for i, item in enumerate(self._body.items)]
        conversation = self._body.conversation(earlier, items)
        if self._body.store is not False:
            self._history = encode(earlier + items)
        return conversation

    def keep(self, response: Json) -> None:
        if self._history:
            output = {item["id"]: encode(item) for item in response["output"]}
            self._store.put(self._key, response["id"], Stored(encode(response), self._history, output))

    def _find_previous(self, name: str | None) -> Stored | None:
        if not name:
            return None
        if stored := self._store.get(self._key, name):
            return stored
        error = RequestError("previous_response_id", f"Previous response with id {name!r:.80} not found. {_GONE}")
        error.code = "previous_response_not_found"
        raise error

    def _find_item(self, reference: Json) -> bytes:
        name = str(reference.get("id"))
        stored = self._store.get(self._key, response_of(name))
        if not stored or name not in stored.output:
            raise NotFoundError("input", f"Item with id {name!r:.80} not found. {_GONE}")
        return stored.output[name]


def _refers(item: Json) -> bool:
    return item.get("type") == "item_reference" or (item.get("type") is None and "id" in item and "role" not in item)
