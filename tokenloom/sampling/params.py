"""The sampling settings, and the checks that all settings share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, get_args

from tokenloom.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGIT_BIASES = 4096


def param(help: str, *, within: tuple[float, float] | None = None, default: Any = None) -> Any:
    """A field that users set, with its line of documentation and, for a number, its bounds."""
    return field(default=default, metadata={"help": help, "within": within})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """None means that one was left out."""

    temperature: float | None = param("0 is greedy.", within=(0, 10_000))
    top_k: int | None = param("Keep the best k tokens; 0 and -1 are off.", within=(-1, 2**31))
    top_p: float | None = param("Keep the best tokens that make up this much probability.", within=(0, 1))
    min_p: float | None = param("Keep tokens at least this share as likely as the best.", within=(0, 1))
    repetition_penalty: float | None = param("As in transformers; counts the prompt.", within=(0.001, 1000))
    presence_penalty: float | None = param("As in OpenAI's API.", within=(-2, 2))
    frequency_penalty: float | None = param("As in OpenAI's API.", within=(-2, 2))
    # JSON's keys are text. From Python they may also be integers.
    logit_bias: dict[str, float] | None = param("From token id to a bias of -100 to 100.")
    seed: int | None = param("Random if left out.", within=(-(2**63), 2**64 - 1))
    stop: str | list[str] | None = param("Ends the answer, and is not part of it.")
    min_tokens: int | None = param("No end token or stop string counts before this many tokens.", within=(0, 2**31))
    skip_special_tokens: bool | None = param("false writes special tokens into the text.")
    include_stop_str_in_output: bool | None = param("Keep the stop string at the end of the text.")

    def __post_init__(self) -> None:
        for name, low, high, whole in _bounds(type(self)):  # type: ignore[arg-type]
            check_number(name, getattr(self, name), low, high, whole=whole)
        check_count("logit_bias", self.logit_bias or {}, MAX_LOGIT_BIASES)
        for bias in (self.logit_bias or {}).values():
            check_number("logit_bias", bias, -100, 100)
        check_count("stop", self.stop_strings, MAX_STOP_STRINGS)
        for stop in self.stop_strings:
            check_text("stop", stop, MAX_STOP_LENGTH)
            if not stop:
                raise RequestError("stop", "a stop string cannot be empty.")

    @property
    def stop_strings(self) -> list[str]:
        return as_list(self.stop) or []


@cache
def _bounds(params: type[SamplingParams]) -> list[tuple[str, float, float, bool]]:
    bounded = ((each, within) for each in fields(params) if (within := each.metadata.get("within")))
    return [(each.name, low, high, float not in get_args(each.type)) for each, (low, high) in bounded]


def as_list(value: Any) -> list[Any] | None:
    """The values of a field that takes one or several."""
    if value is None:
        return None
    return list(value) if isinstance(value, list | tuple) else [value]


def check_number(name: str, value: object, low: float, high: float, *, whole: bool = False) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or (whole and isinstance(value, float)):
        raise RequestError(name, f"must be {'an integer' if whole else 'a number'}.")
    if not low <= value <= high:
        raise RequestError(name, f"must be from {low:,} to {high:,}.")


def check_count(name: str, items: Sequence[Any] | Mapping[Any, Any], most: int) -> None:
    if len(items) > most:
        raise RequestError(name, f"has {len(items):,} entries, and at most {most:,} are allowed.")


def check_text(name: str, text: object, most: float) -> None:
    if not isinstance(text, str):
        raise RequestError(name, "must be text.")
    if len(text) > most:
        raise RequestError(name, f"has {len(text):,} characters, and at most {most:,} are allowed.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(name, f"character {error.start:,} is a lone surrogate, which is not text.") from None
