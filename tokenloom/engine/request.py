"""A request as plain data, with every check that needs no model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tokenloom.engine.prompt import Prompt
from tokenloom.errors import FieldName, RequestError
from tokenloom.sampling.guide import Constraint, Guide
from tokenloom.sampling.lines import LineLimits
from tokenloom.sampling.params import SamplingParams, as_list, check_count, check_text, param

DEFAULT_MAX_LENGTH = 100
MAX_END_TOKENS = 256
MAX_TOP_LOGPROBS = 20
MAX_SALT_LENGTH = 1024

_FILTERS = ("temperature", "top_k", "top_p", "min_p", "filter_thres")
_CONSTRAINTS: tuple[Any, ...] = ("regex", "json_schema", "choice", "grammar")


@dataclass(frozen=True, kw_only=True)
class Request(SamplingParams):
    """One prompt and how to continue it. None means that a field was left out."""

    prompt: str | Sequence[int] | Prompt
    max_length: int | None = param("Most new tokens.", within=(0, 2**31))
    eos: int | str | Sequence[int | str] | None = None
    do_sample: bool | None = None
    filter_thres: float | None = param("Drop this share of the vocabulary, worst first.", within=(0, 1))
    regex: str | None = None
    json_schema: Mapping[str, Any] | bool | None = None
    json_whitespace: Literal["model", "compact"] | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    finish_match: bool = True
    token_healing: bool = False
    add_special_tokens: bool | None = None  # false leaves the tokenizer's start token out of a text prompt
    echo: bool = False
    logprobs: bool = False
    cache_salt: str | None = None
    adapter: str | None = None
    priority: int | None = param("Lower runs first, among one key's own requests.", within=(-(2**63), 2**63 - 1))

    # The INTERNAL_FIELDS, which front ends set and users do not.
    top_logprobs: int = param("Alternatives beside each log-probability.", within=(0, MAX_TOP_LOGPROBS), default=0)
    prompt_logprobs: bool = False
    default_max_length: int | None = DEFAULT_MAX_LENGTH  # stands in for max_length; None fills the context
    default_do_sample: bool = False  # stands in for do_sample; other protocols set it, and get the makers' settings
    guide: Callable[[int, frozenset[int]], Guide] | None = None  # for a chat's turn, from max_length and end tokens
    constraint_field: str | None = None  # the field that gave a constraint, which stays when `guide` takes that over
    token_bytes: Sequence[bytes] | None = None  # each token's text, in place of the vocabulary's
    line_limits: LineLimits | None = None
    tenant: str = ""  # whose request this is, if what it leaves in caches is kept from others
    after_tool: bool = False  # the prompt ends with a tool's result, so the user's next turn may part from it far back
    pooled_rows: int = 0  # if not 0, the answer is the vector that the model pools from this many last positions

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.do_sample is False and self.temperature != 0 and self._filters:
            problem = "has no effect with ", FieldName("do_sample"), ": false; leave one of the two out."
            raise RequestError(self._filters[0], *problem)
        if self.max_length is not None and (self.min_tokens or 0) > self.max_length:
            raise RequestError("min_tokens", "cannot be more than ", FieldName("max_length"), ".")
        check_count("eos", self.end_tokens or [], MAX_END_TOKENS)
        for name in ("cache_salt", "adapter"):
            if getattr(self, name) is not None:
                check_text(name, getattr(self, name), MAX_SALT_LENGTH)
        if isinstance(self.prompt, str):
            check_text("prompt", self.prompt, math.inf)
        elif not isinstance(self.prompt, Sequence | Prompt) or not self.prompt:
            raise RequestError("prompt", "must be text, or a list of at least one token id.")
        self._check_constraint()

    def _check_constraint(self) -> None:
        given = [kind for kind in _CONSTRAINTS if getattr(self, kind) is not None]
        if len(given) > 1:
            problem = "cannot be combined with ", FieldName(given[0]), "; give at most one constraint."
            raise RequestError(given[1], *problem)
        if given:
            object.__setattr__(self, "constraint_field", given[0])
        if given and self.line_limits:
            problem = "cannot be combined with ", FieldName(given[0]), ", since it could cut a match short."
            raise RequestError("line_limits", *problem)
        if self.json_whitespace not in (None, "model", "compact"):
            raise RequestError("json_whitespace", 'must be "model" or "compact".')

    @property
    def _filters(self) -> list[str]:
        return [name for name in _FILTERS if getattr(self, name) is not None]

    @property
    def sampled(self) -> bool:
        wanted = self.default_do_sample if self.do_sample is None else self.do_sample
        return self.temperature != 0 and bool(wanted or self._filters)

    @property
    def end_tokens(self) -> list[int | str] | None:
        return as_list(self.eos)

    @property
    def constrained(self) -> bool:
        return self.guide is not None or self.constraint is not None

    @property
    def constraint(self) -> Constraint | None:
        for kind in _CONSTRAINTS:
            if (value := getattr(self, kind)) is not None:
                return Constraint(kind, value, self.json_whitespace or "model", self.cache_scope)
        return None

    @property
    def cache_scope(self) -> str:
        """Requests share a cache entry of any kind only within one scope, since a hit shows in the time taken."""
        return f"{self.tenant}\0{self.cache_salt or ''}"


INTERNAL_FIELDS = frozenset(
    {
        "top_logprobs",
        "prompt_logprobs",
        "after_tool",
        "default_max_length",
        "default_do_sample",
        "guide",
        "constraint_field",
        "token_bytes",
        "line_limits",
        "tenant",
        "pooled_rows",
    }
)
