"""The type of floating-point values, in words that need no torch."""

from typing import NamedTuple


class Precision(NamedTuple):
    name: str
    size: int  # of a value, in bytes
    scale_size: int = 0  # if the KV cache holds integers of that size, each head of a position has such a scale
