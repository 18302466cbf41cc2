"""A schema's keywords in one form for all drafts, and what several schemas that all hold say together."""

from collections.abc import Iterable
from typing import Any

# A number is an integer or a fraction, so that the kinds of values do not overlap.
KINDS = ("null", "boolean", "integer", "fraction", "string", "array", "object")
NUMBERS = frozenset({"integer", "fraction"})
_PYTHON_KINDS = dict(zip((type(None), bool, int, float, str, list, dict), KINDS, strict=True))


class Keywords(dict[str, Any]):
    """The keywords of one schema that assert something, as draft 2020-12 has them. Subschemas are as written.

    Some are simplified: `type` is a set of `KINDS`, `enum` maps each value's `key` to it and includes `const`, `$ref`
    is part of `allOf`, and `dependencies` maps names to schemas. `notEnum` and `notPattern` are ours, for negation.
    `source` is the schema as written, or None for one that we derived.
    """

    source: Any = None


Case = tuple[Keywords, ...]  # schemas that all hold, read without the keywords that combine schemas


def kinds(case: Case) -> list[str]:
    left = [kind for kind in KINDS if all(kind in schema.get("type", KINDS) for schema in case)]
    if (listed := constants(case)) is None:
        return left
    present = set(map(kind_of, listed.values()))
    return [kind for kind in left if kind in present]


def kind_of(value: Any) -> str:
    return "integer" if type(value) is float and value.is_integer() else _PYTHON_KINDS[type(value)]


def constants(case: Case) -> dict[object, Any] | None:
    """The values that the enums leave, or None if there are no enums."""
    lists = [schema[keyword] for schema in case for keyword in ("enum", "laterConst") if keyword in schema]
    if not lists:
        return None
    gone = excluded(case)
    return {key: value for key, value in lists[0].items() if key not in gone and all(key in each for each in lists)}


def excluded(case: Case) -> dict[object, Any]:
    return {key: value for schema in case for key, value in schema.get("notEnum", {}).items()}


def required(case: Case) -> dict[str, None]:
    return dict.fromkeys(name for schema in case for name in schema.get("required", ()))


def names(case: Case) -> list[str]:
    """The properties that the schemas name, in their order."""
    listed = (name for schema in case if schema.source is not None for name in schema.get("properties", ()))
    derived = (name for schema in case for name in schema.get("properties", ()))
    return list(dict.fromkeys([*listed, *required(case), *derived]))


def bounds(case: Case, noun: str) -> tuple[int, int | None]:
    """The tightest of the keywords `min<noun>` and `max<noun>`."""
    least = max((int(schema.get(f"min{noun}", 0)) for schema in case), default=0)
    return least, min((int(schema[f"max{noun}"]) for schema in case if f"max{noun}" in schema), default=None)


def keyed(values: Iterable[Any]) -> dict[object, Any]:
    return {key(value): value for value in values}


def key(value: Any) -> object:
    """Equal where JSON's values are."""
    if isinstance(value, dict):
        return frozenset((name, key(item)) for name, item in value.items())
    return tuple(map(key, value)) if isinstance(value, list) else (kind_of(value), value)
