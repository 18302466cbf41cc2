"""Chat templates, run in the dialect of Jinja that they are written for, which is transformers'.

A template comes with a checkpoint and is not trusted. It runs in a sandbox, on a copy of its input as plain data.
"""

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import is_dataclass
from datetime import datetime
from functools import lru_cache
from itertools import count
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenloom.errors import RequestError

_REASONING = ("reasoning_content", "thinking", "reasoning")
_END_OF_CONTINUED = "CONTINUE_FINAL_MESSAGE_TAG"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SCALARS = frozenset({str, int, float, bool, type(None)})
_limit = ContextVar("limit", default=(math.inf, math.inf))  # the seconds allowed, and the thread's time when they end
_operations = count()


class _GivenList(list[Any]):
    """A list of the input, which a template cannot change."""


def render(source: str, messages: Sequence[Any], tools: Any, options: Mapping[str, Any]) -> str:
    variables = {"documents": None, "add_generation_prompt": False, **_plain(options), "tools": _plain(tools)}
    chat = _GivenList(map(_with_aliases, _plain(messages)))
    if not variables.pop("continue_final_message", False):
        return _compile(source).render(variables, messages=chat)
    continued = _mark_end(chat[-1])
    text, mark, rest = _compile(source).render(variables, messages=chat).rpartition(_END_OF_CONTINUED)
    if not mark or continued.strip() not in text:
        raise TemplateError("it does not write the last message as it is, so that cannot be continued")
    # A template that trimmed the space after the mark would have trimmed the message's own.
    return text if rest.startswith(" ") else text.rstrip()


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Stop templates after this much of the thread's processor time. Some are quadratic in the number of messages."""
    previous = _limit.set((seconds, time.thread_time() + seconds))
    try:
        yield
    finally:
        _limit.reset(previous)


def _with_aliases(message: dict[str, Any]) -> dict[str, Any]:
    """Templates test whether a key is there, not whether it is null, and differ in their name for reasoning."""
    message = {key: value for key, value in message.items() if value is not None}
    if names := [name for name in _REASONING if name in message]:
        return {"thinking": message[names[0]], **message, "reasoning_content": message[names[0]]}
    return message


def _mark_end(message: dict[str, Any]) -> str:
    """Put a mark after the message's last text, and return that text."""
    holder, key = message, "content"
    if isinstance(message.get(key), list | tuple):
        holder, key = next((part for part in reversed(message[key]) if "text" in part), {}), "text"
    if not isinstance(text := holder.get(key), str):
        raise TemplateError("the last message has no text to continue")
    holder[key] = f"{text}{_END_OF_CONTINUED} "
    return text


def _plain(value: Any) -> Any:
    """The sandbox cannot know which methods of a Python caller's own objects are safe."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (_GivenList if isinstance(value, list) else tuple)(map(_plain, value))
    if isinstance(value, str | int | float):
        return json.loads(json.dumps(value))  # an enum's member becomes its value
    if is_dataclass(value):
        return _plain(vars(value))
    convert = getattr(value, "model_dump", None) or getattr(value, "tolist", None)  # pydantic's, and numpy's
    return _plain(convert()) if convert else f"<{type(value).__name__}>"


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja has no time limit, but every loop over messages comes through one of these methods."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        _count_operation()
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]  # Jinja gets here by way of an AttributeError, which is slow
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _count_operation()
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Templates that were written for llama.cpp, such as one of Kimi's, keep a queue in a list of their own."""
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def is_safe_callable(self, obj: Any) -> bool:
        _count_operation()
        return super().is_safe_callable(obj)


def _count_operation() -> None:
    if not next(_operations) % 1024:
        seconds, deadline = _limit.get()
        if time.thread_time() > deadline:
            raise RequestError("messages", f"the chat template takes more than {seconds:g} s for so many. Send fewer.")


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and writes its body as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Python reads some attributes with underscores by itself, past the sandbox, so a template may set none."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name}, which begins with an underscore")
        super().__setitem__(name, value)


class _Dict:
    """In place of the type, whose unbound methods would get round the sandbox's checks."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(64)
def _compile(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    sandbox.filters["tojson"] = _tojson
    sandbox.globals |= {
        "dict": _Dict(),
        "namespace": _Namespace,
        "raise_exception": _raise_exception,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    return sandbox.from_string(source)
