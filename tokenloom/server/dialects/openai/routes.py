"""Completions, chat completions and models."""

from datetime import UTC, datetime
from typing import Any

from fastapi import Response

from tokenloom.errors import FieldName, RequestError
from tokenloom.server.dialects.openai.answers import ChatChoice, TextChoice, Writer
from tokenloom.server.dialects.openai.bodies import ChatBody, CompletionBody, OpenAIBody
from tokenloom.server.dialects.openai.custom_tools import custom_names
from tokenloom.server.dialects.openai.logprobs import ChatScores, TextScores
from tokenloom.server.dialects.translation import MAY_STREAM, Translation
from tokenloom.server.routing import Router
from tokenloom.server.service import Service, TheService

router = Router(prefix="/v1")

_STARTED = datetime.now(UTC)


@router.post("/completions", responses=MAY_STREAM)
async def completions(body: CompletionBody, service: TheService) -> Response:
    """Continue one prompt or several."""
    translation, vocabulary = _translation(body, service), service.runtime.vocabulary
    translation.set("max_length", *body.limit)
    translation.fields["default_max_length"] = None if body.either(*body.LIMIT_NAMES)[0] else 16
    scored = body.logprobs is not None
    translation.fields |= {"logprobs": scored, "top_logprobs": body.logprobs or 0}
    translation.fields["prompt_logprobs"] = scored and bool(body.echo)
    prompts, n = body.prompts, translation.n
    async with translation.admitted(len(prompts)):
        job = await translation.complete(await _gaps(body, body.suffix, translation) if body.suffix else prompts)
    echoes = [""] * len(prompts)
    if body.echo:
        echoes = await service.offload(lambda: [p if isinstance(p, str) else vocabulary.decode(p) for p in prompts])
    choices = [
        TextChoice(index, echoes[index // n], TextScores(vocabulary, tokens, echoes[index // n]) if scored else None)
        for index, tokens in enumerate(job.prompts)
    ]
    return Writer(job, body, translation.model, choices).respond()


@router.post("/chat/completions", responses=MAY_STREAM)
async def chat_completions(body: ChatBody, service: TheService) -> Response:
    """Write the assistant's next turn."""
    translation, runtime = _translation(body, service), service.runtime
    translation.limit(*body.limit)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs: true.")
    translation.fields |= {"logprobs": bool(body.logprobs), "top_logprobs": body.top_logprobs or 0}
    translation.names["prompt"] = "messages"
    async with translation.admitted():
        job, turn = await translation.chat(body.conversation(body.messages))
    scores = ChatScores(runtime.vocabulary) if body.logprobs else None
    custom = custom_names(body.tools)
    choices = [ChatChoice(index, turn, custom, scores) for index in range(translation.n)]
    return Writer(job, body, translation.model, choices).respond()


@router.get("/models")
async def models(service: TheService) -> dict[str, Any]:
    """The models on offer, each with its adapters after it."""
    names = service.names
    listed = {"object": "list", "data": [await model(name, service) for name in names]}
    return listed | {"has_more": False, "first_id": names[0], "last_id": names[-1]}


@router.get("/models/{name:path}")
async def model(name: str, service: TheService) -> dict[str, Any]:
    """A model or an adapter, by its name. Anthropic's route has the same path, so its fields are here too."""
    offer = service.find(name)
    name, context = name if name in offer.adapters else offer.name, offer.context
    about = {"id": name, "object": "model", "created": int(_STARTED.timestamp()), "owned_by": "tokenloom"}
    about |= {"max_model_len": context, "parent": None if name == offer.name else offer.name}
    about |= {"task": offer.task, "loaded": offer.runtime is not None}
    about |= {"type": "model", "display_name": name, "created_at": _STARTED.isoformat(timespec="seconds")}
    return about | {"lifecycle": "active", "max_input_tokens": context}


def _translation(body: OpenAIBody, service: Service) -> Translation:
    translation = Translation(body, service, body.n or 1)
    if body.ignore_eos or body.stop_token_ids:
        translation.end_at(() if body.ignore_eos else service.runtime.vocabulary.end_tokens, body.stop_token_ids or ())
    return translation


async def _gaps(body: CompletionBody, suffix: str, translation: Translation) -> list[list[int]]:
    """With a suffix, each prompt is the text before a gap."""
    infill = translation.infill(suffix, "suffix", bool(body.ignore_eos), body.stop_token_ids or ())
    if body.echo:
        raise RequestError("echo", "cannot be combined with ", FieldName("suffix"), "; leave one of the two out.")
    context, start = translation.runtime.context, body.add_special_tokens is not False
    return await translation.service.offload(lambda: [infill.whole(p, suffix, context, start) for p in body.prompts])
