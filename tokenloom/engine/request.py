"""A request as plain data, with every check that needs no model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint

DEFAULT_MAX_LENGTH = 100
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_END_TOKENS = 256
MAX_LOGIT_BIASES = 4096
MAX_TOP_LOGPROBS = 20
MAX_SALT_LENGTH = 1024

_FILTERS = ("temperature", "top_k", "top_p", "min_p", "filter_thres")
_CONSTRAINTS: tuple[Any, ...] = ("regex", "json_schema", "choice", "grammar")
_INTEGERS = {"max_length": (0, 2**31), "top_k": (-1, 2**31), "seed": (-(2**63), 2**64 - 1)}
_INTEGERS["top_logprobs"] = (0, MAX_TOP_LOGPROBS)
_REALS = {
    "temperature": (0, 10_000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "filter_thres": (0, 1),
    "repetition_penalty": (0.001, 1000),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    """One prompt and how to continue it. None means that a field was left out."""

    prompt: str | Sequence[int]
    max_length: int | None = None
    eos: int | str | Sequence[int | str] | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    filter_thres: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[Any, float] | None = None  # keys are token ids, as integers or as JSON's text
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    regex: str | None = None
    json_schema: Mapping[str, Any] | bool | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    finish_match: bool = True
    token_healing: bool = False
    echo: bool = False
    logprobs: bool = False
    top_logprobs: int = 0  # alternatives to report beside each log-probability
    prompt_logprobs: bool = False
    cache_salt: str | None = None
    default_max_length: int | None = DEFAULT_MAX_LENGTH  # stands in for max_length; None fills the context

    def __post_init__(self) -> None:
        for name, (low, high) in _INTEGERS.items():
            _check_number(name, getattr(self, name), low, high, whole=True)
        for name, (least, most) in _REALS.items():
            _check_number(name, getattr(self, name), least, most)
        if self.do_sample is False and self.temperature != 0 and self._filters:
            raise RequestError(self._filters[0], "has no effect with do_sample: false; leave one of the two out.")
        _check_count("logit_bias", self.logit_bias or {}, MAX_LOGIT_BIASES)
        for bias in (self.logit_bias or {}).values():
            _check_number("logit_bias", bias, -100, 100)
        _check_count("eos", self.end_tokens or [], MAX_END_TOKENS)
        _check_count("stop", self.stop_strings, MAX_STOP_STRINGS)
        for stop in self.stop_strings:
            _check_text("stop", stop, MAX_STOP_LENGTH)
            if not stop:
                raise RequestError("stop", "a stop string cannot be empty.")
        if self.cache_salt is not None:
            _check_text("cache_salt", self.cache_salt, MAX_SALT_LENGTH)
        if isinstance(self.prompt, str):
            _check_text("prompt", self.prompt, math.inf)
        elif not isinstance(self.prompt, Sequence) or not self.prompt:
            raise RequestError("prompt", "must be text, or a list of at least one token id.")
        self._check_constraint()

    def _check_constraint(self) -> None:
        given = [kind for kind in _CONSTRAINTS if getattr(self, kind) is not None]
        if len(given) > 1:
            raise RequestError(given[1], f"cannot be combined with {given[0]}; give at most one constraint.")
        if given and (self.stop_strings or self.end_tokens):
            culprit = "stop" if self.stop_strings else "eos"
            raise RequestError(culprit, f"cannot be combined with {given[0]}, since it could cut a match short.")

    @property
    def _filters(self) -> list[str]:
        return [name for name in _FILTERS if getattr(self, name) is not None]

    @property
    def sampled(self) -> bool:
        return self.temperature != 0 and bool(self.do_sample or self._filters)

    @property
    def stop_strings(self) -> list[str]:
        return _listed(self.stop) or []

    @property
    def end_tokens(self) -> list[int | str] | None:
        return _listed(self.eos)

    @property
    def constraint(self) -> Constraint | None:
        given = (Constraint(kind, getattr(self, kind)) for kind in _CONSTRAINTS)
        return next((each for each in given if each.value is not None), None)


def _listed(value: Any) -> list[Any] | None:
    if value is None:
        return None
    return list(value) if isinstance(value, list | tuple) else [value]


def _check_number(name: str, value: object, low: float, high: float, *, whole: bool = False) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or (whole and isinstance(value, float)):
        raise RequestError(name, f"must be {'an integer' if whole else 'a number'}.")
    if not low <= value <= high:
        raise RequestError(name, f"must be from {low:,} to {high:,}.")


def _check_count(name: str, items: Sequence[Any] | Mapping[Any, Any], most: int) -> None:
    if len(items) > most:
        raise RequestError(name, f"has {len(items):,} entries, and at most {most:,} are allowed.")


def _check_text(name: str, text: object, most: float) -> None:
    if not isinstance(text, str):
        raise RequestError(name, "must be text.")
    if len(text) > most:
        raise RequestError(name, f"has {len(text):,} characters, and at most {most:,} are allowed.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(name, f"character {error.start:,} is a lone surrogate, which is not text.") from None
