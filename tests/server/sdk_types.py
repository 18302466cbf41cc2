"""Every field that an SDK declares for a request, and proof of what the server does with each.

A field is named by its path, such as `messages[user].content[text].text`. Lists add nothing to a path. Brackets hold
the `type`, or else the `role`, that tells one kind of object from its neighbours.
"""

import copy
import re
import typing
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

LEFT_OUT = object()
_TAGS = ("type", "role")


def fields_of(declared, path="", parents=()):
    """The paths in one of an SDK's TypedDicts or pydantic models."""
    is_model = isinstance(declared, type) and issubclass(declared, BaseModel)
    if not (is_model or is_typeddict(declared)):
        return {found for inner in typing.get_args(declared) for found in fields_of(inner, path, parents)}
    if declared in parents:
        return set()
    if is_model:
        hints = {each.alias or name: each.annotation for name, each in declared.model_fields.items()}
    else:
        hints = get_type_hints(declared)
    tag = next((name for name in _TAGS if path and _literals(hints.get(name))), None)
    kinds = {f"{path}[{kind}]" for kind in _literals(hints.pop(tag))} if tag else set()
    found = set(kinds)
    for holder in kinds or [path]:
        for name, hint in hints.items():
            inner = f"{holder}.{name}".removeprefix(".")
            found |= {inner} | fields_of(hint, inner, (*parents, declared))
    return found


def _literals(hint):
    """The values of a Literal, which may be optional."""
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    inner = [each for each in typing.get_args(hint) if each is not type(None)]
    return _literals(inner[0]) if len(inner) == 1 else ()


@dataclass(frozen=True)
class _Verdict:
    """`given` is laid over the test's own body, and the two together must hold the field.

    That body is compared with one in which the field is `other`, or is left out. With `inside`, the verdict stands
    for all that is inside the field too.
    """

    given: dict = field(default_factory=dict)
    other: Any = LEFT_OUT
    inside: bool = False


class Honoured(_Verdict):
    """The field changes what the server does."""


class Harmless(_Verdict):
    """The field is accepted, and changes nothing because it asks for nothing that an answer could show."""


@dataclass(frozen=True)
class Refused:
    """The field, with all that is inside it, gets a 4xx that has its name, or the words in `naming`."""

    given: dict
    naming: str | None = None
    inside = True


def check_all_judged(declared, verdicts, same=None):
    """Each field has a verdict, is inside one that stands for it, or only holds others. Each verdict is for a field.

    `same` maps patterns to replacements, which turn a path into another that the same code reads.
    """
    fields = fields_of(declared)
    for pattern, replacement in (same or {}).items():
        fields = {re.sub(pattern, replacement, path) for path in fields}
    covered = tuple(path + step for path, verdict in verdicts.items() if verdict.inside for step in ".[")
    holders = {path[: step.start()] for path in fields for step in re.finditer(r"[.\[]", path)}
    unjudged = {path for path in fields - verdicts.keys() - holders if not path.startswith(covered)}
    assert not unjudged, f"The SDK has fields that nobody has judged: {sorted(unjudged)}"
    assert not verdicts.keys() - fields, f"The SDK has no such fields: {sorted(verdicts.keys() - fields)}"


def prove(path, verdict, body, observe):
    """`observe(body)` gives a status, and either the error's message or all that a caller could tell apart."""
    body = copy.deepcopy(body | verdict.given)
    place = _find(body, re.findall(r"\[[^\]]+\]|[^.\[]+", path), None)
    assert place, f"The body does not hold {path}."
    status, seen = observe(body)
    if isinstance(verdict, Refused):
        assert 400 <= status < 500 and (verdict.naming or re.findall(r"\w+", path)[-1]) in seen, (status, seen)
        return
    holder, key = place
    if verdict.other is LEFT_OUT:
        del holder[key]
    else:
        assert holder[key] != verdict.other
        holder[key] = verdict.other
    other_status, other = observe(body)
    assert status == other_status == 200, (seen, other)
    assert (seen != other) if isinstance(verdict, Honoured) else (seen == other), (seen, other)


def _find(value, steps, place):
    """The holder and key of the first value at this path."""
    if not steps:
        return place
    if isinstance(value, list):
        return next(filter(None, (_find(item, steps, (value, index)) for index, item in enumerate(value))), None)
    step, *rest = steps
    if not isinstance(value, dict):
        return None
    if step.startswith("["):
        return _find(value, rest, place) if step[1:-1] in (value.get(tag) for tag in _TAGS) else None
    return _find(value[step], rest, (value, step)) if step in value else None
