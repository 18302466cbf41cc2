"""Earlier calls as the model would have written them, for a template that leaves that to the message's text."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from tokenloom.chat.formats import CallFormat, Tags, written

_dumps = partial(json.dumps, ensure_ascii=False)


def write_calls(calls: CallFormat, functions: list[Mapping[str, Any]]) -> str:
    each = (
        written(calls.before_name[0])
        + function["name"]
        + written(calls.after_name[0])
        + _write_arguments(calls, function["arguments"])
        + written(calls.after_arguments[0])
        for function in functions
    )
    separator = "\n" if calls.separator is None else written(calls.separator)
    return calls.starts[0] + written(calls.open) + separator.join(each) + written(calls.close)


def _write_arguments(calls: CallFormat, arguments: Mapping[str, Any] | str) -> str:
    if isinstance(arguments, str):  # a call that was cut off
        return arguments
    if calls.arguments == "python":
        values = {key: _dumps(v) if isinstance(v, str | list | dict) else repr(v) for key, v in arguments.items()}
        return "(" + ", ".join(f"{key}={value}" for key, value in values.items()) + ")"
    if isinstance(tags := calls.arguments, Tags):
        values = {key: value if isinstance(value, str) else _dumps(value) for key, value in arguments.items()}
        before, after = written(tags.before_key), written(tags.after_key) + tags.padding
        return "".join(before + key + after + value + tags.padding + tags.end for key, value in values.items())
    return _dumps(arguments)
