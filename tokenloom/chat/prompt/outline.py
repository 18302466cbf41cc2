"""A JSON Schema as a list of its properties, for a model to read.

Shown the schema itself, a small model copies its keywords into the answer, and it takes three times the tokens.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

_UNSAID = {"$schema", "$id", "$comment", "$defs", "definitions", "discriminator"}
_GOES_WITHOUT_SAYING = [("default", None), ("additionalProperties", False)]
_DEEPEST = 60


class NoOutline(Exception):
    """The schema refers to a part that a list has no place for."""


class _Told(NamedTuple):
    kind: str
    notes: str = ""
    lines: tuple[str, ...] = ()  # below it

    @property
    def inline(self) -> str:
        return f"{self.kind} ({self.notes})" if self.notes else self.kind

    def listed(self, head: str) -> tuple[str, ...]:
        return f"- {head}: {self.notes}" if self.notes else f"- {head}", *(f"  {line}" for line in self.lines)


def outline(schema: Mapping[str, Any]) -> str:
    told = _Outliner(schema).tell(schema, "", 0)
    return "\n".join([told.inline + (":" if told.lines else "."), *told.lines])


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


class _Outliner:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._listed = {id(root): "the whole answer"}  # each part that is referred to, and where it was first told

    def tell(self, schema: Any, name: str, depth: int) -> _Told:
        """`name` is that of the property which holds the value."""
        if not isinstance(schema, Mapping):
            return _Told("any value" if schema else "no value")
        if depth > _DEEPEST:
            raise NoOutline
        rest = {key: value for key, value in schema.items() if key not in _UNSAID}
        told = self._kind(rest, name, depth + 1)
        return told._replace(notes=" ".join(filter(None, [_notes(rest, name), told.notes])))

    def _kind(self, rest: dict[str, Any], name: str, depth: int) -> _Told:
        """It takes out of `rest` the keywords that it has told."""
        types = rest.pop("type", [])
        types = [str(each) for each in (types if isinstance(types, list) else [types])]
        match rest:
            case {"const": _}:
                return _Told(as_json(rest.pop("const")))
            case {"enum": [*_]}:
                return _Told(" or ".join(map(as_json, rest.pop("enum"))))
            case {"$ref": _}:
                return self._referred(rest.pop("$ref"), name, depth)
            case {"properties": {}} | {"additionalProperties": {}}:
                return _Told(" or ".join(types) or "object", "", self._properties(rest, depth))
            case {"items": {}}:
                item = self.tell(rest.pop("items"), name, depth)
                kinds = (f"array of {item.inline}" if each == "array" else each for each in types or ["array"])
                return _Told(" or ".join(kinds), "", item.lines)
            case {"allOf": [_]}:
                return self.tell(rest.pop("allOf")[0], name, depth)
            case {"anyOf": [*_]} | {"oneOf": [*_]}:
                keyword = "anyOf" if isinstance(rest.get("anyOf"), list) else "oneOf"
                return _either([self.tell(each, name, depth) for each in rest.pop(keyword)])
        return _Told(" or ".join(types) or "any value")

    def _properties(self, rest: dict[str, Any], depth: int) -> tuple[str, ...]:
        properties = rest.pop("properties") if isinstance(rest.get("properties"), Mapping) else {}
        required = set(map(str, rest.pop("required"))) if isinstance(rest.get("required"), list) else set()
        lines: list[str] = []
        for name, schema in properties.items():
            told = self.tell(schema, name, depth)
            optional = "" if name in required or told.kind.endswith("null") else ", optional"
            lines += told.listed(f"{as_json(name)} ({told.kind}{optional})")
        if isinstance(rest.get("additionalProperties"), Mapping):
            told = self.tell(rest.pop("additionalProperties"), "", depth)
            lines += told.listed(f"any other name ({told.kind})")
        return tuple(lines)

    def _referred(self, reference: Any, name: str, depth: int) -> _Told:
        try:
            start, *steps = unquote(reference).split("/")
            target: Any = {"#": self._root}[start]
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise NoOutline from None
        if id(target) in self._listed:
            return _Told(f"like {self._listed[id(target)]}")
        self._listed[id(target)] = as_json((isinstance(target, Mapping) and target.get("title")) or name)
        return self.tell(target, name, depth)


def _either(options: list[_Told]) -> _Told:
    if sum(bool(each.lines) for each in options) > 1:
        return _Told("one of these", "", tuple(line for each in options for line in each.listed(each.kind)))
    return _Told(" or ".join(each.inline for each in options), "", sum((each.lines for each in options), ()))


def _notes(rest: dict[str, Any], name: str) -> str:
    """The title, unless it only repeats the name; the description; and every keyword that has no plainer form."""
    title, description = (" ".join(str(rest.pop(key, "")).split()) for key in ("title", "description"))
    if _letters(title) == _letters(name):
        title = ""
    others = as_json({key: value for key, value in rest.items() if (key, value) not in _GOES_WITHOUT_SAYING})
    if '"$ref":' in others:
        raise NoOutline
    return " ".join(filter(None, [". ".join(filter(None, [title, description])), "" if others == "{}" else others]))


def _letters(text: object) -> str:
    return re.sub(r"[\W_]", "", str(text)).casefold()
