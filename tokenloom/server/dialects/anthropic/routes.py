"""Creating a message, and counting its prompt's tokens."""

from fastapi import APIRouter, Response

from tokenloom.chat import Conversation, Turn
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
from tokenloom.server.job import Job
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
    prompt = _Prompt(body, translation)
    job, turn = await prompt.start()
    writer = Writer(body, translation.model, turn.reader(), job.prompt_tokens, prompt.tools, prompt.edits)
    if body.stream:
        return EventResponse(job, lambda _, output: writer.write(output), bytes, writer.heartbeat)

    def whole(answers: list[Output]) -> Json:
        writer.write(answers[0])
        return writer.message

    return WholeResponse(job, whole)


@router.post("/messages/count_tokens")
async def count_tokens(body: CountBody, service: TheService) -> Json:
    """How many tokens the prompt of such a message has."""
    prompt = _Prompt(body, Translation(body, service, names=_NAMES))
    count = await prompt.count()
    original = {"original_input_tokens": count + sum(edit["cleared_input_tokens"] for edit in prompt.edits)}
    return {"input_tokens": count} | ({"context_management": original} if body.context_management else {})


class _Prompt:
    """A body's conversation, and what came to light in putting it together."""

    def __init__(self, body: CountBody, translation: Translation) -> None:
        self._body, self._translation = body, translation
        self._made: Conversation | None = None
        self.tools = Tools()
        self.edits: list[Json] = []

    async def start(self) -> tuple[Job, Turn]:
        try:
            return await self._translation.chat(self._conversation)
        except UnpairedError as error:
            raise reworded(error, self._body.messages) from None
        except ContextLengthError as error:
            if error.prompt_tokens > error.context:  # it may have been refused before it was read to its end
                error.prompt_tokens = await self.count()
            raise

    async def count(self) -> int:
        try:
            return await self._translation.count(self._conversation)
        except UnpairedError as error:
            raise reworded(error, self._body.messages) from None

    def _conversation(self) -> Conversation:
        """Runs off the event loop."""
        if self._made is None:
            self._made = self._body.conversation(self.tools)
            if management := self._body.context_management:
                self._made, self.edits = management.apply(self._made, self._translation.tokens_in)
        return self._made
