"""Takes schemas apart into cases: conjunctions of plain keywords, of which a value must meet one.

`not`, `oneOf`, `if` and `dependencies` split a case into the ways to meet them. An answer need only be valid, so ways
that we cannot write, and those past a limit, are left out: every case is sound, and together they may not be complete.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

from tokenloom.constraints.document import Document
from tokenloom.constraints.keywords import Case, Keywords, bounds, kinds, names, required
from tokenloom.constraints.limits import Clock, at_most
from tokenloom.constraints.members import Members
from tokenloom.constraints.negation import Negation

MAX_CASES = 2_000
_MAX_WAYS = 64
_MAX_MEMBERS = 400  # in all the ways of one object, which are all followed at once until the text tells them apart
_COMBINING = {"anyOf", "oneOf", "not", "if", "dependencies"}
_NOUNS = {"string": "Length", "array": "Items", "object": "Properties"}

_Path = frozenset[int]  # the schemas whose combining keywords are being applied


class Cases:
    def __init__(self, document: Document, members: Members, clock: Clock) -> None:
        self._document, self._members, self._clock = document, members, clock
        self.negation = Negation(document, members, clock)
        self._known: dict[tuple[int, ...], tuple[list[Any], list[Case]]] = {}  # holds the schemas, to keep their ids

    def of(self, schemas: Iterable[Any]) -> list[Case]:
        schemas = [schema for schema in schemas if schema is not True]
        key = tuple(map(id, schemas))
        if key not in self._known:
            self._known[key] = schemas, [()]  # while it is worked out, a recursive schema counts as possible
            self._known[key] = schemas, list(map(self._with_unevaluated, self._with((), schemas, frozenset())))
        return self._known[key][1]

    def _with(self, case: Case, schemas: list[Any], path: _Path) -> list[Case]:
        """The cases in which these schemas hold as well."""
        self._clock.check()
        added = self._document.conjuncts(schemas, path)
        if added is None:
            return []
        present = set(map(id, case))
        added = tuple(schema for schema in added if id(schema) not in present)
        cases = [case + added]
        if path and any(added) and not self._is_possible(cases[0]):
            return []
        for schema in added:
            if not _COMBINING.isdisjoint(schema):
                cases = self._combine(cases, schema, path | {id(schema)})
        return cases

    def _combine(self, cases: list[Case], schema: Keywords, path: _Path) -> list[Case]:
        if "anyOf" in schema:
            at_most(len(cases) * len(schema["anyOf"]), MAX_CASES, "combinations of anyOf and oneOf for one value")
            cases = [each for case in cases for branch in schema["anyOf"] for each in self._with(case, [branch], path)]
        if "oneOf" in schema:
            at_most(len(cases) * len(schema["oneOf"]), MAX_CASES, "combinations of anyOf and oneOf for one value")
            cases = [each for case in cases for each in self._one_of(case, schema, path)]
        if "not" in schema:
            cases = _split(cases, lambda case: self._without(case, schema["not"], path))
        if "if" in schema:
            cases = _split(cases, lambda case: self._conditional(case, schema, path))
        for name, dependency in schema.get("dependencies", ()):
            cases = _split(cases, partial(self._dependent, name=name, dependency=dependency, path=path))
        return cases

    def _one_of(self, case: Case, schema: Keywords, path: _Path) -> Iterator[Case]:
        branches = schema["oneOf"]
        tagged = Keywords(required=[schema["tag"]]) if "tag" in schema else True
        enums = [self._document.keywords(b).get("enum") if isinstance(b, dict) else None for b in branches]
        for index, (branch, own) in enumerate(zip(branches, enums, strict=True)):
            cases = self._with(case, [branch, tagged], path)
            for other, theirs in enumerate(enums):
                # A long list of constants with titles is common, and needs no more than this look.
                if other != index and not (own and theirs and own.keys().isdisjoint(theirs)):
                    cases = _split(cases, lambda c, b=branches[other]: self._without(c, b, path), len(branches))  # type: ignore[misc]
            yield from cases

    def _without(self, case: Case, schema: Any, path: _Path) -> Iterator[Case]:
        """The cases in which a schema does not hold."""
        for way in self.negation.ways(case, schema):
            yield from [case] if way is True else self._with(case, [way], path)

    def _conditional(self, case: Case, schema: Keywords, path: _Path) -> Iterator[Case]:
        met = self._with(case, [schema["if"], schema.get("then", True)], path)
        missed = self._without(case, schema["if"], path)
        otherwise = (each for way in missed for each in self._with(way, [schema.get("else", True)], path))
        return _in_turns([otherwise, met])

    def _dependent(self, case: Case, name: str, dependency: Any, path: _Path) -> Iterable[Case]:
        if "object" not in kinds(case):
            return [case]
        absent = self._with(case, [Keywords(properties={name: False})], path)
        present = self._with(case, [Keywords(type={"object"}, required=[name]), dependency], path)
        return _in_turns([absent, present])

    def _is_possible(self, case: Case) -> bool:
        """False if it is plain that we could write no value of this case."""
        for kind in kinds(case):
            least, most = bounds(case, _NOUNS[kind]) if kind in _NOUNS else (0, None)
            members = (self.of(self._members.schemas(case, name)) for name in required(case))
            if (most is None or least <= most) and (kind != "object" or all(members)):
                return True
        return False

    def _with_unevaluated(self, case: Case) -> Case:
        """Within one case it is known which schemas apply, so `unevaluated...` becomes `additional...`."""
        for schema in case:
            if "unevaluatedProperties" in schema:
                inner = self._applied(schema, case)
                if not any("additionalProperties" in each for each in inner):
                    listed = {
                        keyword: {name: True for each in inner for name in each.get(keyword, ())}
                        for keyword in ("properties", "patternProperties")
                    }
                    case += (Keywords(listed, additionalProperties=schema["unevaluatedProperties"]),)
            if "unevaluatedItems" in schema:
                inner = self._applied(schema, case)
                if not any("items" in each for each in inner):
                    count = max(len(each.get("prefixItems", ())) for each in inner)
                    case += (Keywords(prefixItems=[True] * count, items=schema["unevaluatedItems"]),)
        return case

    def _applied(self, schema: Keywords, case: Case) -> list[Keywords]:
        """A schema and those of its subschemas that apply to the same value in this case."""
        applied, left = [schema], {id(each) for each in case if each is not schema}
        for each in applied:
            parts = [*each.get("allOf", ()), *each.get("anyOf", ()), *each.get("oneOf", ())]
            parts += [each[keyword] for keyword in ("if", "then", "else") if keyword in each and "if" in each]
            parts += [dependency for _, dependency in each.get("dependencies", ())]
            for part in (self._document.keywords(part) for part in parts if isinstance(part, dict)):
                if id(part) in left:
                    left.remove(id(part))
                    applied.append(part)
        return applied


def _split(cases: list[Case], ways: Callable[[Case], Iterable[Case]], share: int = 1) -> list[Case]:
    """The ways of all the cases, up to a limit that `share` such lists divide. Each case keeps at least its first."""
    if not cases:
        return []
    limit = min(_MAX_WAYS, max(4, _MAX_MEMBERS // max(1, len(names(cases[0]))))) // share
    return list(islice(_in_turns(map(ways, cases)), max(limit, len(cases), 2)))


def _in_turns(lists: Iterable[Iterable[Case]]) -> Iterator[Case]:
    """The first of each list, then the second of each, and so on."""
    return (case for case in chain.from_iterable(zip_longest(*lists)) if case is not None)
