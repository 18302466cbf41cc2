"""A JSON Schema document: its draft, its references, and where in it a fault lies."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from tokenloom.constraints import formats, numbers
from tokenloom.constraints.keywords import KINDS, NUMBERS, Case, Keywords, keyed
from tokenloom.constraints.limits import Clock, ConstraintError

_LATEST = 2020
_TYPES = {name: {name} for name in KINDS if name != "fraction"} | {"number": set(NUMBERS)}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DATA = {"const", "enum", "default", "examples"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas"}
_ANNOTATIONS = {"$schema", "$id", "id", "$comment", "$defs", "definitions", "title", "description", "default"}
_ANNOTATIONS |= {"examples", "format"}
# The first and the last draft of each keyword that not all drafts have.
_DRAFTS = {
    **dict.fromkeys(["extends", "disallow", "divisibleBy"], (3, 3)),
    **dict.fromkeys(["contains", "propertyNames"], (6, _LATEST)),
    **dict.fromkeys(["if", "then", "else"], (7, _LATEST)),
    **dict.fromkeys(["dependentRequired", "dependentSchemas", "minContains", "maxContains"], (2019, _LATEST)),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], (2019, _LATEST)),
    "$recursiveRef": (2019, 2019),
    **dict.fromkeys(["prefixItems", "$dynamicRef"], (2020, _LATEST)),
}


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_names(value: Any) -> bool:
    return type(value) is list and all(type(name) is str for name in value)


def _is_types(value: Any) -> bool:
    return all(type(name) is str and name in _TYPES for name in _listed(value))


def _is_schemas(value: Any) -> bool:
    return type(value) is list and all(map(_is_schema, value))


def _is_map(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(fits, value.values()))


_A_SCHEMA = "a schema (an object or a boolean)"
_SHAPES: list[tuple[str, str, Callable[[Any], bool]]] = [
    ("type disallow", f"one of {', '.join(_TYPES)}, or a list of them", _is_types),
    ("$ref $dynamicRef $recursiveRef pattern", "text", lambda value: type(value) is str),
    ("enum", "a list", lambda value: type(value) is list),
    ("const", "a value", lambda value: True),
    ("uniqueItems", "true or false", lambda value: type(value) is bool),
    ("required", "a list of names", lambda value: _is_names(value) or type(value) is bool),
    ("minimum maximum", "a number", lambda value: type(value) in (int, float)),
    ("exclusiveMinimum exclusiveMaximum", "a number", lambda value: type(value) in (int, float, bool)),
    ("multipleOf divisibleBy", "from 1e-12 to 1e12", lambda v: type(v) in (int, float) and 1e-12 <= v <= 1e12),
    (
        " ".join(end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains")),
        "a count",
        lambda value: type(value) in (int, float) and 0 <= value < 2**64 and value == int(value),
    ),
    ("not if then else contains propertyNames additionalItems additionalProperties", _A_SCHEMA, _is_schema),
    ("unevaluatedItems unevaluatedProperties", _A_SCHEMA, _is_schema),
    ("items extends", f"{_A_SCHEMA} or a list of them", lambda value: _is_schemas(_listed(value))),
    ("allOf anyOf oneOf prefixItems", f"a list, each item {_A_SCHEMA}", _is_schemas),
    ("properties patternProperties dependentSchemas", f"an object, each value {_A_SCHEMA}", _is_map(_is_schema)),
    ("dependentRequired", "an object of lists of names", _is_map(_is_names)),
    ("dependencies", "an object of schemas or names", _is_map(lambda v: _is_schema(v) or _is_names(_listed(v)))),
]
_SHAPE = {keyword: (shape, fits) for keywords, shape, fits in _SHAPES for keyword in keywords.split()}
_MAX_LEFT_OUT = 8  # that are listed
_NO_BOUND = 2**31  # schemas give the largest integer of some type to mean that there is no limit


class Document:
    """Unless `strict`, whatever cannot be enforced is left out rather than refused, and listed in `left_out`."""

    def __init__(self, root: Any, clock: Clock, *, strict: bool) -> None:
        self.root, self.strict, self._clock = root, strict, clock
        self._read: dict[int, Keywords] = {}
        self.left_out: dict[str, None] = {}
        named = re.search(r"draft-0([3467])|(2019)-09", str(root.get("$schema")) if isinstance(root, dict) else "")
        self._draft = int(named[1] or named[2]) if named else _LATEST

    def keywords(self, schema: dict[str, Any]) -> Keywords:
        if isinstance(schema, Keywords):
            return schema
        if id(schema) not in self._read:
            self._clock.check()
            keywords = self._read[id(schema)] = self._normalize(schema)
            keywords.source = schema
        return self._read[id(schema)]

    def conjuncts(self, schemas: Iterable[Any], above: frozenset[int] = frozenset()) -> Case | None:
        """The schemas and all that their `allOf` and `$ref` bring in, or None if one of them is false.

        `above` holds the ids of the schemas that led here with no object or array in between.
        """
        found: dict[int, Keywords] = {}

        def add(schema: Any, path: frozenset[int]) -> bool:
            if isinstance(schema, bool):
                return schema
            keywords = self.keywords(schema)
            if id(keywords) in path:
                self.refuse(schema, "", "a $ref leads back to this schema itself with no object or array in between.")
            elif id(keywords) not in found:
                found[id(keywords)] = keywords
                return all(add(part, path | {id(keywords)}) for part in keywords.get("allOf", ()))
            return True

        return tuple(found.values()) if all(add(schema, above) for schema in schemas) else None

    def refuse(self, schema: Any, keyword: str, problem: str) -> None:
        if self.strict or len(self.left_out) < _MAX_LEFT_OUT:
            pointer = self.pointer(schema)
            problem = f"at {pointer:.200}{keyword and '/'}{keyword}: {problem}" if pointer else problem
            if self.strict:
                raise ConstraintError(problem)
            self.left_out[problem] = None

    def pointer(self, schema: Any) -> str | None:
        return next((pointer for each, pointer, _ in self._walk() if each is schema), None)

    def keep_only_type(self, pointer: str, kinds: frozenset[str], problem: str) -> None:
        """Leave out everything else that one subschema says."""
        schema = next(each for each, at, _ in self._walk() if at == pointer)
        self.refuse(schema, "", problem)
        self._read[id(schema)] = Keywords(type=kinds)
        self._read[id(schema)].source = schema

    def warnings(self) -> Iterator[str]:
        """A schema that says nothing is usually an example of the answer, or properties with nothing around them."""
        if not isinstance(self.root, dict):
            return
        asserted = self.keywords(self.root).keys()
        unknown = [name for name in self.root if name not in _SHAPE and name not in _ANNOTATIONS]
        if asserted and not (asserted == {"type"} and self.root.get("type") == "object" and unknown):
            return
        warning = f"The schema allows any {'object' if asserted else 'JSON value'}."
        if unknown:
            name = json.dumps(unknown[0][:40], ensure_ascii=False)
            warning += f" {name} is not a keyword of JSON Schema; to ask for such a field, write "
            warning += f'{{"type": "object", "properties": {{{name}: {{"type": "string"}}}}, "required": [{name}]}}.'
        yield warning

    def _normalize(self, schema: dict[str, Any]) -> Keywords:
        given = self._checked(schema)
        if "$ref" in given and self._draft <= 7:
            given = Keywords({"$ref": given["$ref"]})  # these drafts ignore whatever stands beside a reference
        referred = [self._resolve(schema, name, given.pop(name)) for name in _REFERENCES if name in given]
        if every := [*referred, *_listed(given.pop("extends", [])), *given.pop("allOf", [])]:
            given["allOf"] = every
        if "type" in given:
            given["type"] = _kinds(given["type"])
        if "disallow" in given:
            given["type"] = given.get("type", frozenset(KINDS)) - _kinds(given.pop("disallow"))
        if "divisibleBy" in given:
            given["multipleOf"] = given.pop("divisibleBy")
        if "enum" in given:
            given["enum"] = keyed(given["enum"])
        if "const" in given:
            # Before draft 6 `const` is no keyword, but its meaning is plain. It is kept, and never counted on to fail.
            listed, name = keyed([given.pop("const")]), "enum" if self._draft >= 6 else "laterConst"
            given[name] = {key: value for key, value in listed.items() if key in given.get("enum", listed)}
        if type(given.get("items")) is list:
            given["prefixItems"] = given.pop("items")
            given |= {"items": given["additionalItems"]} if "additionalItems" in given else {}
        given.pop("additionalItems", None)
        for bound, exclusive in zip(numbers.KEYWORDS[0:4:2], numbers.KEYWORDS[1:4:2], strict=True):
            if type(given.get(exclusive)) is bool and given.pop(exclusive) and bound in given:
                given[exclusive] = given.pop(bound)
        self._normalize_members(schema, given)
        return given

    def _checked(self, schema: dict[str, Any]) -> Keywords:
        """The keywords that this draft has, and that are well formed."""
        given = Keywords()
        for keyword, value in schema.items():
            first, last = _DRAFTS.get(keyword, (3, _LATEST))
            if keyword == "format" and type(value) is str and value in formats.FORMATS:
                given[keyword] = value
            elif keyword not in _SHAPE or not first <= self._draft <= last:
                continue
            elif keyword == "type" and value == "any" and self._draft == 3:
                given[keyword] = list(_TYPES)
            elif not _SHAPE[keyword][1](value):
                self.refuse(schema, keyword, f"{keyword} must be {_SHAPE[keyword][0]}.")
            elif keyword not in ("maxLength", "maxItems", "maxProperties") or value < _NO_BOUND:
                given[keyword] = value
        return given

    def _normalize_members(self, schema: dict[str, Any], given: Keywords) -> None:
        # Draft 3 marks a property itself as required, and many later schemas still do.
        listed = given.pop("required", [])
        marked = [n for n, each in given.get("properties", {}).items() if _is_marked(each)]
        if names := [*(listed if type(listed) is list else []), *marked]:
            given["required"] = names
        pairs = [p for k in ("dependencies", "dependentRequired", "dependentSchemas") for p in given.pop(k, {}).items()]
        if pairs:
            given["dependencies"] = [(n, d if _is_schema(d) else Keywords(required=_listed(d))) for n, d in pairs]
        # pydantic needs a union's tag, yet leaves it optional where it has a default.
        match schema:
            case {"oneOf": _, "discriminator": {"propertyName": str(tag)}} if "oneOf" in given:
                given["tag"] = tag

    def _resolve(self, schema: dict[str, Any], keyword: str, reference: str) -> Any:
        bases, resources = self._index
        if keyword != "$ref" and len(set(bases.values())) > 1:
            self.refuse(schema, keyword, f"{keyword} is not supported beside an $id below the root.")
        base = bases.get(id(schema), "")
        address, _, fragment = reference.partition("#")
        address = _join(base, address) if address else base
        if address not in resources:
            self.refuse(schema, keyword, f"{reference!r:.80} must point into this schema, as in '#/$defs/Name'.")
            return True
        if fragment and not fragment.startswith("/"):
            target = resources.get(f"{address}#{fragment}")
        else:
            target = _follow(resources[address], fragment)
            # Many schemas give their parts ids as mere names, and still point from the root.
            target = _follow(self.root, fragment) if target is None else target
        if not _is_schema(target):
            self.refuse(schema, keyword, f"{reference!r:.80} points to nothing that is a schema.")
            return True
        return target

    @cached_property
    def _index(self) -> tuple[dict[int, str], dict[str, Any]]:
        """The base address of each schema, and the schema that each address or anchor names."""
        bases: dict[int, str] = {}
        resources: dict[str, Any] = {}
        for schema, _, base in self._walk():
            bases[id(schema)] = base
            resources.setdefault(base, schema)
            for anchor in (schema.get("$anchor"), schema.get("$dynamicAnchor"), self._id(schema).partition("#")[2]):
                if anchor and type(anchor) is str:
                    resources.setdefault(f"{base}#{anchor}", schema)
        return bases, resources

    def _id(self, schema: dict[str, Any]) -> str:
        name = schema.get("id" if self._draft <= 4 else "$id")
        return name if type(name) is str and (self._draft > 7 or "$ref" not in schema or schema is self.root) else ""

    def _walk(self) -> Iterator[tuple[dict[str, Any], str, str]]:
        """Every object that may be a schema, with its JSON pointer and its base address."""
        todo: list[tuple[Any, str, str]] = [(self.root, "#", "")]
        while todo:
            value, pointer, base = todo.pop()
            if isinstance(value, list):
                todo += [(item, f"{pointer}/{index}", base) for index, item in enumerate(value)]
            elif isinstance(value, dict):
                self._clock.check()
                if address := self._id(value).partition("#")[0]:
                    base = _join(base, address)
                yield value, pointer, base
                for keyword, item in value.items():
                    if keyword in _SCHEMAS_BY_NAME and isinstance(item, dict):
                        todo += [(each, f"{pointer}/{keyword}/{_step(name)}", base) for name, each in item.items()]
                    elif keyword not in _DATA and isinstance(item, dict | list):
                        todo.append((item, f"{pointer}/{_step(keyword)}", base))


def _listed(value: Any) -> list[Any]:
    return value if type(value) is list else [value]


def _kinds(types: Any) -> frozenset[str]:
    return frozenset(kind for name in _listed(types) for kind in _TYPES[name])


def _is_marked(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("required") is True


def _step(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")


def _join(base: str, reference: str) -> str:
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference


def _follow(target: Any, pointer: str) -> Any:
    try:
        for step in unquote(pointer).split("/")[1:]:
            target = target[int(step) if type(target) is list else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target
