"""A GGUF file's metadata and its index of tensors, read with the `gguf` package."""

import logging
import math
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, ReaderField

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import Weight
from tokenloom.models.checkpoints import outlines
from tokenloom.models.checkpoints.gguf import blocks
from tokenloom.models.checkpoints.stored import StoredTensor, reading, refuse_pointer
from tokenloom.models.checkpoints.zeros import Extent, refuse_unfinished

logger = logging.getLogger(__name__)

_NEWER_TYPES = {42: "Q2_0"}  # than the `gguf` package


@dataclass(frozen=True)
class GgufTensor:
    path: Path
    offset: int
    size: int
    type: str
    shape: tuple[int, ...]  # outermost first, as in torch

    @property
    def held_size(self) -> int:
        """Its bytes in a CPU's memory."""
        return math.prod(self.shape) * blocks.WIDENED[self.type] // 256 if self.type in blocks.WIDENED else self.size

    def expert(self, number: int) -> "GgufTensor":
        size = self.size // self.shape[0]
        return replace(self, offset=self.offset + number * size, size=size, shape=self.shape[1:])

    def stored(self) -> StoredTensor:
        form = None if self.type in blocks.DENSE else partial(blocks.format_of, self.type)
        return StoredTensor(self.shape, blocks.DENSE.get(self.type), self.held_size, self.read, self.path, form)

    def read(self) -> Weight:
        outlines.fill(self.path, self.offset, self.offset + self.size)
        mapped = np.memmap(str(self.path), np.uint8, "c", self.offset, self.size)  # numpy resolves a Path, slowly
        return blocks.weight(np.asarray(mapped), self.type, self.shape)


class _Reader(GGUFReader):
    """The package makes several numpy views for each element of an array, which takes many seconds for a vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        end = orig_offs + 12
        if count > len(data) - end:
            raise ValueError("an array runs past its end")
        if kind == GGUFValueType.STRING:
            strings, length_at = [], struct.Struct("<Q").unpack_from
            for _ in range(count):
                start = end + 8
                end = start + length_at(data, end)[0]
                strings.append(str(data[start:end], "utf-8", "replace"))
            values = np.array(strings, dtype=object)
        else:
            values = np.frombuffer(data, self.gguf_scalar_to_np[GGUFValueType(kind)], count, end)
            end += values.nbytes
        return end - orig_offs, [values], [0], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """The package would take a type that it does not know for damage."""
        for field in fields:
            if (number := int(field.parts[4][0])) not in GGML_QUANT_SIZES:
                raise _unread_type(field.name, self.data.filename, _NEWER_TYPES.get(number, f"number {number}"))
        super()._build_tensors(start_offs, fields)


def _unread_type(name: str, path: object, kind: str) -> StartupError:
    return StartupError(
        f"{name} in {path} has the type {kind}, which tokenloom does not read. "
        f"It reads {', '.join(blocks.TYPES)}, so take a file such as Q4_K_M, Q6_K or Q8_0."
    )


def log_widened(path: Path, tensors: Collection[GgufTensor]) -> None:
    if widened := [tensor for tensor in tensors if tensor.type in blocks.WIDENED]:
        logger.info(
            "%s: tensors of type %s are widened, with no value changed. They take %.0f MB in the file and %.0f MB in a "
            "CPU's memory, and decoding reads that much more.",
            path.name,
            ", ".join(sorted({tensor.type for tensor in widened})),
            sum(tensor.size for tensor in widened) / 1e6,
            sum(tensor.held_size for tensor in widened) / 1e6,
        )


def read_parts(paths: Sequence[Path]) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    """The metadata, which is in the first part of a split file, and the tensors of all parts."""
    parts = [_read_part(path) for path in paths]
    metadata, tensors = parts[0][0], {name: tensor for _, index in parts for name, tensor in index.items()}
    for number, (path, (own, own_tensors)) in enumerate(zip(paths, parts, strict=True)):
        part, count = own.get("split.no", 0), own.get("split.count") or 1
        if (part, count) != (number, len(paths)):
            raise StartupError(
                f"{path} is part {part + 1} of {count}, and its name makes it part {number + 1} of {len(paths)}. "
                "The names of a split file's parts end like -00001-of-00003.gguf."
            )
        if twice := [name for name, tensor in own_tensors.items() if tensors[name] is not tensor]:
            raise StartupError(f"{path} and {tensors[twice[0]].path} both hold the tensor {twice[0]}.")
    if (stated := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise StartupError(f"{paths[0]} and its other parts hold {len(tensors)} tensors, and should hold {stated}.")
    return metadata, tensors


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    refuse_pointer(path)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise StartupError(f"{path} is not a GGUF file. For any other format, give the model's folder.")
    with reading(f"{path}, which may be truncated or damaged"):
        reader = _Reader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
        tensors = {
            each.name: GgufTensor(
                path, each.data_offset, each.n_bytes, each.tensor_type.name, tuple(each.shape.tolist()[::-1])
            )
            for each in reader.tensors
        }
    for (name, tensor), (other, following) in pairwise(sorted(tensors.items(), key=lambda item: item[1].offset)):
        if tensor.offset + tensor.size > following.offset:
            raise StartupError(f"{path} is damaged: the tensors {name} and {other} overlap.")
    extents = [Extent(each.offset, each.offset + each.size, name, each.shape) for name, each in tensors.items()]
    if extents and (extra := path.stat().st_size - max(extents).end) > int(reader.alignment):
        raise StartupError(
            f"{path} is damaged: {extra:,} bytes follow its last tensor, as when a download began again and was "
            "appended. Download it again."
        )
    refuse_unfinished(path, extents)
    for name, tensor in tensors.items():
        if tensor.type not in blocks.TYPES:
            raise _unread_type(name, path, tensor.type)
    return metadata, tensors
