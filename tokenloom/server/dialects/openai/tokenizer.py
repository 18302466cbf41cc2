"""The tokenizer's routes, in vLLM's shapes."""

from typing import Any

from fastapi import Response
from pydantic import ConfigDict, Field

from tokenloom.chat.messages import LIMITS
from tokenloom.engine.request import Request
from tokenloom.errors import RequestError
from tokenloom.server.dialects.body import checked
from tokenloom.server.dialects.openai.bodies import TurnFields
from tokenloom.server.dialects.openai.formats import FormatFields
from tokenloom.server.pictures import check_text_size, open_pictures
from tokenloom.server.responses import json_response
from tokenloom.server.routing import Router
from tokenloom.server.schemas import Body
from tokenloom.server.service import TheService

router = Router()


class TokenizeBody(TurnFields, FormatFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The capital of France is"}]})

    TASK = None

    model: str | None = None
    prompt: str | None = Field(None, description="May be longer than the context.")
    messages: list[dict[str, Any]] | None = Field(None, description="In place of prompt.")
    cache_salt: str | None = Field(None, description="Requests share cached tokens only if their salts are equal.")
    return_token_strs: bool | None = Field(None, description="Add each token's name in the vocabulary.")


class DetokenizeBody(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [100, 101, 102]}]})

    TASK = None

    model: str | None = None
    tokens: list[int] = Field(max_length=LIMITS["tokens"])


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, service: TheService) -> Response:
    """The token ids of a prompt, or of a conversation in its chat template."""
    runtime, tenant = service.runtime, service.tenant
    vocabulary = runtime.vocabulary
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("prompt", "give either prompt or messages.")
    conversation = None if body.messages is None else await open_pictures(body.conversation(body.messages), service)
    check_text_size(service)

    def work() -> Response:
        if conversation:
            schema = next((each.value for each in checked(body.formats()).values() if each.kind == "json_schema"), None)
            scope = Request(prompt="", tenant=tenant, cache_salt=body.cache_salt).cache_scope
            tokens = runtime.chat.encode(conversation, schema, scope)
        else:
            for name in (*TurnFields.model_fields, *FormatFields.model_fields):
                if getattr(body, name) and name != "add_special_tokens":
                    raise RequestError(name, "applies to messages, not to a prompt.")
            tokens = vocabulary.encode(body.prompt or "", start=body.add_special_tokens is not False)
        names = list(map(vocabulary.tokenizer.name, tokens)) if body.return_token_strs else None
        return json_response(
            {"count": len(tokens), "max_model_len": runtime.context, "tokens": tokens, "token_strs": names}
        )

    return await service.offload(work)


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: TheService) -> dict[str, str]:
    """The text of token ids, special tokens included."""
    vocabulary = service.runtime.vocabulary

    def work() -> str:
        if not all(0 <= token < vocabulary.size for token in body.tokens):
            raise RequestError("tokens", f"token ids run from 0 to {vocabulary.size - 1:,}.")
        return vocabulary.decode(body.tokens)

    return {"prompt": await service.offload(work)}


@router.get("/tokenizer_info")
async def tokenizer_info(service: TheService, model: str | None = None) -> dict[str, Any]:
    """The tokenizer's named tokens, and the chat template in use."""
    await service.borrow(model)
    runtime = service.runtime
    tokenizer = runtime.vocabulary.tokenizer
    named = {name: tokenizer.roles.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    about = {"tokenizer_class": tokenizer.class_name, "model_max_length": runtime.context}
    return about | named | {"chat_template": runtime.chat.template}
