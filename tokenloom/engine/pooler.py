"""From texts to the engine's requests for embeddings and reranking, for the routes and the Python API alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenloom.engine.output import Output
from tokenloom.engine.pooling import PoolingRequest
from tokenloom.engine.request import cache_scope
from tokenloom.engine.settings import Settings
from tokenloom.errors import ContextLengthError, FieldName, RequestError
from tokenloom.models.pooling.inputs import Tokenized
from tokenloom.sampling.params import check_text

if TYPE_CHECKING:  # the server opens its port before it imports torch
    from tokenloom.models.pooling.heads import Array
    from tokenloom.models.pooling.pipeline import Pipeline

_SEND_TEXT = (
    "A client that tokenizes for OpenAI's models must send text (in LangChain, check_embedding_ctx_length=False)."
)


@dataclass(frozen=True, kw_only=True)
class Pooler:
    """One call's settings."""

    pipeline: "Pipeline"
    context: int
    prompt_name: str | None = None
    truncate: bool | int = False  # true cuts a text to the context, and a number to that many tokens
    dimensions: int | None = None
    adapter: str | None = None
    priority: int | None = None
    cache_salt: str | None = None
    tenant: str = ""
    truncate_field: str = "truncate"  # the caller's name for it

    def __post_init__(self) -> None:
        Settings(adapter=self.adapter, priority=self.priority, cache_salt=self.cache_salt)  # which has their limits
        prompts, width = self.pipeline.prompts, self.pipeline.dimensions
        if self.prompt_name is not None and self.prompt_name not in prompts:
            known = f"Its prompts are {', '.join(prompts)}." if prompts else "It has none."
            raise RequestError("prompt_name", f"the model has no prompt named {self.prompt_name!r:.40}. {known}")
        if self.dimensions is not None and (type(self.dimensions) is not int or not 1 <= self.dimensions <= width):
            raise RequestError("dimensions", f"must be from 1 to {width:,}, the size of this model's vectors.")
        if not isinstance(self.truncate, bool) and self.truncate not in range(1, self.context + 1):
            raise RequestError(self.truncate_field, f"a number of tokens must be from 1 to {self.context:,}.")

    def embedding_requests(self, inputs: Sequence[str | list[int]]) -> list[PoolingRequest]:
        """The inputs are texts, or lists of token ids with the model's special tokens around them."""
        if inputs and isinstance(inputs[0], list):
            if self.prompt_name is not None:
                raise RequestError("input", "token ids cannot be given a prompt.")
            return self._requests("input", self._from_ids(inputs), 0)
        texts = _check_texts("input", inputs)
        skipped = 0 if self.pipeline.include_prompt else self.pipeline.inputs.prompt_length(self._prompt)
        return self._requests("input", self.pipeline.inputs.encode(texts, self._prompt, self._limit), skipped)

    def rerank_requests(
        self, query: str, documents: Sequence[str], document_limit: int | None = None
    ) -> list[PoolingRequest]:
        """Each document is first cut to `document_limit` tokens."""
        _check_texts("query", [query])
        _check_texts("documents", documents)
        pairs = self.pipeline.inputs.encode(documents, self._prompt, self._limit, query, document_limit)
        return self._requests("documents", pairs, 0)

    def vector(self, output: Output) -> "Array":
        assert output.vector is not None
        return self.pipeline.shorten(output.vector, self.dimensions or len(output.vector))

    def ranking(self, outputs: Sequence[Output], top_n: int | None) -> list[dict[str, Any]]:
        """Best first. Equal scores keep the documents' order."""
        scores = [float(self.vector(output)[0]) for output in outputs]
        order = sorted(range(len(scores)), key=lambda index: -scores[index])
        return [{"index": index, "relevance_score": scores[index]} for index in order[: top_n or None]]

    @property
    def _prompt(self) -> str:
        return self.pipeline.prompts.get(self.prompt_name or self.pipeline.default_prompt_name or "", "")

    @property
    def _limit(self) -> int:
        return self.context if isinstance(self.truncate, bool) else self.truncate

    def _from_ids(self, inputs: Sequence[Any]) -> Iterator[Tokenized]:
        """Another tokenizer's ids would give an unrelated vector. Only the tokens around a text tell them apart."""
        size, opening, ending = self.pipeline.vocabulary_size, self.pipeline.inputs.opening, self.pipeline.inputs.ending
        if not opening and not ending:
            problem = "must be text. This model puts no tokens around a text, so its ids look like any tokenizer's."
            raise RequestError("input", f"{problem} {_SEND_TEXT}")
        for index, tokens in enumerate(inputs):
            if not isinstance(tokens, list) or not {int}.issuperset(map(type, tokens)):
                raise RequestError("input", f"must be token ids at index {index}, as at index 0.")
            end = max(len(opening), len(tokens) - len(ending))
            if (tokens[: len(opening)], tokens[end:]) != (opening, ending) or min(tokens) < 0 or max(tokens) >= size:
                frame = ", ".join(map(str, [*opening, "...", *ending]))
                problem = f"the ids at index {index} are not this model's, which run from 0 to {size - 1:,} and"
                raise RequestError("input", f"{problem} frame a text as [{frame}]. {_SEND_TEXT}")
            kept = min(end, max(len(opening), self._limit - len(ending)))
            yield Tokenized(tokens[:kept] + ending, len(tokens))

    def _requests(self, param: str, inputs: Iterable[Tokenized], skipped: int) -> list[PoolingRequest]:
        """The first `skipped` positions are not pooled."""
        requests, scope = [], cache_scope(self.tenant, self.cache_salt)
        for index, (tokens, length, whole) in enumerate(inputs):
            if length > self.context and not self.truncate:
                counted = f"{'' if whole else 'at least '}{length:,} tokens"
                counted += " with the query" if param == "documents" else ""
                problem = f"the text at index {index} has {counted}, and the limit is {self.context:,}. Shorten it, "
                parts = (problem, "set ", FieldName("truncate"), " to true, or start with --truncate-inputs.")
                raise ContextLengthError(param, *parts, context=self.context, prompt_tokens=length)
            if len(tokens) > self._limit:
                problem = f"must be at least {len(tokens)}, for the model's special tokens."
                raise RequestError(self.truncate_field, problem)
            while len(tokens) > 1 and tokens[-1] == self.pipeline.padding:
                tokens.pop()
            if len(tokens) <= skipped:
                raise RequestError(param, f"the text at index {index} has no tokens.")
            rows = 1 if self.pipeline.last_token_only else len(tokens) - skipped
            requests.append(PoolingRequest(tokens, rows, self.priority or 0, scope, self.adapter))
        return requests


def _check_texts(param: str, texts: Sequence[Any]) -> Sequence[str]:
    for index, text in enumerate(texts):
        try:
            check_text(param, text, float("inf"))
        except RequestError as error:
            raise RequestError(param, error.problem, f" (At index {index}.)" if len(texts) > 1 else "") from None
    return texts
