"""A JSON Schema's keywords: which are allowed, and how those that combine schemas come apart."""

import json
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any
from urllib.parse import unquote

from tokenloom.sampling.constraints import numbers
from tokenloom.sampling.constraints.limits import Clock, ConstraintError, at_most

Schema = dict[str, Any] | bool
Case = tuple[dict[str, Any], ...]  # schemas that all hold, read without their $ref, allOf, anyOf and oneOf

MAX_CASES = 2_000
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_PYTHON_TYPES = dict(zip((type(None), bool, int, float, str, list, dict), _TYPES, strict=True))
# Every assertion of the drafts that is not enforced. The drafts make any keyword they do not define an annotation.
_REFUSED = {
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "contentSchema", "$dynamicRef", "$recursiveRef"),
    *("divisibleBy", "extends", "disallow"),
}


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**31 and value == int(value)


def _is_types(value: Any) -> bool:
    return all(name in _TYPES for name in (value if isinstance(value, list) else [value]))


_SHAPES: list[tuple[Iterable[str], str, Callable[[Any], bool]]] = [
    (["type"], f"one of {', '.join(_TYPES)}, or a list of them", _is_types),
    (["$ref", "pattern", "format"], "text", lambda value: isinstance(value, str)),
    (["enum", "allOf", "anyOf", "oneOf", "prefixItems"], "a list", lambda value: isinstance(value, list)),
    (["properties", "patternProperties"], "an object", lambda value: isinstance(value, dict)),
    (["required"], "a list of names", lambda value: type(value) is list and all(type(x) is str for x in value)),
    (numbers.KEYWORDS, "a number", lambda value: type(value) in (int, float)),
    ([end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties")], "a count", _is_count),
]
_SHAPE = {keyword: (shape, fits) for keywords, shape, fits in _SHAPES for keyword in keywords}


class Cases:
    """Takes the schemas of one document apart into cases, of which a value must meet one."""

    def __init__(self, root: Schema, clock: Clock) -> None:
        self._root, self._clock = root, clock
        self._known: dict[int, tuple[Schema, list[Case] | None]] = {}  # holds each schema, to keep its id taken
        self.unproven: list[list[list[Case]]] = []  # the branches of each oneOf, which must be shown not to overlap

    def of(self, schemas: Iterable[Any]) -> list[Case]:
        cases: list[Case] = [()]
        return reduce(self._both, map(self._of_one, schemas), cases)

    def _both(self, left: list[Case], right: list[Case]) -> list[Case]:
        self._clock.check()
        at_most(len(left) * len(right), MAX_CASES, "combinations of anyOf and oneOf for one value")
        return [tuple({id(schema): schema for schema in a + b}.values()) for a in left for b in right]

    def _of_one(self, schema: Any) -> list[Case]:
        if isinstance(schema, bool):
            return [()] if schema else []
        if not isinstance(schema, dict):
            raise ConstraintError(f"a schema must be an object or a boolean, not {json.dumps(schema):.60}.")
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, None
            self._known[id(schema)] = schema, self._take_apart(schema)
        if (cases := self._known[id(schema)][1]) is None:
            raise ConstraintError("a $ref leads back to itself with no object or array in between.")
        return cases

    def _take_apart(self, schema: dict[str, Any]) -> list[Case]:
        for keyword, value in schema.items():
            if keyword in _REFUSED:
                raise ConstraintError(f"the keyword {keyword} cannot be enforced; remove it.")
            if keyword in _SHAPE and not _SHAPE[keyword][1](value):
                raise ConstraintError(f"{keyword} must be {_SHAPE[keyword][0]}.")
        if "$id" in schema and schema is not self._root and '"$ref"' in json.dumps(schema):
            raise ConstraintError("an $id below the root is not supported above a $ref.")
        referred = [self._resolve(schema["$ref"])] if "$ref" in schema else []
        cases = self._both([(schema,)], self.of(referred + schema.get("allOf", [])))
        if "anyOf" in schema:
            cases = self._both(cases, [case for branch in schema["anyOf"] for case in self._of_one(branch)])
        if "oneOf" in schema:
            # pydantic needs a union's tag, yet leaves it optional where it has a default.
            tag = schema["discriminator"].get("propertyName") if type(schema.get("discriminator")) is dict else None
            tagged = {"required": [tag]} if tag else True
            branches = [self._both(cases, self.of([branch, tagged])) for branch in schema["oneOf"]]
            self.unproven.append(branches)
            cases = [case for branch in branches for case in branch]
        return cases

    def _resolve(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            raise ConstraintError(f"$ref {reference!r:.80} must point into this schema, as in '#/$defs/Name'.")
        target: Any = self._root
        try:
            for step in unquote(reference).split("/")[1:]:
                target = target[int(step) if type(target) is list else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ConstraintError(f"$ref {reference!r:.80} points to nothing.") from None
        return target


def types(case: Case) -> list[str]:
    named = [schema["type"] for schema in case if "type" in schema]
    lists = [names if isinstance(names, list) else [names] for names in named]
    return [t for t in _TYPES if all(t in names or (t == "integer" and "number" in names) for names in lists)]


def type_of(value: Any) -> str:
    return "integer" if type(value) is float and value.is_integer() else _PYTHON_TYPES[type(value)]


def constants(case: Case) -> dict[object, Any] | None:
    """The values that `enum` and `const` leave, each under a key that is equal where JSON's values are."""
    lists = [s["enum"] for s in case if "enum" in s] + [[s["const"]] for s in case if "const" in s]
    keyed = [{_key(value): value for value in values} for values in lists]
    return {key: value for key, value in keyed[0].items() if all(key in each for each in keyed)} if keyed else None


def required(case: Case) -> dict[str, None]:
    return dict.fromkeys(name for schema in case for name in schema.get("required", []))


def _key(value: Any) -> object:
    if isinstance(value, dict):
        return frozenset((name, _key(item)) for name, item in value.items())
    return tuple(map(_key, value)) if isinstance(value, list) else (type_of(value), value)
