"""The schema of a tool's arguments, as a part of the grammar of a turn's calls.

An agent sends many tools that it did not write. So unless a tool is strict, a part of its schema that cannot be
enforced is left out and reported. Running out of time is never a reason to enforce less.

Each `cache_scope` here is only a part of a cache's key.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any, NamedTuple

from tokenloom.constraints import keywords, schema
from tokenloom.constraints.automaton import Automaton
from tokenloom.constraints.cases import Cases
from tokenloom.constraints.document import Document
from tokenloom.constraints.keywords import KINDS
from tokenloom.constraints.limits import (
    BURST_SECONDS,
    MAX_COMPILE_SECONDS,
    Clock,
    CompileClock,
    ConstraintError,
    OutOfTimeError,
    blaming,
)
from tokenloom.constraints.members import Members
from tokenloom.constraints.nodes import Node
from tokenloom.constraints.strings import Strings
from tokenloom.constraints.syntax import Syntax

_JSON = Syntax(any_order=True)


class Arguments(NamedTuple):
    root: Node
    left_out: tuple[str, ...] = ()


class _Fault(NamedTuple):
    """A subschema of which only the type can be enforced."""

    pointer: str
    kinds: frozenset[str]
    problem: str


@lru_cache(512)
def translate(source: str, syntax: Syntax, strict: bool, cache_scope: str) -> Arguments:
    with nullcontext() if strict else _noting_faults():
        return _translate(source, syntax, strict, ())
    return _translate(source, syntax, strict, _faults(source, cache_scope))


@lru_cache(1024)
def member_types(source: str, name: str, cache_scope: str) -> frozenset[str]:
    """The JSON types that an argument may have, given that the model was able to write it."""
    kinds = _member_kinds(source, name, ()) or _member_kinds(source, name, _faults(source, cache_scope))
    return _json_types(kinds)


class Shape:
    """The JSON types that a value inside some arguments may have, for a notation that does not show them."""

    def __init__(self, cases: Cases, members: Members, values: list[keywords.Case]) -> None:
        self._cases, self._members, self._values = cases, members, values
        self._inside: dict[str | int, Shape] = {}
        self.types = _json_types(kind for value in values for kind in keywords.kinds(value))
        self._tuple_length = max((len(each.get("prefixItems", ())) for value in values for each in value), default=0)

    @classmethod
    def of(cls, source: str, cache_scope: str) -> "Shape":
        """Of all the arguments. It is for one reading, since it has a time limit."""
        faults = _faults(source, cache_scope)
        document = _read(source, clock := CompileClock(MAX_COMPILE_SECONDS), False, faults)
        cases = Cases(document, members := Members(Strings(document, clock)), clock)
        return cls(cases, members, list(cases.of([document.root])))

    def inside(self, step: str | int) -> "Shape":
        """Of a member by its name, or of an item by its index."""
        step = step if isinstance(step, str) else min(step, self._tuple_length)
        if step not in self._inside:
            holders = [
                each
                for each in self._values
                if ("object" if isinstance(step, str) else "array") in keywords.kinds(each)
            ]
            with blaming("tools"):
                values = [value for holder in holders for value in self._cases.of(self._schemas(holder, step))]
            self._inside[step] = Shape(self._cases, self._members, values)
        return self._inside[step]

    def _schemas(self, holder: keywords.Case, step: str | int) -> list[Any]:
        if isinstance(step, str):
            return self._members.schemas(holder, step)
        return [schema.item_schema(each, step) for each in holder]


def _json_types(kinds: Iterable[str]) -> frozenset[str]:
    return frozenset("number" if kind == "fraction" else kind for kind in kinds)


def may_begin(source: str, members: str, cache_scope: str) -> bool:
    """Whether some arguments begin with this JSON text, which ends with a whole value."""
    with suppress(ConstraintError):
        root, clock = translate(source, _JSON, False, cache_scope).root, Clock(BURST_SECONDS)
        automaton = Automaton(root, clock)
        state = automaton.read(automaton.start, members, clock)
        return any(automaton.read(state, mark, clock).distance < math.inf for mark in ",}]")
    return True


def _read(source: str, clock: Clock, strict: bool, faults: Iterable[_Fault]) -> Document:
    document = schema.read(source, clock, strict=strict)
    for fault in faults:
        document.keep_only_type(*fault)
    return document


def _translate(source: str, syntax: Syntax, strict: bool, faults: Iterable[_Fault]) -> Arguments:
    clock = CompileClock.for_text(source)
    document = _read(source, clock, strict, faults)
    root = schema.translate(document, document.root, syntax, clock)
    Automaton(root, CompileClock.for_text(source)).check_matches()
    return Arguments(root, tuple(document.left_out))


def _member_kinds(source: str, name: str, faults: Iterable[_Fault]) -> frozenset[str]:
    clock = CompileClock(MAX_COMPILE_SECONDS)
    return _kinds(document := _read(source, clock, False, faults), document.root, clock, name)


def _kinds(document: Document, subschema: Any, clock: Clock, member: str | None = None) -> frozenset[str]:
    """Of a schema's values, or of a member of them. None at all if the schema cannot be taken apart."""
    members = Members(Strings(document, clock))
    cases = Cases(document, members, clock)
    with _noting_faults():
        values = cases.of([subschema])
        if member is not None:
            values = [value for case in values for value in cases.of(members.schemas(case, member))]
        return frozenset(kind for value in values for kind in keywords.kinds(value))
    return frozenset()


