"""Chat, generate and embed."""

import time
from collections.abc import Sequence
from functools import partial

from fastapi import Response

from tokenloom.chat import AnswerReader, Conversation, Turn
from tokenloom.engine.output import Output
from tokenloom.errors import ContextLengthError, RequestError
from tokenloom.models.pooling.heads import Normalize
from tokenloom.server.dialects.embeddings import PoolingBody, pooler_for, start_pooling
from tokenloom.server.dialects.ollama.answers import LINES, Loan, OllamaErrorAnswer, Writer, piece
from tokenloom.server.dialects.ollama.bodies import ChatBody, EmbedBody, EmbeddingsBody, GenerateBody, Generating
from tokenloom.server.dialects.ollama.options import Options
from tokenloom.server.dialects.ollama.truncation import without_oldest
from tokenloom.server.dialects.openai.logprobs import ChatScores
from tokenloom.server.dialects.translation import Translation
from tokenloom.server.events import Json
from tokenloom.server.job import Job, current_ticket
from tokenloom.server.pictures import check_text_size
from tokenloom.server.responses import WholeResponse, json_response
from tokenloom.server.routing import Router
from tokenloom.server.schemas import agreed
from tokenloom.server.service import Service, TheService

ERRORS: dict[int | str, Json] = {status: {"model": OllamaErrorAnswer} for status in ("4XX", "5XX")}
_MAY_STREAM: dict[int | str, Json] = {200: {"content": {LINES: {}}}}

router = Router(prefix="/api", responses=ERRORS)


@router.post("/chat", responses=_MAY_STREAM)
async def chat(body: ChatBody, service: TheService) -> Response:
    """Write the assistant's next turn, in Ollama's API."""
    if body.is_empty:
        return await _load_or_unload(body, service)
    loan = await _borrow(body, service)
    translation = _translation(body, service, {"prompt": "messages"})
    # Applications look for these words, and ask again without tools.
    if body.tools and body.tool_choice is None and not service.runtime.chat.calls_tools:
        problem = "does not support tools: its chat template has none. Set tool_choice to required to force a call."
        raise RequestError("tools", f"{loan.model} {problem}")
    async with translation.admitted():
        job, turn, warnings = await _chat(body, await service.offload(body.to_conversation), translation)
    return Writer(body, loan, turn.reader(), ChatScores(service.runtime.vocabulary), warnings).respond(job)


@router.post("/generate", responses=_MAY_STREAM, operation_id="ollama_generate")
async def generate(body: GenerateBody, service: TheService) -> Response:
    """Answer a prompt, continue it, or fill in the middle, in Ollama's API."""
    if body.is_empty:
        return await _load_or_unload(body, service)
    loan = await _borrow(body, service)
    translation = _translation(body, service, {"messages": "prompt"})
    runtime, scores = service.runtime, ChatScores(service.runtime.vocabulary)
    async with translation.admitted():
        if body.suffix or body.is_raw or runtime.chat.template is None:
            check_text_size(service)
            translation.fields["default_max_length"] = None
            job = await translation.complete([await _plain_prompt(body, translation)])
            return Writer(body, loan, AnswerReader(), scores).respond(job)
        job, turn, warnings = await _chat(body, await service.offload(body.to_conversation), translation)
        transcript = await service.offload(body.transcript)
    return Writer(body, loan, turn.reader(), scores, warnings, transcript).respond(job)


@router.post("/embed")
async def embed(body: EmbedBody, service: TheService) -> Response:
    """A vector of length 1 for each text."""
    loan = await _borrow(body, service)
    texts = [body.input] if isinstance(body.input, str) and body.input else list(body.input or ())
    if not texts:
        return json_response({"model": loan.model, "embeddings": []})
    pooler = pooler_for(body, service, dimensions=body.dimensions or None, cuts=True)
    job = await start_pooling(body, service, "input", len(texts), partial(pooler.embedding_requests, texts))

    def render(outputs: list[Output]) -> Json:
        vectors = (Normalize()(pooler.vector(output)).tolist() for output in outputs)
        return {"model": loan.model, "embeddings": vectors, **loan.durations(), "prompt_eval_count": job.prompt_tokens}

    return WholeResponse(job, render)


