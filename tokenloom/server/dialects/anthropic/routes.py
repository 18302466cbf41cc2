"""Creating a message, and counting its prompt's tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from fastapi import Response

from tokenloom.chat import Conversation
from tokenloom.chat.prompt.results import UnpairedError
from tokenloom.engine.output import Output
from tokenloom.errors import ContextLengthError
from tokenloom.sampling.params import as_list
from tokenloom.server.dialects.anthropic.answers import Writer
from tokenloom.server.dialects.anthropic.bodies import CountBody, MessagesBody
from tokenloom.server.dialects.anthropic.tools import Tools
from tokenloom.server.dialects.anthropic.transcript import reworded
from tokenloom.server.dialects.translation import MAY_STREAM, Translation
from tokenloom.server.events import Json
from tokenloom.server.responses import EventResponse, WholeResponse
from tokenloom.server.routing import Router
from tokenloom.server.schemas import AnthropicErrorAnswer
from tokenloom.server.service import TheService

_ERRORS = {"model": AnthropicErrorAnswer}
_NAMES = {"prompt": "messages", "continue_final_message": "messages"}
_NAMES |= {"reasoning_effort": "thinking", "thinking_token_budget": "thinking.budget_tokens"}

router = Router(prefix="/v1", responses={"4XX": _ERRORS, "5XX": _ERRORS})


@router.post("/messages", responses=MAY_STREAM)
async def create_message(body: MessagesBody, service: TheService) -> Response:
    """Write the assistant's next turn, in Anthropic's Messages API."""
    translation = Translation(body, service, names=_NAMES)
    translation.limit(body.max_tokens, "max_tokens")
    if body.stop_sequences:
        translation.set("stop", [*body.stop_sequences, *(as_list(body.stop) or ())], "stop_sequences")
    with _rewording(body):
        async with translation.admitted():
            draft = await _draft(body, translation)
            try:
                job, turn = await translation.chat(draft.conversation)
            except ContextLengthError as error:
                if error.prompt_tokens > error.context:  # it may have been refused before it was read to its end
                    error.prompt_tokens = await translation.count(draft.conversation)
                raise
    writer = Writer(body, translation.model, turn.reader(), job.prompt_tokens, draft.tools, draft.edits)
    if body.stream:
        return EventResponse(job, lambda _, output: writer.write(output), bytes, writer.heartbeat)

    def whole(answers: list[Output]) -> Json:
        writer.write(answers[0])
        return writer.message

    return WholeResponse(job, whole)


@router.post("/messages/count_tokens")
async def count_tokens(body: CountBody, service: TheService) -> Json:
    """How many tokens the prompt of such a message has."""
    translation = Translation(body, service, names=_NAMES)
    with _rewording(body), translation.renaming():
        draft = await _draft(body, translation)
        count = await translation.count(draft.conversation)
    original = {"original_input_tokens": count + sum(edit["cleared_input_tokens"] for edit in draft.edits)}
    return {"input_tokens": count} | ({"context_management": original} if body.context_management else {})


class _Draft(NamedTuple):
    """A body's conversation, with the tools that it ends up with and the edits that `context_management` made."""

    conversation: Conversation
    tools: Tools
    edits: list[Json]


async def _draft(body: CountBody, translation: Translation) -> _Draft:
    tools, edits, offload = Tools(), list[Json](), translation.service.offload
    conversation = await offload(partial(body.conversation, tools, translation.runtime.chat.sees))
    conversation = await translation.with_pictures(conversation)
    if body.context_management:
        conversation, edits = await offload(partial(body.context_management.apply, conversation, translation.tokens_in))
    return _Draft(conversation, tools, edits)


@contextmanager
def _rewording(body: CountBody) -> Iterator[None]:
    try:
        yield
    except UnpairedError as error:
        raise reworded(error, body.messages) from None
