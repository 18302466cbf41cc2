"""A JSON Schema as nodes. Answers are compact JSON, with properties in the schema's order."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations, product
from typing import Any

from tokenloom.sampling.constraints import nodes, numbers
from tokenloom.sampling.constraints.automaton import Automaton
from tokenloom.sampling.constraints.keywords import Case, Cases, Schema, constants, required, type_of, types
from tokenloom.sampling.constraints.limits import MAX_NESTING, MAX_NODES, Clock, ConstraintError, at_most
from tokenloom.sampling.constraints.nodes import EMPTY, NOTHING, Node, Rule, chain, either, lexeme, repeat, text
from tokenloom.sampling.constraints.strings import Strings, bounds, dumps

MAX_KEY_PATTERNS = 4
MAX_UNIQUE_ITEMS = 8
_MARKS = {mark: lexeme(text(mark)) for mark in "{}[],:"}
_WORDS = {"null": lexeme(text("null")), "boolean": lexeme(nodes.one_of(["true", "false"]))}


def translate(schema: Schema, clock: Clock) -> Node:
    return _Translator(schema, clock).document(schema)


class _Translator:
    def __init__(self, root: Schema, clock: Clock) -> None:
        self._clock, self._depth = clock, 0
        self._cases, self._strings = Cases(root, clock), Strings(clock)
        self._known: dict[frozenset[int], tuple[Case, Node]] = {}  # holds each case, to keep its ids taken
        self._automaton = cache(lambda node: Automaton(node, clock))

    def document(self, root: Schema) -> Node:
        node = self._value([root])
        while self._cases.unproven:
            if not all(self._disjoint(*pair) for pair in combinations(self._cases.unproven.pop(), 2)):
                raise ConstraintError(
                    "oneOf is supported only where its branches differ in type, in constants or in a required "
                    "property; use anyOf."
                )
        return node

    def _value(self, schemas: Sequence[Any]) -> Node:
        return either(map(self._case, self._cases.of(schemas)))

    def _case(self, case: Case) -> Node:
        case = tuple(schema for schema in case if schema.keys() - {"$ref", "title", "description"})
        key = frozenset(map(id, case))
        if key not in self._known:
            rule = Rule()
            self._known[key] = case, rule
            self._depth += 1
            at_most(self._depth, MAX_NESTING, "levels of nesting")
            rule.parts = (self._choices(case),)
            self._depth -= 1
            self._known[key] = case, rule.parts[0]
        return self._known[key][1]

    def _choices(self, case: Case) -> Node:
        kinds, listed = types(case), constants(case)
        if listed is None:
            return either(self._typed(kind, case) for kind in kinds if kind != "integer" or "number" not in kinds)
        values = [value for value in listed.values() if type_of(value) in kinds]
        contents = self._strings.contents(case) if any(isinstance(value, str) for value in values) else NOTHING
        options, words = [], []
        for value in values:
            if isinstance(value, list):
                fixed: dict[str, Any] = {"prefixItems": [{"const": item} for item in value], "items": False}
                options.append(self._array(({**fixed, "minItems": len(value)}, *case)))
            elif isinstance(value, dict):
                fixed = {"properties": {name: {"const": item} for name, item in value.items()}}
                options.append(self._object(({**fixed, "required": list(value), "additionalProperties": False}, *case)))
            elif self._matches(contents, value) if isinstance(value, str) else self._in_range(case, value):
                words.append(dumps(value))
        return either([lexeme(nodes.one_of(words)), *options])

    def _in_range(self, case: Case, value: Any) -> bool:
        self._clock.check()
        return type_of(value) in _WORDS or numbers.allows(case, value)

    def _matches(self, node: Node, value: str) -> bool:
        # `re` could backtrack for hours here, holding the GIL.
        return node is nodes.ANYTHING or self._automaton(node).matches(value, self._clock)

    def _typed(self, kind: str, case: Case) -> Node:
        match kind:
            case "integer" | "number":
                return lexeme(numbers.numbers(case, self._clock, whole=kind == "integer"))
            case "string":
                return self._strings.quoted(self._strings.contents(case))
            case "array":
                return self._array(case)
            case "object":
                return self._object(case)
        return _WORDS[kind]

    def _array(self, case: Case) -> Node:
        least, most = bounds(case, "Items")
        shapes = [
            (schema["items"], schema.get("additionalItems", True))
            if isinstance(schema.get("items"), list)
            else (schema.get("prefixItems", []), schema.get("items", True))
            for schema in case
        ]
        count = max((len(firsts) for firsts, _ in shapes), default=0)
        schemas = [[firsts[i] if i < len(firsts) else other for firsts, other in shapes] for i in range(count + 1)]
        if any(schema.get("uniqueItems") for schema in case) and (most is None or most > 1):
            return chain(_MARKS["["], self._unique(schemas, least, most), _MARKS["]"])
        *items, other = map(self._value, schemas)
        items = (items or [other])[:most]
        tail = repeat(_after_comma(other), max(0, least - len(items)), None if most is None else most - len(items))
        for index, item in reversed(list(enumerate(items))):
            tail = repeat(chain(_after_comma(item) if index else item, tail), int(index < least), 1)
        return chain(_MARKS["["], tail, _MARKS["]"])

    def _unique(self, schemas: list[list[Any]], least: int, most: int | None) -> Node:
        """Distinct items. A grammar can remember which were used only by having a node for each subset."""
        listed = [constants(case) for case in self._cases.of(schemas[0])]
        values = list({key: value for each in listed for key, value in (each or {}).items()}.values())
        if len(schemas) > 1 or None in listed or len(values) > MAX_UNIQUE_ITEMS:
            raise ConstraintError(f"uniqueItems is supported only over an enum of up to {MAX_UNIQUE_ITEMS} values.")
        items = [self._value([{"const": value}, *schemas[0]]) for value in values]

        @cache
        def after(used: frozenset[int]) -> Node:
            unused = [i for i in range(len(items)) if i not in used and len(used) != most]
            more = either(chain(items[i], after(used | {i})) for i in unused)
            return repeat(_after_comma(more) if used else more, int(len(used) < least), 1)

        return after(frozenset())

    def _object(self, case: Case) -> Node:
        least, most = bounds(case, "Properties")
        needed = required(case)
        names = [*dict.fromkeys([*(name for schema in case for name in schema.get("properties", {})), *needed])]
        keys = self._keys(case)
        other = self._other_member(case, keys, names)
        if least > len(needed) + 1 and other is not NOTHING:
            raise ConstraintError("minProperties cannot be enforced where free keys could repeat; require them.")
        # tails[n] is the rest of an object that has n members so far; counts beyond `top` are all alike.
        top = min(max(least, 1) if most is None else most + 1, len(names) + 1)
        at_most(top * len(names), MAX_NODES, "combinations of a property and a count of properties")
        tails = [_others(other, count, least, most) for count in range(top + 1)]
        for name in reversed(names):
            key = lexeme(text(dumps(name))) if self._matches(keys, name) else NOTHING
            member = chain(key, _MARKS[":"], self._value(self._member_schemas(case, name)))
            later = _after_comma(member)
            taken = [chain(later if n else member, tails[min(n + 1, top)]) for n in range(top + 1)]
            tails = taken if name in needed else list(map(either, zip(taken, tails, strict=True)))
        return chain(_MARKS["{"], tails[0], _MARKS["}"])

    def _keys(self, case: Case) -> Node:
        options = []
        for each in self._cases.of(schema["propertyNames"] for schema in case if "propertyNames" in schema):
            listed, contents = constants(each), self._strings.contents(each)
            if listed is not None:
                contents = nodes.one_of(v for v in listed.values() if type(v) is str and self._matches(contents, v))
            options.append(contents if "string" in types(each) else NOTHING)
        return either(options)

    def _member_schemas(self, case: Case, name: str) -> list[Any]:
        matched = [p for p in _key_patterns(case) if self._matches(self._strings.pattern(p, exact=True), name)]
        return _applying(case, name, matched)

    def _other_member(self, case: Case, keys: Node, names: list[str]) -> Node:
        """A member whose key the schemas do not name. Its value depends on which patterns the key matches."""
        patterns, options = _key_patterns(case), []
        at_most(len(patterns), MAX_KEY_PATTERNS, "patternProperties for one object")
        for matched in (each for size in range(len(patterns) + 1) for each in combinations(patterns, size)):
            if (value := self._value(_applying(case, None, matched))) is not NOTHING:
                missed = [self._strings.pattern(each, exact=True) for each in patterns if each not in matched]
                key = nodes.overlap([keys, *map(self._strings.pattern, matched)], [nodes.one_of(names), *missed])
                options.append(chain(self._strings.quoted(key), _MARKS[":"], value))
        return either(options)

    def _disjoint(self, left: list[Case], right: list[Case], depth: int = 3) -> bool:
        """Whether it is plain that no value meets a case of each."""
        for case in (a + b for a, b in product(left, right)):
            self._clock.check()
            kinds, listed = set(types(case)), constants(case)
            if listed is not None:
                kinds &= set(map(type_of, listed.values()))
            members = (self._cases.of(self._member_schemas(case, name)) for name in required(case))
            if kinds and not (
                kinds == {"object"} and depth and any(self._disjoint(m, [()], depth - 1) for m in members)
            ):
                return False
        return True


def _after_comma(node: Node) -> Node:
    return chain(_MARKS[","], node)


def _others(member: Node, count: int, least: int, most: int | None) -> Node:
    """The unnamed members that may end an object of `count` members. They count once, as their keys may repeat."""
    if least > count + 1 or (most is not None and count > most):
        return NOTHING
    more = repeat(_after_comma(member), 0, None if most is None else most - count - 1)
    return either([chain(_after_comma(member) if count else member, more), NOTHING if count < least else EMPTY])


def _key_patterns(case: Case) -> list[str]:
    return list(dict.fromkeys(pattern for schema in case for pattern in schema.get("patternProperties", {})))


def _applying(case: Case, name: str | None, matched: Sequence[str]) -> list[Any]:
    """The schemas of a member, given its name and the patterns that the name matches."""
    found = []
    for schema in case:
        own = [value for pattern, value in schema.get("patternProperties", {}).items() if pattern in matched]
        own += [schema["properties"][name]] if name in schema.get("properties", {}) else []
        found += own or [schema.get("additionalProperties", True)]
    return found
