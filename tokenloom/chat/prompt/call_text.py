"""Earlier calls as the model would have written them, for a template that leaves that to the message's text."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tokenloom.chat.markup import CallFormat, Elements, Tags, written

_dumps = partial(json.dumps, ensure_ascii=False)


def write_calls(calls: CallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    each = (
        written(calls.before_name[0])
        + function["name"]
        + written(calls.after_name[0])
        + _write_arguments(calls, function["arguments"])
        + written(calls.after_arguments[0])
        for function in functions
    )
    separator = "\n" if calls.separator is None else written(calls.separator)
    return calls.starts[0] + written(calls.open) + separator.join(each) + written(calls.close[0])


def _write_arguments(calls: CallFormat, arguments: Mapping[str, Any] | str) -> str:
    if isinstance(arguments, str):  # a call that was cut off
        return arguments
    if calls.arguments == "python":
        values = {key: _dumps(v) if isinstance(v, str | list | dict) else repr(v) for key, v in arguments.items()}
        return "(" + ", ".join(f"{key}={value}" for key, value in values.items()) + ")"
    if isinstance(tags := calls.arguments, Tags):
        values = {key: _labelled(tags, value) for key, value in arguments.items()}
        before, after = written(tags.before_key), written(tags.after_key) + tags.padding
        return "".join(before + key + after + value + tags.padding + tags.end for key, value in values.items())
    return _elements(calls.arguments.prefix, arguments) if isinstance(calls.arguments, Elements) else _dumps(arguments)


def _elements(prefix: str, value: object) -> str:
    if not isinstance(value, Mapping | list):
        return value if isinstance(value, str) else _dumps(value)
    inside = value.items() if isinstance(value, Mapping) else (("item", each) for each in value)
    return "".join(f"{prefix}<{key}>{_elements(prefix, each)}{prefix}</{key}>" for key, each in inside)


def _labelled(tags: Tags, value: object) -> str:
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return tags.label(kinds.get(type(value), "number")) + (value if isinstance(value, str) else _dumps(value))
