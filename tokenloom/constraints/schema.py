"""A JSON Schema as nodes."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise
from typing import Any

from tokenloom.constraints import keywords, layouts, nodes, numbers
from tokenloom.constraints.cases import Cases
from tokenloom.constraints.document import Document
from tokenloom.constraints.keywords import KINDS, NUMBERS, Case, Keywords, bounds, keyed, kind_of
from tokenloom.constraints.limits import (
    MAX_DOCUMENT_LENGTH,
    MAX_NESTING,
    MAX_SHORTEST_MATCH,
    Clock,
    ConstraintError,
    at_most,
)
from tokenloom.constraints.members import Members, applying
from tokenloom.constraints.nodes import NOTHING, Node, Rule, either, text
from tokenloom.constraints.source import check_text
from tokenloom.constraints.strings import Strings
from tokenloom.constraints.syntax import Syntax

_MAX_JOINT_PATTERNS = 4  # with more `patternProperties`, a key may match only one of them
_MAX_CONTAINED = 100
_APPLIED = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependencies", "tag"}  # by `Cases`
_SCALARS = Keywords(type=frozenset(KINDS) - {"array", "object"})


def translate(document: Document, schema: Any, syntax: Syntax, clock: Clock) -> Node:
    """The values of a document's root, or of one of its subschemas."""
    return _Translator(document, clock).value([schema], _Style(syntax))


def read(source: str, clock: Clock, *, strict: bool = True) -> Document:
    at_most(len(source), MAX_DOCUMENT_LENGTH, "characters as JSON")
    try:
        root = json.loads(source)
        check_text(json.dumps(root, ensure_ascii=False, allow_nan=False))
    except ValueError as error:
        raise ConstraintError(f"is not JSON: {error}.") from None
    if not isinstance(root, dict | bool):
        raise ConstraintError("must be an object or a boolean.")
    return Document(root, clock, strict=strict)


@dataclass(frozen=True)
class _Style:
    """Within an array of unique items, equal values must have equal texts: there each has `one_spelling`."""

    syntax: Syntax
    one_spelling: bool = False

    @property
    def inner(self) -> "_Style":
        return _Style(self.syntax.inner, self.one_spelling)

    def contents(self, node: Node) -> Node:
        return nodes.OneSpelling((node,)) if self.one_spelling and node is not NOTHING else node


