"""Checking what a Python caller passes. Over HTTP, the bodies' schemas do this."""

from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from tokenloom.chat import Conversation
from tokenloom.engine.request import INTERNAL_FIELDS, Request
from tokenloom.errors import RequestError

GENERATE_FIELDS = {each.name for each in fields(Request)} - {"prompt", *INTERNAL_FIELDS}
CONVERSATION_FIELDS = {each.name for each in fields(Conversation)} - {"messages"}
CHAT_FIELDS = (GENERATE_FIELDS - {"echo", "token_healing"}) | CONVERSATION_FIELDS

_SWITCHES = (
    *("do_sample", "finish_match", "token_healing", "echo", "logprobs", "add_special_tokens", "skip_special_tokens"),
    *("include_stop_str_in_output", "parallel_tool_calls", "add_generation_prompt", "continue_final_message"),
)
# Request and Conversation check the rest.
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(_SWITCHES, (bool, "True or False")),
    **dict.fromkeys(("regex", "grammar", "reasoning_effort"), (str, "text")),
    "logit_bias": (Mapping, "a dict from token id to bias"),
    "json_schema": (Mapping | bool, "a dict, such as a pydantic model's model_json_schema()"),
    "choice": (list | tuple, "a list of texts"),
    "tools": (list | tuple, "a list of tools, each a dict in OpenAI's shape"),
    "tool_choice": (str | Mapping, "none, auto, required, or a dict that names a tool"),
    "thinking_token_budget": (int, "an integer"),
    "chat_template_kwargs": (Mapping, "a dict"),
}


def given_fields(values: dict[str, Any], known: Set[str]) -> dict[str, Any]:
    """Those that are not None."""
    for name, value in values.items():
        if name not in known:
            elsewhere = " It is one of chat's." if name in CONVERSATION_FIELDS else ""
            raise RequestError(name, f"is not a field.{elsewhere} The fields are {', '.join(sorted(known))}.")
        if value is not None and name in _TYPES and not isinstance(value, _TYPES[name][0]):
            raise RequestError(name, f"must be {_TYPES[name][1]}.")
    given = {name: value for name, value in values.items() if value is not None}
    # So that a bad value is not blamed on the first prompt.
    Request(prompt="", **{name: given[name] for name in given.keys() & GENERATE_FIELDS})
    return given


def plain(value: Any) -> Any:
    """Tensors, arrays, tuples and generators as lists. Bytes are left to be refused, or they would pass for ids."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping):
        return [each.tolist() if hasattr(each, "tolist") else each for each in value]
    return value


def is_several(value: Any) -> bool:
    """A list of prompts, as opposed to one prompt's token ids or messages."""
    return isinstance(value, list) and not (value and isinstance(value[0], int | Mapping))


@contextmanager
def at_index(index: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.parts += (f" (At index {index} of the prompts.)",)
        raise
