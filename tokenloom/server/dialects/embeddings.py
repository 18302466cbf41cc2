"""OpenAI's embeddings, and reranking in the shape that Cohere, Jina and vLLM share."""

import base64
import secrets
from collections.abc import Callable
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from tokenloom.engine.output import Output
from tokenloom.engine.pooling import Pooler
from tokenloom.engine.request import Request
from tokenloom.errors import RequestError
from tokenloom.server.job import Job
from tokenloom.server.responses import WholeResponse
from tokenloom.server.schemas import Body
from tokenloom.server.service import Service, TheService

MAX_TEXTS = 2048  # in one request, as at OpenAI

router = APIRouter(prefix="/v1")


class PoolingBody(Body):
    model: str | None = Field(None, description="The served model's name.")
    prompt_name: str | None = Field(None, description='One of the checkpoint\'s own prompts, such as "query".')
    truncate: bool | None = Field(None, description="Cut a text that is too long, in place of refusing it.")
    truncate_prompt_tokens: int | None = Field(None, description="Cut each text to this many; -1 is the limit.")
    priority: int | None = Field(None, description="Lower runs first, among one key's own requests.")
    cache_salt: str | None = Field(None, description="Requests share cached prefixes only if their salts are equal.")
    timeout: float | None = Field(None, gt=0, description="Seconds from arrival until the request is given up.")
    user: str | None = Field(None, description="Has no effect.")


class EmbeddingsBody(PoolingBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["A cat sleeps.", "A kitten naps."]}]})

    input: str | list[int] | list[str | list[int]] = Field(description="Text or token ids, or a list of either.")
    encoding_format: Literal["float", "base64"] | None = Field(None, description="base64 is little-endian float32.")
    dimensions: int | None = Field(None, description="Keep this many of a vector's first values.")


class Document(Body):
    text: str


class RerankBody(PoolingBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"query": "Where is Rome?", "documents": ["Cats purr.", "Rome is in Italy."]}]}
    )

    query: str
    documents: list[str | Document]
    top_n: int | None = Field(None, ge=0, description="Answer with only the best few. Left out, or 0: all.")
    return_documents: bool | None = Field(None, description="Repeat each document's text beside its score.")


@router.post("/embeddings")
async def embeddings(body: EmbeddingsBody, service: TheService) -> Response:
    """A vector for each text."""
    several = isinstance(body.input, list) and not (body.input and isinstance(body.input[0], int))
    inputs: list[Any] = list(body.input) if several else [body.input]
    pooler = _pooler(body, service, "embed", body.dimensions)
    job = await _start(body, service, "input", len(inputs), lambda: pooler.embedding_requests(inputs))

    def spell(output: Output) -> Any:
        vector = pooler.vector(output)
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def render(outputs: list[Output]) -> dict[str, Any]:
        data = [{"object": "embedding", "index": i, "embedding": spell(each)} for i, each in enumerate(outputs)]
        return {"object": "list", "model": service.model_name, "data": data, "usage": _usage(job)}

    return WholeResponse(job, render)


@router.post("/rerank")
async def rerank(body: RerankBody, service: TheService) -> Response:
    """Score each document against a query, best first."""
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    pooler = _pooler(body, service, "rerank")
    job = await _start(body, service, "documents", len(texts), lambda: pooler.rerank_requests(body.query, texts))

    def render(outputs: list[Output]) -> dict[str, Any]:
        results = pooler.ranking(outputs, body.top_n)
        if body.return_documents:
            results = [each | {"document": {"text": texts[each["index"]]}} for each in results]
        name = f"rerank-{secrets.token_hex(12)}"
        return {"id": name, "model": service.model_name, "results": results, "usage": _usage(job)}

    return WholeResponse(job, render)


def _pooler(body: PoolingBody, service: Service, task: str, dimensions: int | None = None) -> Pooler:
    runtime, cut = service.runtime, body.truncate_prompt_tokens
    runtime.require(task)
    if cut is not None and body.truncate is not None:
        raise RequestError("truncate_prompt_tokens", "cannot be combined with truncate; give one of the two.")
    truncate = bool(body.truncate) if cut is None else cut == -1 or cut
    fields = {"adapter": service.adapter_for(body.model), "priority": body.priority, "cache_salt": body.cache_salt}
    cut_field = "truncate" if cut is None else "truncate_prompt_tokens"
    return Pooler(runtime.model, runtime.context, body.prompt_name, truncate, dimensions, fields, cut_field)


async def _start(
    body: PoolingBody, service: Service, param: str, count: int, build: Callable[[], list[Request]]
) -> Job:
    """However many texts a request has, it takes no more places in the queue than can run at once."""
    if not 1 <= count <= MAX_TEXTS:
        raise RequestError(param, f"has {count:,} texts, and must have from 1 to {MAX_TEXTS:,}.")
    return await service.start(min(count, service.runtime.policy.max_running), build, body.timeout)


def _usage(job: Job) -> dict[str, int]:
    return {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}