@router.post("/embeddings", operation_id="ollama_embeddings")
async def embeddings(body: EmbeddingsBody, service: TheService) -> Response:
    """Ollama's older route, for one text."""
    await _borrow(body, service)
    if not body.prompt:
        return json_response({"embedding": []})
    pooler = pooler_for(body, service)
    try:
        job = await start_pooling(body, service, "input", 1, partial(pooler.embedding_requests, [body.prompt]))
    except RequestError as error:
        raise error.renamed({"input": "prompt"}) from None
    return WholeResponse(job, lambda outputs: {"embedding": pooler.vector(outputs[0]).tolist()})


async def _borrow(body: Generating | PoolingBody, service: Service) -> Loan:
    await service.borrow(body.model, body.TASK, body.timeout)
    return Loan(body.model or service.model_name, current_ticket.get().arrived, time.monotonic())


async def _load_or_unload(body: Generating, service: Service) -> Response:
    """Applications load every kind of model through these routes."""
    check_text_size(service)
    body.check_extras()
    offer = service.find(body.model)
    if not body.unloads:
        await service.borrow(body.model or offer.name, None, body.timeout)
    elif service.keys:
        problem = "0 asks to unload the model, which would drop other keys' cached prompts. The server decides that."
        raise RequestError("keep_alive", problem)
    elif not service.registry.dismiss(offer):
        problem = (
            "0 asks to unload the model, and a server keeps its only model. To let it go, start with --idle-unload."
        )
        raise RequestError("keep_alive", problem)
    ending = {"done": True, "done_reason": "unload" if body.unloads else "load"}
    return json_response(piece(body, body.model or offer.name) | ending)


def _translation(body: Generating, service: Service, names: dict[str, str]) -> Translation:
    translation, options = Translation(body, service, names=names), body.options or Options.model_construct()
    options.check_extras()
    for field, (value, name) in options.settings(service.runtime.context).items():
        translation.set(
            field, *agreed({name: value, translation.names.get(field, field): translation.fields.get(field)})
        )
    translation.limit(options.limit, "options.num_predict")
    if body.logprobs:
        translation.fields |= {"logprobs": True, "top_logprobs": body.top_logprobs or 0}
    return translation


async def _chat(
    body: Generating, conversation: Conversation, translation: Translation
) -> tuple[Job, Turn, Sequence[str]]:
    """With the warnings that the answer must give."""
    context = translation.runtime.context
    if conversation.reasoning_effort not in (None, "none") and not translation.runtime.chat.reasons:
        raise RequestError("think", f"{translation.model} does not support thinking: its chat template has none.")
    conversation = await translation.with_pictures(conversation)
    try:
        return *await translation.chat(conversation), ()
    except ContextLengthError:
        if body.truncate is False:
            raise
    room = context - min(translation.fields["max_length"] or context, context // 4)
    kept = await translation.service.offload(partial(without_oldest, conversation, room, translation.tokens_in))
    dropped = len(conversation.messages) - len(kept.messages)
    warning = f"The {dropped:,} oldest messages were left out, because the context holds {context:,} tokens."
    return *await translation.chat(kept), [warning]


async def _plain_prompt(body: GenerateBody, translation: Translation) -> str | list[int]:
    prompt, context = body.prompt or "", translation.runtime.context
    for name in ("system", "context", "images", "think"):
        if getattr(body, name):
            raise RequestError(name, "needs a chat template, and this model has none. Give one with --chat-template.")
    if not body.suffix:
        return prompt
    infill, start = translation.infill(body.suffix, "suffix", ignore_eos=False), body.add_special_tokens is not False
    return await translation.service.offload(partial(infill.whole, prompt, body.suffix, context, start))
