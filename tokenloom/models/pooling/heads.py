"""From one text's hidden states to its vector or score.

This is numpy on one text at a time, and never BLAS, so that every sum has one order whatever else the step holds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
Module = Callable[[Array], Array]  # from a vector to the next


def _weighted_mean(rows: Array, first: int) -> Array:
    weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float32)
    mean: Array = (rows * weights[:, None]).sum(0) / weights.sum()
    return mean


# By sentence-transformers' names. Each takes hidden states [rows, width], and the position of the first row.
POOLINGS: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, _: rows[-1],
}

# By the names of torch's modules.
ACTIVATIONS: dict[str, Module] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "GELU": lambda x: np.array([each * (1 + math.erf(each / 2**0.5)) / 2 for each in x.tolist()], np.float32),
}


@dataclass(frozen=True)
class Activation:
    name: str

    def __call__(self, x: Array) -> Array:
        return ACTIVATIONS[self.name](x)


@dataclass(frozen=True)
class Dense:
    weight: Array  # [outputs, inputs]
    bias: Array | None = None
    activation: Activation | None = None

    def __call__(self, x: Array) -> Array:
        y: Array = np.einsum("oi,i->o", self.weight, x)
        y = y if self.bias is None else y + self.bias
        return self.activation(y) if self.activation else y


@dataclass(frozen=True)
class LayerNorm:
    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        y: Array = (x - x.mean()) / np.sqrt(x.var() + 1e-5) * self.weight + self.bias
        return y


@dataclass(frozen=True)
class Normalize:
    def __call__(self, x: Array) -> Array:
        return x / max(float(np.square(x).sum()) ** 0.5, 1e-12)


@dataclass(frozen=True)
class Truncate:
    size: int

    def __call__(self, x: Array) -> Array:
        return x[: self.size]
