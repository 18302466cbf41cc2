"""A request as plain data, with every check that needs no model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.engine.prompt import Prompt
from tokenloom.engine.settings import Settings
from tokenloom.errors import FieldName, RequestError
from tokenloom.sampling.guide import CompiledConstraint, Constraint
from tokenloom.sampling.lines import LineLimits
from tokenloom.sampling.params import check_text, param

DEFAULT_MAX_LENGTH = 100
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True, kw_only=True)
class Request(Settings):
    """One prompt, the caller's settings for it, and what front ends add to those."""

    prompt: str | Sequence[int] | Prompt
    top_logprobs: int = param("Alternatives beside each log-probability.", within=(0, MAX_TOP_LOGPROBS), default=0)
    prompt_logprobs: bool = False
    default_max_length: int | None = DEFAULT_MAX_LENGTH  # stands in for max_length; None fills the context
    default_do_sample: bool = False  # stands in for do_sample; other protocols set it, and get the makers' settings
    compiled: CompiledConstraint | None = None
    line_limits: LineLimits | None = None
    penalty_window: int | None = None  # as in `Sampler`
    stands_alone: bool = False  # the answer's text is what the tokenizer decodes, not what its tokens add to the prompt
    tenant: str = ""  # whose request this is, if what it leaves in caches is kept from others

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.prompt, str):
            check_text("prompt", self.prompt, math.inf)
        elif not isinstance(self.prompt, Sequence | Prompt) or not self.prompt:
            raise RequestError("prompt", "must be text, or a list of at least one token id.")
        if self.line_limits and (given := self.constraint_kinds):
            problem = "cannot be combined with ", FieldName(given[0]), ", since it could cut a match short."
            raise RequestError("line_limits", *problem)

    @property
    def sampled(self) -> bool:
        wanted = self.default_do_sample if self.do_sample is None else self.do_sample
        return self.temperature != 0 and bool(wanted or self.filters)

    @property
    def constrained(self) -> bool:
        return self.compiled is not None or self.constraint is not None

    @property
    def constraint(self) -> Constraint | None:
        if not (given := self.constraint_kinds):
            return None
        return Constraint(given[0], getattr(self, given[0]), self.json_whitespace or "model", self.cache_scope)

    @property
    def cache_scope(self) -> str:
        return cache_scope(self.tenant, self.cache_salt)


def cache_scope(tenant: str, salt: str | None) -> str:
    """Requests share a cache entry of any kind only within one scope, since a hit shows in the time taken."""
    return f"{tenant}\0{salt or ''}"
