"""A head for multi-token prediction in a file of its own, as llama.cpp's converter writes it with --mtp."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenloom.models.checkpoints.gguf.architectures import ARCHITECTURES
from tokenloom.models.checkpoints.gguf.config import read_config
from tokenloom.models.checkpoints.gguf.conversion import Tensors
from tokenloom.models.checkpoints.gguf.file import GgufTensor, read_parts
from tokenloom.models.checkpoints.gguf.metadata import Metadata
from tokenloom.models.checkpoints.gguf.tensors import rename_tensors
from tokenloom.models.checkpoints.stored import reading


def lacks_head(metadata: Mapping[str, Any]) -> bool:
    """Whether the model's family drafts with a head, and its own file has none."""
    predicts = ARCHITECTURES[metadata["general.architecture"]].predicts
    return predicts and not Metadata(metadata, {}).get("nextn_predict_layers", 0)


def with_head(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor]) -> tuple[Any, Tensors]:
    """The config and the tensors of one file that held both. The head's copies of the model's tensors are left out."""
    own_metadata, own_tensors = read_parts([path])
    model, head = Metadata(metadata, tensors), Metadata(own_metadata, own_tensors)
    with reading(path):
        first, count = f"blk.{model.layers}.", f"{model.prefix}block_count"
        layer = {name: tensor for name, tensor in own_tensors.items() if name.startswith(first)}
        if head.prefix != model.prefix or head.layers != model.layers or not layer:
            raise ValueError("it holds no head for a model of this family and depth")
        joined = {**metadata, count: model.layers + 1, f"{model.prefix}nextn_predict_layers": 1}
        config = read_config(path, joined, {**tensors, **layer})
        return config, rename_tensors({**tensors, **layer}, joined, config)
