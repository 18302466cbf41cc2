"""Completions, chat completions and models."""

import time
from typing import Any

from fastapi import APIRouter, Response

from tokenloom.chat.template import CALL_END
from tokenloom.errors import RequestError
from tokenloom.server.dialects.openai.answers import ChatChoice, TextChoice, respond
from tokenloom.server.dialects.openai.bodies import ChatBody, CompletionBody, check_model
from tokenloom.server.dialects.openai.logprobs import ChatScores, TextScores
from tokenloom.server.dialects.openai.tools import ToolUse
from tokenloom.server.dialects.openai.translation import Translation
from tokenloom.server.service import TheService

router = APIRouter(prefix="/v1")

_ANSWER: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
_STARTED = int(time.time())


@router.post("/completions", responses=_ANSWER)
async def completions(body: CompletionBody, service: TheService) -> Response:
    """Continue one prompt or several."""
    translation, vocabulary = Translation(body, service), service.runtime.vocabulary
    scored = body.logprobs is not None
    translation.fields |= {"default_max_length": 16, "logprobs": scored, "top_logprobs": body.logprobs or 0}
    translation.fields["prompt_logprobs"] = scored and bool(body.echo)
    translation.constrain(body.constraints())
    prompts, n = body.prompts, translation.n
    job = await translation.start(len(prompts), lambda: prompts)
    echoes = [""] * len(prompts)
    if body.echo:
        echoes = await service.offload(lambda: [p if isinstance(p, str) else vocabulary.decode(p) for p in prompts])
    choices = [
        TextChoice(index, echoes[index // n], TextScores(vocabulary, tokens, echoes[index // n]) if scored else None)
        for index, tokens in enumerate(job.prompts)
    ]
    return respond(job, body, service.model_name, choices)


@router.post("/chat/completions", responses=_ANSWER)
async def chat_completions(body: ChatBody, service: TheService) -> Response:
    """Write the assistant's next turn."""
    translation, runtime = Translation(body, service), service.runtime
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise RequestError("max_tokens", "differs from max_completion_tokens; give one of the two.")
        translation.set("max_length", body.max_completion_tokens, "max_completion_tokens")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs: true.")
    translation.fields |= {"logprobs": bool(body.logprobs), "top_logprobs": body.top_logprobs or 0}
    translation.fields["default_max_length"] = None
    translation.names["prompt"] = "messages"
    tools = ToolUse(body)

    def prompts() -> list[list[int]]:
        translation.constrain(tools.constraints(runtime.chat, body.constraints()))
        if tools.mode == "auto" and not tools.parallel:
            stop = translation.fields["stop"] or []
            translation.fields["stop"] = [*([stop] if isinstance(stop, str) else stop), CALL_END]
        return [body.encode(runtime.chat, body.messages)]

    job = await translation.start(1, prompts)
    scores = ChatScores(runtime.vocabulary) if body.logprobs else None
    choices = [ChatChoice(index, tools.reader(), scores) for index in range(translation.n)]
    return respond(job, body, service.model_name, choices)


@router.get("/models")
async def models(service: TheService) -> dict[str, Any]:
    """The one model that is served."""
    return {"object": "list", "data": [await model(service.model_name, service)]}


@router.get("/models/{name:path}")
async def model(name: str, service: TheService) -> dict[str, Any]:
    """The model, by its name."""
    check_model(name, service.model_name)
    about = {"id": service.model_name, "object": "model", "created": _STARTED, "owned_by": "tokenloom"}
    return about | {"max_model_len": service.runtime.context}
