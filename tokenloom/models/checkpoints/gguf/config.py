"""From a GGUF file's metadata to the config that transformers has for the same model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.gguf.architectures import ARCHITECTURES
from tokenloom.models.checkpoints.gguf.file import GgufTensor
from tokenloom.models.checkpoints.gguf.metadata import Metadata


def require_architecture(name: object, architecture: object) -> None:
    if architecture not in ARCHITECTURES:
        raise StartupError(
            f"{name} is not supported: its architecture is {architecture}, "
            f"and tokenloom reads {', '.join(ARCHITECTURES)}."
        )


def read_config(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor]) -> Any:
    from transformers import AutoConfig

    architecture = metadata.get("general.architecture", "missing")
    if metadata.get("general.type", "model") != "model":
        raise ValueError(f"it holds no model: its general.type is {metadata['general.type']}")
    require_architecture(path, architecture)
    if "token_embd.weight" not in tensors:
        raise ValueError("it lacks the weight token_embd.weight")
    file = Metadata(metadata, tensors)
    options = ARCHITECTURES[architecture].options(file)
    file.refuse_unasked()
    return AutoConfig.for_model(**options)
