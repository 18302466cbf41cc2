"""A model's files, from a folder or the Hub, read one tensor at a time."""

import json
import re
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import LowRank, Weight

_MASK = re.compile(r"\.(attn|attention)\.bias$")
_BUFFER = re.compile(r"\.(masked_bias|inv_freq)$")
_FLOATS = {"F64": torch.float32, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def as_token_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        self.name = name
        self.revision = revision
        self.options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        self.config: Any = AutoConfig.from_pretrained(name, **self.options)
        self._pickle: tuple[Path, dict[str, Tensor]] | None = None

    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.name, **self.options)

    def end_tokens(self) -> list[int]:
        """Those of the generation config, or of the config where there is none."""
        path = self._file("generation_config.json")
        ends = json.loads(path.read_bytes()).get("eos_token_id") if path else None
        if ends is None:
            ends = getattr(self.config.get_text_config(), "eos_token_id", None)
        return as_token_list(ends)

    def _file(self, name: str) -> Path | None:
        if Path(self.name).is_dir():
            path = Path(self.name, name)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except EntryNotFoundError:
            return None

    def _shards(self) -> list[Path]:
        for name in ("model.safetensors", "pytorch_model.bin"):
            if whole := self._file(name):
                return [whole]
            if index := self._file(f"{name}.index.json"):
                shards = {shard: self._file(shard) for shard in json.loads(index.read_bytes())["weight_map"].values()}
                if missing := [shard for shard, path in shards.items() if path is None]:
                    raise StartupError(f"{self.name} lacks {missing[0]}, which its index lists.")
                return [path for path in shards.values() if path]
        raise StartupError(f"{self.name} has neither model.safetensors nor pytorch_model.bin, whole or sharded.")

    @cached_property
    def _index(self) -> dict[str, tuple[Path, torch.dtype | None, torch.Size]]:
        index: dict[str, tuple[Path, torch.dtype | None, torch.Size]] = {}
        for path in self._shards():
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        stored = file.get_slice(name)
                        index[name] = (path, _FLOATS.get(stored.get_dtype()), torch.Size(stored.get_shape()))
            else:
                for name, tensor in self._unpickle(path).items():
                    index[name] = (path, tensor.dtype if tensor.is_floating_point() else None, tensor.shape)
        return index

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        if self._pickle is None or self._pickle[0] != path:
            self._pickle = (path, torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
        return self._pickle[1]

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def tensor(self, name: str) -> Tensor:
        """Mapped from its file for only as long as it is held, so a packed weight is never in memory twice."""
        if name not in self._index:
            raise StartupError(f"{self.name} lacks the weight {name}.")
        path = self._index[name][0]
        if path.suffix != ".safetensors":
            return self._unpickle(path)[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def weight(self, name: str) -> Weight:
        return self.tensor(name)

    def adapters(self, name: str) -> dict[int, LowRank]:
        return {}

    def ignore(self, pattern: str) -> None:
        """Tensors whose names hold a match of this regex are knowingly left unread."""

    def _weights(self) -> list[tuple[torch.dtype | None, torch.Size]]:
        stored = self._index.items()
        return [
            (dtype, shape) for name, (_, dtype, shape) in stored if not (_MASK.search(name) or _BUFFER.search(name))
        ]

    def parameter_count(self) -> int:
        return sum(shape.numel() for _, shape in self._weights())

    def dtype(self) -> torch.dtype:
        """The narrowest type that holds every stored weight exactly, whatever the config claims."""
        stored = {dtype for dtype, _ in self._weights() if dtype}
        return stored.pop() if stored in ({torch.float16}, {torch.bfloat16}) else torch.float32

    def is_bidirectional(self) -> bool:
        """GPT-JT says that it reads its prompt both ways only by storing all-ones attention masks."""
        kinds = set()
        for name, (_, _, shape) in self._index.items():
            if _MASK.search(name) and len(shape) == 4 and shape[-1] > 1:
                mask = self.tensor(name).bool()
                kinds.add("prefix" if mask.all() else "causal" if mask.equal(torch.ones_like(mask).tril()) else name)
        if len(kinds) > 1 or kinds - {"prefix", "causal"}:
            raise StartupError(
                f"{self.name} stores attention masks that are neither all causal nor all bidirectional. "
                "To ignore them, give --attention causal or --attention prefix."
            )
        return kinds == {"prefix"}
