"""Creating a message, and counting its prompt's tokens."""

from fastapi import APIRouter, Response

from tokenloom.engine.output import Output
from tokenloom.sampling.params import as_list
from tokenloom.server.dialects.anthropic.answers import Writer
from tokenloom.server.dialects.anthropic.bodies import CountBody, MessagesBody
from tokenloom.server.dialects.translation import MAY_STREAM, Translation
from tokenloom.server.events import Json
from tokenloom.server.responses import EventResponse, WholeResponse
from tokenloom.server.schemas import AnthropicErrorAnswer
from tokenloom.server.service import TheService

_ERRORS = {"model": AnthropicErrorAnswer}
_NAMES = {"prompt": "messages", "continue_final_message": "messages"}
_NAMES |= {"reasoning_effort": "thinking", "thinking_token_budget": "thinking.budget_tokens"}

router = APIRouter(prefix="/v1", responses={"4XX": _ERRORS, "5XX": _ERRORS})


@router.post("/messages", responses=MAY_STREAM)
async def create_message(body: MessagesBody, service: TheService) -> Response:
    """Write the assistant's next turn, in Anthropic's Messages API."""
    translation = Translation(body, service, names=_NAMES)
    translation.limit(body.max_tokens, "max_tokens")
    if body.stop_sequences:
        translation.set("stop", [*body.stop_sequences, *(as_list(body.stop) or ())], "stop_sequences")
    job, turn = await translation.chat(body.conversation)
    writer = Writer(body, translation.model, turn.reader(), job.prompt_tokens)
    if body.stream:
        return EventResponse(job, lambda _, output: writer.write(output), bytes)

    def whole(answers: list[Output]) -> Json:
        writer.write(answers[0])
        return writer.message

    return WholeResponse(job, whole)


@router.post("/messages/count_tokens")
async def count_tokens(body: CountBody, service: TheService) -> Json:
    """How many tokens the prompt of such a message has."""
    return {"input_tokens": await Translation(body, service, names=_NAMES).count(body.conversation)}
