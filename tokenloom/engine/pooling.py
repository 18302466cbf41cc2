"""From texts to the engine's requests for embeddings and reranking, for the routes and the Python API alike."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from tokenloom.engine.output import Output
from tokenloom.engine.request import Request
from tokenloom.errors import ContextLengthError, FieldName, RequestError
from tokenloom.sampling.params import check_text

if TYPE_CHECKING:  # the server opens its port before it imports torch
    from tokenloom.models.model import Model
    from tokenloom.models.pooling.heads import Array
    from tokenloom.models.pooling.model import PooledModel
    from tokenloom.models.pooling.pipeline import Pipeline


@dataclass(frozen=True)
class Pooler:
    """One call's settings. `fields` are those of each Request, such as `priority`."""

    model: "Model"  # one that does not generate
    context: int
    prompt_name: str | None = None
    truncate: bool | int = False  # true cuts a text to the context, and a number to that many tokens
    dimensions: int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    truncate_field: str = "truncate"  # the caller's name for it

    def __post_init__(self) -> None:
        prompts, width = self.pipeline.prompts, self.pipeline.dimensions
        if self.prompt_name is not None and self.prompt_name not in prompts:
            known = f"Its prompts are {', '.join(prompts)}." if prompts else "It has none."
            raise RequestError("prompt_name", f"the model has no prompt named {self.prompt_name!r:.40}. {known}")
        if self.dimensions is not None and (type(self.dimensions) is not int or not 1 <= self.dimensions <= width):
            raise RequestError("dimensions", f"must be from 1 to {width:,}, the size of this model's vectors.")
        if not isinstance(self.truncate, bool) and self.truncate not in range(1, self.context + 1):
            raise RequestError(self.truncate_field, f"a number of tokens must be from 1 to {self.context:,}.")

    def embedding_requests(self, inputs: Sequence[str | list[int]]) -> list[Request]:
        """Each input is text, or token ids that are read as they are."""
        texts = [each for each in inputs if isinstance(each, str)]
        if len(texts) < len(inputs):
            if texts or self.prompt_name is not None:
                raise RequestError("input", "token ids cannot be mixed with texts, or given a prompt.")
            return self._requests("input", map(self._from_ids, inputs), 0)
        _check_texts("input", texts)
        skipped = 0 if self.pipeline.include_prompt else self.pipeline.inputs.prompt_length(self._prompt)
        return self._requests("input", self.pipeline.inputs.encode(texts, self._prompt, self._limit), skipped)

    def rerank_requests(self, query: str, documents: Sequence[str]) -> list[Request]:
        _check_texts("query", [query])
        _check_texts("documents", documents)
        return self._requests("documents", self.pipeline.inputs.encode(documents, self._prompt, self._limit, query), 0)

    def vector(self, output: Output) -> "Array":
        assert output.vector is not None
        return self.pipeline.shorten(output.vector, self.dimensions or len(output.vector))

    def ranking(self, outputs: Sequence[Output], top_n: int | None) -> list[dict[str, Any]]:
        """Best first. Equal scores keep the documents' order."""
        scores = [float(self.vector(output)[0]) for output in outputs]
        order = sorted(range(len(scores)), key=lambda index: -scores[index])
        return [{"index": index, "relevance_score": scores[index]} for index in order[: top_n or None]]

    @property
    def pipeline(self) -> "Pipeline":
        return cast("PooledModel", self.model).pipeline

    @property
    def _prompt(self) -> str:
        return self.pipeline.prompts.get(self.prompt_name or self.pipeline.default_prompt_name or "", "")

    @property
    def _limit(self) -> int:
        return self.context if isinstance(self.truncate, bool) else self.truncate

    def _from_ids(self, tokens: Any) -> tuple[list[int], int]:
        size = self.pipeline.vocabulary_size
        if not isinstance(tokens, list) or not all(type(token) is int and 0 <= token < size for token in tokens):
            raise RequestError(
                "input",
                f"must be text, or this model's token ids, which run from 0 to {size - 1:,}. A client that "
                "tokenizes for OpenAI's models must send text (in LangChain, check_embedding_ctx_length=False).",
            )
        return tokens[: self._limit], len(tokens)

    def _requests(self, param: str, inputs: Iterable[tuple[list[int], int]], skipped: int) -> list[Request]:
        """Each input is its tokens, and their count before any cut. The first `skipped` positions are not pooled."""
        requests = []
        for index, (tokens, length) in enumerate(inputs):
            if length > self.context and not self.truncate:
                counted = f"{length:,} tokens" + (" with the query" if param == "documents" else "")
                problem = f"the text at index {index} has {counted}, and the limit is {self.context:,}. Shorten it, "
                parts = (problem, "or set ", FieldName("truncate"), " to true.")
                raise ContextLengthError(param, *parts, context=self.context, prompt_tokens=length)
            if len(tokens) > self._limit:
                problem = f"must be at least {len(tokens)}, for the model's special tokens."
                raise RequestError(self.truncate_field, problem)
            while len(tokens) > 1 and tokens[-1] == self.pipeline.padding:
                tokens.pop()
            if len(tokens) <= skipped:
                raise RequestError(param, f"the text at index {index} has no tokens.")
            rows = 1 if self.pipeline.last_token_only else len(tokens) - skipped
            requests.append(Request(prompt=tokens, pooled_rows=rows, **self.fields))
        return requests


def _check_texts(param: str, texts: Sequence[str]) -> None:
    for index, text in enumerate(texts):
        try:
            check_text(param, text, float("inf"))
        except RequestError as error:
            raise RequestError(param, error.problem, f" (At index {index}.)" if len(texts) > 1 else "") from None
