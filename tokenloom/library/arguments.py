"""Checking what a Python caller passes. Over HTTP, the bodies' schemas do this."""

from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import fields
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from tokenloom.chat import Conversation
from tokenloom.engine.settings import Settings
from tokenloom.errors import RequestError

_DECLARED = {each.name: each for each in (*fields(Conversation), *fields(Settings))}
GENERATE_FIELDS = {each.name for each in fields(Settings)}
CONVERSATION_FIELDS = {each.name for each in fields(Conversation)} - {"messages"}
CHAT_FIELDS = (GENERATE_FIELDS - {"echo", "token_healing"}) | CONVERSATION_FIELDS

# For each declared type, those that stand for it, and its name in an error.
_TYPES: dict[Any, tuple[Any, str]] = {
    dict: (Mapping, "a dict"),
    list: (list | tuple, "a list"),
    str: (str, "text"),
    Literal: (str, "text"),
    int: (int, "an integer"),
    float: (int | float, "a number"),
    bool: (bool, "True or False"),
}


def given_fields(values: dict[str, Any], known: Set[str]) -> dict[str, Any]:
    """Those that are not None."""
    for name, value in values.items():
        if name not in known:
            elsewhere = " It is one of chat's." if name in CONVERSATION_FIELDS else ""
            raise RequestError(name, f"is not a field.{elsewhere} The fields are {', '.join(sorted(known))}.")
        if value is not None:
            _check_type(name, value)
    given = {name: value for name, value in values.items() if value is not None}
    # So that a bad value is not blamed on the first prompt.
    Settings(**{name: given[name] for name in given.keys() & GENERATE_FIELDS})
    return given


def _check_type(name: str, value: object) -> None:
    declared = _DECLARED[name].type
    allowed = [_TYPES[get_origin(each) or each] for each in get_args(declared) or [declared] if each is not NoneType]
    if not any(isinstance(value, kinds) for kinds, _ in allowed):
        hint = " Of a pydantic model, give its model_json_schema()." if name == "json_schema" else ""
        raise RequestError(name, f"must be {' or '.join(word for _, word in allowed)}.{hint}")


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
