"""OpenAI's embeddings, and reranking in the shape that Cohere, Jina and vLLM share."""

import base64
import secrets
from collections.abc import Callable
from typing import Any, Literal

from fastapi import Response
from pydantic import ConfigDict, Field

from tokenloom.engine.output import Output
from tokenloom.engine.pooler import Pooler
from tokenloom.engine.pooling import PoolingRequest
from tokenloom.errors import RequestError
from tokenloom.server.errors import error_at
from tokenloom.server.job import Job
from tokenloom.server.responses import WholeResponse
from tokenloom.server.routing import Router
from tokenloom.server.schemas import Body
from tokenloom.server.service import Service, TheService

MAX_TEXTS = 2048  # in one request, as at OpenAI

router = Router()


class PoolingBody(Body):
    model: str | None = Field(None, description="The served model's name.")
    prompt_name: str | None = Field(None, description='One of the checkpoint\'s own prompts, such as "query".')
    truncate: bool | None = Field(None, description="Cut a text that is too long. Left out: as --truncate-inputs says.")
    truncate_prompt_tokens: int | None = Field(None, description="Cut each text to this many; -1 is the limit.")
    priority: int | None = Field(None, description="Lower runs first, among one key's own requests.")
    cache_salt: str | None = Field(None, description="Requests share cached prefixes only if their salts are equal.")
    timeout: float | None = Field(None, gt=0, description="Seconds from arrival until the request is given up.")
    user: str | None = Field(None, description="Has no effect.")


class EmbeddingsBody(PoolingBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["A cat sleeps.", "A kitten naps."]}]})

    TASK = "embed"

    input: str | list[int] | list[str | list[int]] = Field(description="Text or token ids, or a list of either.")
    encoding_format: Literal["float", "base64"] | None = Field(None, description="base64 is little-endian float32.")
    dimensions: int | None = Field(None, description="Keep this many of a vector's first values.")


class RerankBody(PoolingBody):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"query": "Where is Rome?", "documents": ["Cats purr.", "Rome is in Italy."]}]}
    )

    TASK = "rerank"

    query: str
    documents: list[str | dict[str, Any]] = Field(description="Texts, or objects with a `text` and any other fields.")
    rank_fields: list[str] | None = Field(None, max_length=64, description="An object's fields to read, in order.")
    max_tokens_per_doc: int | None = Field(None, ge=1, description="Cut each document to this many, or to what fits.")
    max_chunks_per_doc: int | None = Field(None, description="Only 1, which cuts each document to what fits.")
    top_n: int | None = Field(None, ge=0, description="Answer with only the best few. Left out, or 0: all.")
    return_documents: bool | None = Field(None, description="Repeat each document beside its score.")

    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else self._text(index, each) for index, each in enumerate(self.documents)]

    def _text(self, index: int, document: dict[str, Any]) -> str:
        """Of several fields, a document may lack some. Each of the others is a line, after its name."""
        names = list(dict.fromkeys(self.rank_fields or ["text"]))
        values = {name: document[name] for name in names if document.get(name) is not None}
        for name, value in (values or {names[0]: None}).items():
            if not isinstance(value, str):
                problem = "is required, unless rank_fields names other fields." if value is None else "must be text."
                raise error_at(("documents", index, name), problem)
        return "\n".join(f"{name}: {value}" if len(names) > 1 else value for name, value in values.items())


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingsBody, service: TheService) -> Response:
    """A vector for each text."""
    several = isinstance(body.input, list) and not (body.input and isinstance(body.input[0], int))
    inputs: list[Any] = list(body.input) if several else [body.input]
    pooler = pooler_for(body, service, dimensions=body.dimensions)
    job = await start_pooling(body, service, "input", len(inputs), lambda: pooler.embedding_requests(inputs))

    def spell(output: Output) -> Any:
        vector = pooler.vector(output)
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def render(outputs: list[Output]) -> dict[str, Any]:
        # Lazy, so that other threads get the interpreter between vectors.
        data = ({"object": "embedding", "index": i, "embedding": spell(each)} for i, each in enumerate(outputs))
        return {"object": "list", "model": _model_name(body, service), "data": data, "usage": _usage(job)}

    return WholeResponse(job, render)


@router.post("/rerank")
@router.post("/v2/rerank")
@router.post("/v1/rerank")
async def rerank(body: RerankBody, service: TheService) -> Response:
    """Score each document against a query, best first."""
    if body.max_chunks_per_doc not in (None, 1):
        raise RequestError("max_chunks_per_doc", "must be 1, since documents are not split. Send the chunks as such.")
    pooler = pooler_for(body, service, cuts=bool(body.max_tokens_per_doc or body.max_chunks_per_doc))

    def build() -> list[PoolingRequest]:
        return pooler.rerank_requests(body.query, body.texts(), body.max_tokens_per_doc)

    job = await start_pooling(body, service, "documents", len(body.documents), build)

    def render(outputs: list[Output]) -> dict[str, Any]:
        results = pooler.ranking(outputs, body.top_n)
        for result in results if body.return_documents else ():
            document = body.documents[result["index"]]
            result["document"] = {"text": document} if isinstance(document, str) else document
        name = f"rerank-{secrets.token_hex(12)}"
        return {"id": name, "model": _model_name(body, service), "results": results, "usage": _usage(job)}

    return WholeResponse(job, render)


def pooler_for(body: PoolingBody, service: Service, *, dimensions: int | None = None, cuts: bool = False) -> Pooler:
    """`cuts` says that another field of the body asks for long texts to be cut."""
    runtime, cut = service.runtime, body.truncate_prompt_tokens
    if cut is not None and body.truncate is not None:
        raise RequestError("truncate_prompt_tokens", "cannot be combined with truncate; give one of the two.")
    truncate: bool | int = (cuts or runtime.config.truncate_inputs) if body.truncate is None else body.truncate
    if cut is not None:
        truncate = cut == -1 or cut
    return Pooler(
        pipeline=runtime.pipeline,
        context=runtime.context,
        prompt_name=body.prompt_name,
        truncate=truncate,
        truncate_field="truncate" if cut is None else "truncate_prompt_tokens",
        dimensions=dimensions,
        adapter=service.adapter_for(body.model),
        priority=body.priority,
        cache_salt=body.cache_salt,
        tenant=service.tenant,
    )


def _model_name(body: PoolingBody, service: Service) -> str:
    return service.adapter_for(body.model) or service.model_name


async def start_pooling(
    body: PoolingBody, service: Service, param: str, count: int, build: Callable[[], list[PoolingRequest]]
) -> Job:
    """However many texts a request has, it takes no more places in the queue than can run at once."""
    if not 1 <= count <= MAX_TEXTS:
        raise RequestError(param, f"has {count:,} texts, and must have from 1 to {MAX_TEXTS:,}.")
    async with service.admitted(min(count, service.runtime.policy.max_running), body.timeout):
        return await service.submit(await service.offload(build))


def _usage(job: Job) -> dict[str, int]:
    return {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}
