"""What a caller may set, declared once. The routes' bodies and the Python API take names, types and help from here.

None means that a setting was left out. Python's callers may give a tuple for a list, and any mapping for a dict.
"""

from dataclasses import dataclass
from typing import Any, Literal

from tokenloom.errors import FieldName, RequestError
from tokenloom.sampling.params import SamplingParams, as_list, check_count, check_text, param

MAX_END_TOKENS = 256
MAX_SALT_LENGTH = 1024

_FILTERS = ("temperature", "top_k", "top_p", "min_p", "filter_thres")
_CONSTRAINTS = ("regex", "json_schema", "choice", "grammar")


@dataclass(frozen=True, kw_only=True)
class CommonSettings(SamplingParams):
    """Those that mean the same in every protocol."""

    regex: str | None = param("Python syntax. The new text satisfies re.fullmatch.")
    finish_match: bool = param("Steer a constrained answer to a full match in time.", default=True)
    json_whitespace: Literal["model", "compact"] | None = param(
        "JSON keeps the model's own layout, or has no spaces at all."
    )
    add_special_tokens: bool | None = param("Add the start token. Left out: to a prompt, not a chat.")
    cache_salt: str | None = param("Requests share cached prefixes only if their salts are equal.")
    priority: int | None = param("Lower runs first, among one key's own requests.", within=(-(2**63), 2**63 - 1))


@dataclass(frozen=True, kw_only=True)
class Settings(CommonSettings):
    """Those of /generate and of Python's `generate`, with every check that needs no model."""

    max_length: int | None = param(
        "Most new tokens. Left out: 100, or what the context has room for.", within=(0, 2**31)
    )
    eos: int | str | list[int | str] | None = param("End tokens, by id or text. [] means none.")
    do_sample: bool | None = param("false is greedy. A temperature or a filter implies true.")
    filter_thres: float | None = param("Drop this share of the vocabulary, worst first.", within=(0, 1))
    json_schema: dict[str, Any] | bool | None = param("The new text is JSON that fits this schema.")
    choice: list[str] | None = param("The new text is one of these.")
    grammar: str | None = param("The new text fits this Lark grammar.")
    token_healing: bool = param("Re-tokenize across the prompt's end.", default=False)
    echo: bool = param("Put the prompt before the new text.", default=False)
    logprobs: bool = param("Add each new token's log-probability under the unfiltered model.", default=False)
    adapter: str | None = param("The name of an adapter that was given to --lora.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.do_sample is False and self.temperature != 0 and self.filters:
            problem = "has no effect with ", FieldName("do_sample"), ": false; leave one of the two out."
            raise RequestError(self.filters[0], *problem)
        if self.max_length is not None and (self.min_tokens or 0) > self.max_length:
            raise RequestError("min_tokens", "cannot be more than ", FieldName("max_length"), ".")
        check_count("eos", self.end_tokens or [], MAX_END_TOKENS)
        for name in ("cache_salt", "adapter"):
            if getattr(self, name) is not None:
                check_text(name, getattr(self, name), MAX_SALT_LENGTH)
        if len(given := self.constraint_kinds) > 1:
            problem = "cannot be combined with ", FieldName(given[0]), "; give at most one constraint."
            raise RequestError(given[1], *problem)
        if self.json_whitespace not in (None, "model", "compact"):
            raise RequestError("json_whitespace", 'must be "model" or "compact".')

    @property
    def filters(self) -> list[str]:
        """The names of those that were given."""
        return [name for name in _FILTERS if getattr(self, name) is not None]

    @property
    def constraint_kinds(self) -> list[Any]:
        """The names of those that were given."""
        return [kind for kind in _CONSTRAINTS if getattr(self, kind) is not None]

    @property
    def end_tokens(self) -> list[int | str] | None:
        return as_list(self.eos)
