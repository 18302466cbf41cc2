"""What every file format gives: a config, a tokenizer, and named tensors that are read on demand."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import QuantizedWeight, Weight


class UnreadSchemeError(Exception):
    """A way of quantizing that is not read here. The message names it."""


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet. It stays mapped from its file only while the result of `read` is held."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None if it is quantized
    size: int  # bytes in the file
    read: Callable[[], Weight]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def dense(self) -> Tensor:
        return dense(self.read())

    def rows(self, index: Tensor) -> "StoredTensor":
        """Some of the rows, in the order given."""
        size = self.size * len(index) // self.shape[0]
        return StoredTensor((len(index), *self.shape[1:]), self.dtype, size, lambda: self.read()[index])

    def expert(self, number: int) -> "StoredTensor":
        """One of the matrices or vectors that a dense tensor stacks."""
        return StoredTensor(self.shape[1:], self.dtype, self.size // self.shape[0], lambda: self.dense()[number])


class Format(Protocol):
    config: Any  # one of transformers' config objects
    tensors: dict[str, StoredTensor]  # by the names that they have in transformers' safetensors files

    def tokenizer(self) -> Any: ...

    def generation_config(self) -> dict[str, Any]:
        """In the words of generation_config.json."""


def dense(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight


def one_line(error: BaseException) -> str:
    return (" ".join(str(error).split()) or type(error).__name__)[:300]


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Name the file or tensor at fault, whichever library's exception a damaged one raises."""
    try:
        yield
    except (StartupError, UnreadSchemeError, MemoryError):
        raise
    except Exception as error:
        raise StartupError(f"Cannot read {what}: {one_line(error)}") from error
