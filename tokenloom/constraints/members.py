"""Which schemas apply to a member of an object."""

from collections.abc import Collection
from typing import Any

from tokenloom.constraints.keywords import Case, Keywords
from tokenloom.constraints.strings import Strings


class Members:
    """Validators differ on whether some names match a pattern. Such a member has to satisfy them all."""

    def __init__(self, strings: Strings) -> None:
        self._strings = strings

    def schemas(self, case: Case, name: str) -> list[Any]:
        """What the value of a member must meet."""
        found = []
        for schema in case:
            patterns = self._strings.matching(schema, name, wide=True)
            found += applying(schema, name, patterns)
            if patterns and not self._strings.matching(schema, name, wide=False):
                found += applying(schema, name, ())
        return found

    def certain(self, schema: Keywords, name: str) -> list[Any]:
        """The subschemas that every validator applies to a member."""
        patterns = self._strings.matching(schema, name, wide=False)
        if (
            not patterns
            and name not in schema.get("properties", ())
            and self._strings.matching(schema, name, wide=True)
        ):
            return []
        return applying(schema, name, patterns)


def applying(schema: Keywords, name: str | None, matched: Collection[str]) -> list[Any]:
    """A schema's subschemas for a member, given its name and the patterns that the name matches."""
    own = [value for pattern, value in schema.get("patternProperties", {}).items() if pattern in matched]
    own += [schema["properties"][name]] if name in schema.get("properties", ()) else []
    return own or [schema.get("additionalProperties", True)]