class _Translator:
    def __init__(self, document: Document, clock: Clock) -> None:
        self._document, self._clock, self._depth = document, clock, 0
        self._strings = Strings(document, clock)
        self._members = Members(self._strings)
        self._cases = Cases(document, self._members, clock)
        self._known: dict[tuple[frozenset[int], _Style], tuple[Case, Node]] = {}  # holds each case, to keep its ids
        self._numbers: dict[str, Node] = {}
        self._ranks: dict[str, int] = {}
        self._text = cache(text)

    def value(self, schemas: Iterable[Any], style: _Style) -> Node:
        return either(self._case(case, style) for case in self._cases.of(schemas))

    def _case(self, case: Case, style: _Style) -> Node:
        self._clock.check()
        case = tuple(schema for schema in case if not _APPLIED.issuperset(schema))
        key = frozenset(map(id, case)), style
        if key not in self._known:
            rule = Rule()
            self._known[key] = case, rule
            self._depth += 1
            at_most(self._depth, MAX_NESTING, "levels of nesting")
            rule.parts = (self._choices(case, style),)
            self._depth -= 1
            self._known[key] = case, rule.parts[0]
        return self._known[key][1]

    def _choices(self, case: Case, style: _Style) -> Node:
        kinds, listed, gone = keywords.kinds(case), keywords.constants(case), keywords.excluded(case)
        if listed is not None:
            return self._constants(case, [value for value in listed.values() if kind_of(value) in kinds], style)
        words = [word for word in (None, True, False) if kind_of(word) in kinds and keywords.key(word) not in gone]
        options = list(map(style.syntax.word, words))
        if not NUMBERS.isdisjoint(kinds):
            options.append(style.syntax.number(self._number(case, kinds, style.one_spelling)))
        if "string" in kinds:
            at_most(bounds(case, "Length")[0], MAX_SHORTEST_MATCH, "characters in the shortest match of a string")
            options.append(style.syntax.string(style.contents(self._strings.contents(case))))
        # One array or object cannot be taken out of the rest, so ruling one out takes a size that it does not have.
        for kind, noun, build in (("array", "Items", self._array), ("object", "Properties", self._object)):
            if kind in kinds:
                sizes = [len(value) for value in gone.values() if kind_of(value) == kind]
                options.append(build((*case, Keywords({f"min{noun}": max(sizes) + 1})) if sizes else case, style))
        return either(options)

    def _constants(self, case: Case, values: list[Any], style: _Style) -> Node:
        contents = self._strings.contents(case) if any(isinstance(value, str) for value in values) else NOTHING
        options, texts, digits = [], [], []
        for value in values:
            self._clock.check()
            if isinstance(value, list):
                items = [Keywords(enum=keyed([item])) for item in value]
                options.append(
                    self._array((Keywords(prefixItems=items, items=False, minItems=len(value)), *case), style)
                )
            elif isinstance(value, dict):
                members = {name: Keywords(enum=keyed([item])) for name, item in value.items()}
                fixed = Keywords(properties=members, required=list(value), additionalProperties=False)
                options.append(self._object((fixed, *case), style))
            elif isinstance(value, str):
                texts += [value] if self._strings.matches(contents, value) else []
            elif kind_of(value) not in NUMBERS:
                options.append(style.syntax.word(value))
            elif numbers.allows(case, value):
                # To draft 4, 1.0 is no integer.
                whole = style.one_spelling or not all("fraction" in schema.get("type", KINDS) for schema in case)
                digits.append(json.dumps(int(value) if whole and kind_of(value) == "integer" else value))
        options += [style.syntax.string(nodes.one_of(texts))] if texts else []
        options += [style.syntax.number(nodes.one_of(digits))] if digits else []
        return either(options)

    def _number(self, case: Case, kinds: list[str], one_spelling: bool) -> Node:
        limits = [each for schema in case if (each := {k: schema[k] for k in numbers.KEYWORDS if k in schema})]
        holes = sorted(value for value in keywords.excluded(case).values() if kind_of(value) in NUMBERS)
        key = repr((limits, holes, NUMBERS.intersection(kinds), one_spelling))
        if key not in self._numbers:
            ranges = [
                {k: bound for k, bound in (("exclusiveMinimum", low), ("exclusiveMaximum", high)) if bound is not None}
                for low, high in pairwise([None, *holes, None])
            ]
            whole = "fraction" not in kinds
            digits = either(numbers.numbers([*limits, each], self._clock, whole=whole) for each in ranges)
            forms = [numbers.FRACTIONS] if "integer" not in kinds else [numbers.PLAIN] if one_spelling else []
            self._numbers[key] = nodes.overlap([digits, *forms])
        return self._numbers[key]

    def _array(self, case: Case, style: _Style) -> Node:
        case += tuple(self._containing(schema) for schema in case if "contains" in schema)
        (least, most), syntax = bounds(case, "Items"), style.syntax
        count = max((len(schema.get("prefixItems", ())) for schema in case), default=0)
        schemas = [[item_schema(schema, index) for schema in case] for index in range(count + 1)]
        if most == 0:
            items: Node = NOTHING
        elif any(schema.get("uniqueItems") for schema in case) and most != 1:
            items = self._unique_items(schemas, least, most, style)
        else:
            *firsts, other = (self.value(each, style.inner) for each in schemas)
            items = layouts.items(firsts, other, syntax.item_separator, least, most)
        return syntax.array(items, least == 0)

    def _containing(self, schema: Keywords) -> Keywords:
        """`contains` is met by an array's first items."""
        count = int(schema.get("minContains", 1))
        at_most(count, _MAX_CONTAINED, "items that minContains asks for")
        if count > schema.get("maxContains", count):
            return Keywords(minItems=1, maxItems=0)
        others = self._cases.negation.negated(schema["contains"]) if "maxContains" in schema else True
        return Keywords(prefixItems=[schema["contains"]] * count, minItems=count, items=others)

    def _unique_items(self, schemas: list[list[Any]], least: int, most: int | None, style: _Style) -> Node:
        inner, separator = _Style(style.syntax.inner, one_spelling=True), style.syntax.item_separator
        if len(schemas) > 1:
            # The items of a tuple cannot be compared, so each must fail the schemas of those before it.
            negated = self._cases.negation.negated
            earlier = [negated(Keywords(allOf=each)) for each in schemas]
            firsts = [self.value(each + earlier[:index], inner) for index, each in enumerate(schemas)]
            return layouts.items(firsts, NOTHING, separator, least, most)
        item = self.value(schemas[0], inner)
        if least > 1 and nodes.has_rule(item):
            item = self.value([*schemas[0], _SCALARS], inner)  # the automaton must list some items before it starts
        return nodes.distinct(item, separator, least, most)

    def _object(self, case: Case, style: _Style) -> Node:
        (least, most), syntax = bounds(case, "Properties"), style.syntax
        needed, names, keys = keywords.required(case), keywords.names(case), self._keys(case)
        other = self._other_member(case, keys, names, style)
        if least > len(names) + 1 and other is not NOTHING:
            source = next((schema.source for schema in case if schema.get("minProperties") == least), None)
            if source is not None:
                problem = "minProperties cannot be enforced where free keys could repeat; name the properties."
                self._document.refuse(source, "minProperties", problem)
                least = len(names) + 1
        if style.one_spelling:
            names.sort(key=lambda name: self._ranks.setdefault(name, len(self._ranks)))
            # Members that have no place in the order could make two texts of one object.
            other, most = (NOTHING, most) if names else (other, 1 if most is None else min(1, most))
        members = []
        for name in names:
            value = self.value(self._members.schemas(case, name), style.inner)
            allowed = value is not NOTHING and self._strings.matches(keys, name)
            members.append((syntax.member(self._text(name), value) if allowed else NOTHING, name in needed))
        if style.one_spelling:
            listed = layouts.members_in_order(members, other, syntax.separator, least, most)
        else:
            listed = layouts.members(members, other, syntax.separator, least, most, ordered=not syntax.any_order)
        return syntax.object(listed, not least and not needed)

    def _keys(self, case: Case) -> Node:
        options = []
        for each in self._cases.of(schema["propertyNames"] for schema in case if "propertyNames" in schema):
            listed, contents = keywords.constants(each), self._strings.contents(each)
            if listed is not None:
                texts = [v for v in listed.values() if type(v) is str and self._strings.matches(contents, v)]
                contents = nodes.one_of(texts)
            options.append(contents if "string" in keywords.kinds(each) else NOTHING)
        return either(options)

    def _other_member(self, case: Case, keys: Node, names: list[str], style: _Style) -> Node:
        """A member whose key the schemas do not name. Its value depends on which patterns the key matches."""
        patterns = {pattern: schema for schema in case for pattern in schema.get("patternProperties", ())}
        sizes = range(len(patterns) + 1 if len(patterns) <= _MAX_JOINT_PATTERNS else 2)
        options = []
        for matched in (each for size in sizes for each in combinations(patterns, size)):
            value = self.value([part for schema in case for part in applying(schema, None, matched)], style.inner)
            if value is not NOTHING:
                wanted = [self._strings.pattern(patterns[pattern], pattern) for pattern in matched]
                missed = [self._strings.pattern(s, p, wide=True) for p, s in patterns.items() if p not in matched]
                key = nodes.overlap([keys, *wanted], [nodes.one_of(names), *missed])
                options += [style.syntax.member(style.contents(key), value)] if key is not NOTHING else []
        return either(options)


def item_schema(schema: Keywords, index: int) -> Any:
    firsts = schema.get("prefixItems", ())
    return firsts[index] if index < len(firsts) else schema.get("items", True)
