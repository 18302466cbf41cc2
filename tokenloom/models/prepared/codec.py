"""A loaded model as JSON and arrays, and back. Only the classes that are listed here are ever made from a file."""

from dataclasses import fields
from typing import Any, get_args

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tokenloom.kernels.cache import CacheLayout, CacheSpec
from tokenloom.kernels.cpu import CpuKernels
from tokenloom.kernels.cpu.image import Image, Outline
from tokenloom.kernels.precision import Precision
from tokenloom.models.model import LoadedModel, Manners, Summary
from tokenloom.models.pooling import heads
from tokenloom.models.pooling.inputs import PlainInputs, TemplatedInputs
from tokenloom.models.pooling.model import PooledModel
from tokenloom.models.pooling.pipeline import Pipeline, SpelledPads
from tokenloom.models.survey import Survey
from tokenloom.models.traced import TracedDecoder
from tokenloom.models.vision.processors import PROCESSORS
from tokenloom.tokenizer import Tokenizer
from tokenloom.tokenizer.vocabulary import PieceTable

# Dataclasses, which are saved as their fields.
KINDS = {
    kind.__name__: kind
    for kind in (
        *(LoadedModel, Survey, Manners, Tokenizer, PieceTable, TracedDecoder, Image, CacheLayout, *get_args(CacheSpec)),
        *(PooledModel, Pipeline, SpelledPads, PlainInputs, TemplatedInputs),
        *(heads.Activation, heads.Dense, heads.LayerNorm, heads.Normalize, heads.Truncate),
        *(Outline, Summary, *PROCESSORS),
    )
}


class Encoding:
    """Anything but a scalar becomes [tag, content]. What cannot be saved raises TypeError."""

    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = []
        self._numbers: dict[int, tuple[int, Any]] = {}  # of the objects so far, by id, so that each is saved once

    def node(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", [*map(self.node, value)]]
        if isinstance(value, dict):
            return ["dict", [[self.node(key), self.node(item)] for key, item in value.items()]]
        if isinstance(value, np.ndarray):
            self.arrays.append(value)
            return ["array", len(self.arrays) - 1]
        if isinstance(value, tokenizers.Tokenizer):
            return ["tokenizer", self.node(np.frombuffer(value.to_str().encode(), np.uint8))]
        if isinstance(value, CpuKernels):
            return ["kernels", [value.name, *value.precision]]
        return ["again", self._numbers[id(value)][0]] if id(value) in self._numbers else self._object(value)

    def _object(self, value: Any) -> Any:
        plain: Any = value.traced() if hasattr(value, "traced") else value  # a Decoder, whose module needs torch
        if KINDS.get(name := type(plain).__name__) is not type(plain):
            raise TypeError(f"the model holds a {name}, which is not plain data")
        content = {field.name: self.node(getattr(plain, field.name)) for field in fields(KINDS[name]) if field.init}
        self._numbers[id(value)] = len(self._numbers), value
        return [name, content]


class Decoding:
    def __init__(self, arrays: list[NDArray[Any]], threads: int, pin: bool | None = None) -> None:
        self._arrays, self._threads, self._pin = arrays, threads, pin
        self._objects: list[Any] = []

    def value(self, node: Any) -> Any:
        match node:
            case ["list", items]:
                return [*map(self.value, items)]
            case ["tuple", items]:
                return tuple(map(self.value, items))
            case ["dict", items]:
                return {self.value(key): self.value(item) for key, item in items}
            case ["array", index]:
                return self._arrays[index]
            case ["tokenizer", text]:
                return tokenizers.Tokenizer.from_buffer(self.value(text).tobytes())
            case ["kernels", [name, *precision]]:
                return CpuKernels(name, Precision(*precision), self._threads, pin=self._pin)
            case ["again", number]:
                return self._objects[number]
            case [kind, content]:
                self._objects.append(made := KINDS[kind](**{name: self.value(each) for name, each in content.items()}))
                return made
        return node
