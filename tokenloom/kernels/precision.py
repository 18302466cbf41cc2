"""The type of floating-point values, in words that need no torch."""

from typing import NamedTuple


class Precision(NamedTuple):
    name: str
    size: int  # of a value, in bytes
