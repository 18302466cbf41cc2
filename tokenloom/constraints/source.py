"""A caller's constraint as text, which is what translations are cached by."""

import json
from collections.abc import Mapping
from typing import Any

from tokenloom.constraints.limits import MAX_DOCUMENT_LENGTH, ConstraintError, at_most
from tokenloom.sampling.guide import Constraint


def source_of(constraint: Constraint) -> str:
    """The constraint as text, after the checks that any value from a caller needs."""
    value = constraint.value
    if constraint.kind in ("regex", "grammar"):
        if not isinstance(value, str):
            raise ConstraintError("must be text.")
    elif constraint.kind == "choice":
        choices, value = value, _as_json(value)
        if not isinstance(choices, list | tuple) or not choices or not all(isinstance(c, str) for c in choices):
            raise ConstraintError("must be a list of at least one text.")
    elif isinstance(value, Mapping | bool):
        value = _as_json(value)
    else:
        raise ConstraintError("must be an object or a boolean.")
    check_text(value)
    return value


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConstraintError("holds a lone surrogate, which is not text.") from None


def _as_json(value: object) -> str:
    def plain(other: Any) -> dict[Any, Any]:
        if not isinstance(other, Mapping):
            raise TypeError(f"it holds a {type(other).__name__}")
        return dict(other)

    # In pieces, so that a huge value is refused early and other threads can run.
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=plain)
    pieces, size = [], 0
    try:
        for piece in encoder.iterencode(value):
            pieces.append(piece)
            at_most(size := size + len(piece), MAX_DOCUMENT_LENGTH, "or more characters as JSON")
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"is not JSON: {error}.") from None
    return "".join(pieces)