@lru_cache(64)
def _faults(source: str, cache_scope: str) -> tuple[_Fault, ...]:
    """The innermost subschemas that keep the whole from being enforced. The root is never one of them."""
    clock = CompileClock(MAX_COMPILE_SECONDS)
    document = schema.read(source, clock, strict=False)
    faults: list[_Fault] = []
    seen: set[int] = set()

    def mend(subschema: dict[str, Any]) -> bool:
        """Whether it can be enforced in the end. One that leads back to a faulty schema above it is left as it is."""
        if not (problem := _problem(document, subschema, clock)):
            return True
        if id(subschema) in seen:
            return False
        seen.add(id(subschema))
        to_blame = subschema is not document.root
        for part in _parts(document.keywords(subschema)):
            count = len(faults)
            to_blame &= mend(part)
            if len(faults) > count and not (problem := _problem(document, subschema, clock)):
                return True
        if not to_blame or not (pointer := document.pointer(subschema)):
            return False
        # As `member_types` finds them without knowing of the fault.
        kinds = _kinds(document, subschema, clock) or document.keywords(subschema).get("type") or frozenset(KINDS)
        faults.append(_Fault(pointer, kinds, f"{problem} Only its type is enforced."))
        document.keep_only_type(*faults[-1])
        return True

    mend(document.root)
    return tuple(faults)


def _problem(document: Document, subschema: Any, clock: Clock) -> str | None:
    with _noting_faults() as problems:
        Automaton(schema.translate(document, subschema, _JSON, clock), clock).check_matches()
    return problems[0] if problems else None


@contextmanager
def _noting_faults() -> Iterator[list[str]]:
    """Gives a list for the schema's own fault. Time that runs out is not one, and is raised."""
    problems: list[str] = []
    try:
        yield problems
    except OutOfTimeError:
        raise
    except ConstraintError as error:
        problems.append(str(error))


def _parts(given: keywords.Keywords) -> list[dict[str, Any]]:
    """The subschemas of a schema's values and of their members and items. Required properties come first."""
    properties = given.get("properties", {})
    parts = [properties.get(name) for name in dict.fromkeys([*given.get("required", ()), *properties])]
    parts += [part for keyword in ("allOf", "anyOf", "oneOf", "prefixItems") for part in given.get(keyword, ())]
    parts += [given.get("items"), given.get("additionalProperties"), *given.get("patternProperties", {}).values()]
    return [part for part in parts if isinstance(part, dict)]
