"""The format that transformers saves: config.json, tokenizer files, and safetensors or pickled weights."""

import json
import math
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints import outlines
from tokenloom.models.checkpoints.kinds import refuse_other_kinds, refuse_unknown_type
from tokenloom.models.checkpoints.quantized import quantization_aside, read_quantized, stated_quantization
from tokenloom.models.checkpoints.source import Source
from tokenloom.models.checkpoints.stored import ChatTemplates, StoredTensor, UnreadSchemeError, reading, refuse_pointer
from tokenloom.models.checkpoints.tokenizer import read_chat_templates, read_tokenizer
from tokenloom.models.checkpoints.zeros import Extent, refuse_unfinished
from tokenloom.tokenizer import Tokenizer

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_RESIDENT_SHARE = 0.05  # of a pickle
_RESIDENT_BYTES = 2**24  # of a safetensors file, which for quantized experts may list 20,000 small tensors
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
}  # any other type is as good as bytes: it is never a dense weight


class Pretrained:
    pooling: str | None = None  # sentence-transformers' files say so

    def __init__(self, source: Source, trust_remote_code: bool) -> None:
        self.source = source
        self.trust_remote_code = trust_remote_code
        self.config = self._read_config()
        refuse_other_kinds(source, self.config)
        self.paths, listed = self._shards()
        self.has_stale_copies = False  # of tensors, in shards that the index does not name for them
        self.tensors = self._read_tensors(listed)
        self.unread_scheme: str | None = None  # a way of quantizing that is left to transformers
        stated = stated_quantization(self.config)
        settings = stated or quantization_aside(self.tensors, source)
        self.quantized = bool(settings)
        self.quantized_aside = bool(settings and not stated)  # transformers would not notice
        try:
            self.tensors = read_quantized(self.tensors, settings, self.config, source.name)
        except UnreadSchemeError as scheme:
            self.unread_scheme = str(scheme)

    @property
    def options(self) -> dict[str, Any]:
        """For transformers' from_pretrained."""
        return self.source.options | {"trust_remote_code": self.trust_remote_code}

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.source, self.config, self.trust_remote_code)

    def chat_templates(self) -> ChatTemplates:
        return read_chat_templates(self.source)

    def generation_config(self) -> dict[str, Any]:
        return self.source.json("generation_config.json")

    def _read_config(self) -> Any:
        from transformers import AutoConfig

        source = self.source
        refuse_unknown_type(source)
        has_code = "auto_map" in source.json("config.json")
        with reading(f"config.json of {source.name}"):
            if has_code and self.trust_remote_code:
                return AutoConfig.from_pretrained(source.name, **self.options)
            with source.plain_copy(["config.json"]) as folder:
                return AutoConfig.from_pretrained(folder, trust_remote_code=False)

    def _read_tensors(self, listed: dict[str, Path]) -> dict[str, StoredTensor]:
        files = TensorFiles()
        copies: dict[str, list[StoredTensor]] = {}
        for path in self.paths:
            for name, stored in files.index(path).items():
                copies.setdefault(name, []).append(stored)
        for name, found in copies.items():
            if len(found) > 1:
                self.has_stale_copies = True
                copies[name] = [stored for stored in found if stored.path == listed.get(name)]
                if not copies[name]:
                    raise StartupError(
                        f"{found[0].path} and {found[1].path} both hold {name}, and the index names neither."
                    )
        return {name: found[0] for name, found in copies.items()}

    def _shards(self) -> tuple[list[Path], dict[str, Path]]:
        """The files of weights, and the one that an index names for each tensor."""
        source = self.source
        for name in _WEIGHT_FILES:
            if whole := source.file(name):
                return [whole], {}
            if source.file(index := f"{name}.index.json"):
                with reading(f"{index} of {source.name}"):
                    listed = source.json(index)["weight_map"]
                    found = {shard: source.file(shard) for shard in dict.fromkeys(listed.values())}
                shards = {shard: path for shard, path in found.items() if path}
                if missing := [shard for shard in found if shard not in shards]:
                    raise source.lacks(missing[0])
                return list(shards.values()), {tensor: shards[shard] for tensor, shard in listed.items()}
        raise source.lacks("model.safetensors or pytorch_model.bin, whole or sharded")


def has_weights(source: Source) -> bool:
    return any(source.file(name) or source.file(f"{name}.index.json") for name in _WEIGHT_FILES)


class TensorFiles:
    """Safetensors files and pickles. Opening either parses its whole index, so the latest one is kept for a while."""

    def __init__(self) -> None:
        self._pickle: tuple[Path, dict[str, Tensor]] | None = None
        self._safetensors: tuple[Path, Any] | None = None
        self._touched = 0  # bytes read from it since it was opened
        self._checked: set[Path] = set()

    def index(self, path: Path) -> dict[str, StoredTensor]:
        refuse_pointer(path)
        with reading(f"{path}, which may be truncated or damaged"):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    slices = ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118
                    found = [(name, s.get_shape(), _DTYPES.get(s.get_dtype(), torch.uint8)) for name, s in slices]
            else:
                found = [(name, tensor.shape, tensor.dtype) for name, tensor in self._unpickle(path).items()]
        return {
            name: StoredTensor(
                tuple(shape), dtype, math.prod(shape) * dtype.itemsize, partial(self._read, path, name), path
            )
            for name, shape, dtype in found
        }

    def _read(self, path: Path, name: str) -> Tensor:
        if path.suffix != ".safetensors":
            pickled = self._unpickle(path)[name]
            self._touched += pickled.nbytes
            # What has been read stays resident until the file is unmapped. The oldest pickles cannot be mapped.
            if self._touched > path.stat().st_size * _RESIDENT_SHARE and zipfile.is_zipfile(path):
                self._pickle = None
            return pickled
        if outlines.stands_in(path):
            outlines.fill(path, *next(each[:2] for each in _extents(path) if each.name == name))
        if path not in self._checked:  # not before, so that a model that cannot fit is refused with nothing read
            refuse_unfinished(path, _extents(path))
            self._checked.add(path)
        if self._safetensors is None or self._safetensors[0] != path:
            self._safetensors, self._touched = (path, safe_open(path, "pt")), 0
        tensor: Tensor = self._safetensors[1].get_tensor(name)
        self._touched += tensor.nbytes
        if self._touched > _RESIDENT_BYTES:
            self._safetensors = None
        return tensor

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        if self._pickle is None or self._pickle[0] != path:
            self._touched = 0
            self._pickle = (path, torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
        return self._pickle[1]


def _extents(path: Path) -> list[Extent]:
    """The safetensors package does not tell where a tensor lies."""
    with path.open("rb") as file:
        header, data = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    header.pop("__metadata__", None)
    return [
        Extent(data + t["data_offsets"][0], data + t["data_offsets"][1], name, t["shape"]) for name, t in header.items()
    ]
