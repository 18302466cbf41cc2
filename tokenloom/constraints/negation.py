"""The ways in which a value can fail a schema, which `not`, `oneOf` and `if` need.

A way is listed only if every validator would agree on it, so `format` and `dependencies` give none.
"""

from collections.abc import Iterator
from typing import Any

from tokenloom.constraints.document import Document
from tokenloom.constraints.keywords import NUMBERS, Case, Keywords, constants, kind_of, kinds, names, required
from tokenloom.constraints.limits import Clock
from tokenloom.constraints.members import Members

_DEPTH = 6  # of subschemas, that a proof looks into
_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITES |= {opposite: keyword for keyword, opposite in _OPPOSITES.items()}
_KINDS = {"Length": {"string"}, "Items": {"array"}, "Properties": {"object"}}


class Negation:
    def __init__(self, document: Document, members: Members, clock: Clock) -> None:
        self._document, self._members, self._clock = document, members, clock
        self._negated: dict[int, Keywords] = {}

    def negated(self, schema: Any) -> Any:
        """The schema `{"not": schema}`. It is the same object each time, so that recursion comes to an end."""
        if isinstance(schema, bool):
            return not schema
        return self._negated.setdefault(id(schema), Keywords({"not": schema}))

    def ways(self, case: Case, schema: Any) -> Iterator[Any]:
        """Schemas that each make a value of the case fail `schema`, the most natural first. True if all fail anyway."""
        possible = set(kinds(case))
        failing = self._failing(case, schema, _DEPTH)
        if failing == possible:
            yield True
            return
        if failing:
            yield Keywords(type=failing)
        if not isinstance(schema, bool):
            for way in self._ways(case, self._document.keywords(schema)):
                way["type"] = (possible - failing) & way.get("type", possible)
                if way["type"]:
                    yield way

    def _ways(self, case: Case, schema: Keywords) -> Iterator[Keywords]:
        """Each keyword can fail in its own ways. `type` is not among them, as `_failing` has dealt with it."""
        for name in schema.get("required", ()):
            yield Keywords(type={"object"}, properties={name: False})
        if "enum" in schema:
            yield Keywords(notEnum=schema["enum"])
        if "not" in schema:
            yield Keywords(allOf=[schema["not"]])
        for part in schema.get("allOf", ()):
            yield Keywords(allOf=[self.negated(part)])
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                yield Keywords(allOf=list(map(self.negated, schema[keyword])))
        if "if" in schema:
            yield Keywords(allOf=[schema["if"], self.negated(schema.get("then", True))])
            yield Keywords(allOf=[self.negated(schema["if"]), self.negated(schema.get("else", True))])
        if "pattern" in schema:
            way = Keywords(type={"string"}, notPattern=schema["pattern"])
            way.source = schema.source
            yield way
        for keyword, opposite in _OPPOSITES.items():
            if keyword in schema:
                yield Keywords({opposite: schema[keyword]}, type=NUMBERS)
        for noun, kind in _KINDS.items():
            if schema.get(f"min{noun}"):
                yield Keywords({f"max{noun}": schema[f"min{noun}"] - 1}, type=kind)
            if f"max{noun}" in schema:
                yield Keywords({f"min{noun}": schema[f"max{noun}"] + 1}, type=kind)
        for name in names((*case, schema)):
            for part in self._members.certain(schema, name):
                if part is not True:
                    yield Keywords(type={"object"}, required=[name], properties={name: self.negated(part)})
        for index, part in enumerate([*schema.get("prefixItems", ()), schema.get("items", True)]):
            if part is not True:
                yield Keywords(type={"array"}, minItems=index + 1, prefixItems=[*[True] * index, self.negated(part)])
        if "contains" in schema and schema.get("minContains", 1):
            yield Keywords(type={"array"}, items=self.negated(schema["contains"]))

    def _failing(self, case: Case, schema: Any, depth: int) -> set[str]:
        """The kinds whose every value in the case plainly fails the schema."""
        self._clock.check()
        possible = set(kinds(case))
        if isinstance(schema, bool) or not depth:
            return possible if schema is False else set()
        schema = self._document.keywords(schema)
        failing = possible.difference(schema.get("type", possible))
        if "enum" in schema:
            listed = constants(case)
            both = schema["enum"].values() if listed is None else (v for k, v in listed.items() if k in schema["enum"])
            failing |= possible.difference(map(kind_of, both))
        for part in schema.get("allOf", ()):
            failing |= self._failing(case, part, depth - 1) if failing != possible else set()
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema and failing != possible:
                failing |= possible.intersection(*(self._failing(case, part, depth - 1) for part in schema[keyword]))
        if "object" in possible - failing and self._object_fails(case, schema, depth):
            failing.add("object")
        return failing

    def _object_fails(self, case: Case, schema: Keywords, depth: int) -> bool:
        """It lacks a member that the schema requires, or has one whose value fails."""
        for name in required((*case, schema)):
            parts = [part for part in self._members.certain(schema, name) if part is not True]
            if parts or name in schema.get("required", ()):
                member = self._document.conjuncts(self._members.schemas(case, name))
                if member is None or any(self._failing(member, p, depth - 1) == set(kinds(member)) for p in parts):
                    return True
        return False
