"""What every file format gives: a config, a tokenizer, and named tensors that are read on demand."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.kernels.block_format import BlockFormat
from tokenloom.kernels.weights import Weight
from tokenloom.models.checkpoints.faults import UnreadSchemeError as UnreadSchemeError
from tokenloom.models.checkpoints.faults import one_line as one_line
from tokenloom.models.checkpoints.faults import reading as reading
from tokenloom.tokenizer import Tokenizer

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
ChatTemplates = dict[str, tuple[str, str]]  # by use, such as "default": the text, and where it was found


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet. It stays mapped from its file only while the result of `read` is held."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None if it is quantized
    size: int  # bytes in the file; or in memory, for a quantized type that is widened
    read: Callable[[], Weight]
    path: Path
    blocks: Callable[[], BlockFormat] | None = None  # of a GGUF file's quantized type

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def dense(self) -> Tensor:
        return dense(self.read())

    def rows(self, index: Tensor) -> "StoredTensor":
        """Some of the rows, in the order given."""
        size = self.size * len(index) // self.shape[0]
        return replace(self, shape=(len(index), *self.shape[1:]), size=size, read=lambda: self.read()[index])

    def expert(self, number: int) -> "StoredTensor":
        """One of the matrices or vectors that a dense tensor stacks."""
        return replace(self, shape=self.shape[1:], size=self.size // self.shape[0], read=lambda: self.dense()[number])


class Format(Protocol):
    config: Any  # one of transformers' config objects
    paths: list[Path]  # of the files that hold the weights
    tensors: dict[str, StoredTensor]  # by the names that they have in transformers' safetensors files
    pooling: str | None  # of a file that says by itself that it embeds: one of the poolings, or "rank"

    def tokenizer(self) -> Tokenizer: ...

    def chat_templates(self) -> ChatTemplates: ...

    def generation_config(self) -> dict[str, Any]:
        """In the words of generation_config.json."""


def dense(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def check_finite(values: Tensor) -> None:
    """One pass that copies nothing. It also brings into memory the pages that packing reads next."""
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise ValueError("it holds values that are not finite, so the file is damaged")


def refuse_pointer(path: Path) -> None:
    """A clone without Git LFS holds a few lines of text in place of each large file."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise StartupError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
