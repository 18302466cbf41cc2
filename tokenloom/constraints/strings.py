"""The characters that a schema allows in a string: lengths, patterns and formats."""

from functools import cache

from tokenloom.constraints import formats, nodes, regex
from tokenloom.constraints.automaton import Automaton
from tokenloom.constraints.document import Document
from tokenloom.constraints.keywords import Case, Keywords, bounds, excluded
from tokenloom.constraints.limits import Clock, ConstraintError, OutOfTimeError
from tokenloom.constraints.nodes import ANY, ANYTHING, Node


class Strings:
    """The strings of one document. Equal keywords give the same node, which keeps llguidance's lexer small."""

    def __init__(self, document: Document, clock: Clock) -> None:
        self._document, self._clock = document, clock
        self._patterns: dict[tuple[str, bool], Node] = {}
        self._automaton = cache(lambda node: Automaton(node, clock))
        self._lengths, self._overlap = cache(nodes.repeat), cache(nodes.overlap)

    def contents(self, case: Case) -> Node:
        """The texts that all the schemas allow."""
        wanted = [self.pattern(schema, schema["pattern"]) for schema in case if "pattern" in schema]
        wanted += [formats.strings_of(schema["format"]) for schema in case if schema.get("format") in formats.FORMATS]
        least, most = bounds(case, "Length")
        if least or most is not None:
            wanted.append(self._lengths(ANY, least, most))
        unwanted = [self.pattern(schema, schema["notPattern"], wide=True) for schema in case if "notPattern" in schema]
        if texts := [value for value in excluded(case).values() if isinstance(value, str)]:
            unwanted.append(nodes.one_of(texts))
        return self._overlap(tuple(wanted or [ANYTHING]), tuple(unwanted))

    def pattern(self, schema: Keywords, pattern: str, *, wide: bool = False) -> Node:
        """The texts that match to every validator or, if `wide`, to any."""
        if (pattern, wide) not in self._patterns:
            try:
                node = regex.search(pattern, self._clock, wide=wide)
            except OutOfTimeError:
                raise
            except ConstraintError as error:
                keyword = "patternProperties" if pattern in schema.get("patternProperties", ()) else "pattern"
                self._document.refuse(schema.source, keyword, f"pattern {pattern!r:.60}: {error}")
                node = nodes.NOTHING if wide else ANYTHING
            self._patterns[pattern, wide] = node
        return self._patterns[pattern, wide]

    def matches(self, node: Node, value: str) -> bool:
        # `re` could backtrack for hours here, holding the GIL.
        return node is ANYTHING or self._automaton(node).matches(value, self._clock)

    def matching(self, schema: Keywords, name: str, *, wide: bool) -> list[str]:
        """Those of a schema's `patternProperties` that a name matches."""
        patterns = schema.get("patternProperties", ())
        return [pattern for pattern in patterns if self.matches(self.pattern(schema, pattern, wide=wide), name)]
