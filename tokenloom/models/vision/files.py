"""Where an encoder's config and weights lie: among the checkpoint's own, or in an mmproj file beside a GGUF file."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import LowRank, Weight
from tokenloom.models.checkpoints.adapters import common_name
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.fingerprint import digest
from tokenloom.models.checkpoints.naming import find_mmproj
from tokenloom.models.checkpoints.pretrained import Pretrained
from tokenloom.models.checkpoints.stored import FLOATS, StoredTensor, check_finite, dense, reading


@dataclass
class EncoderFiles:
    """A `TensorSource`, whose names have none of the prefixes that differ between versions of transformers."""

    name: str
    config: Any  # of the whole model, in transformers' words
    settings: Mapping[str, Any]  # of the image processor
    tensors: Mapping[str, StoredTensor]
    identity: str = ""  # of weights that the model's own identity does not cover
    adapters: Callable[[str], dict[int, LowRank]] = lambda name: {}
    read: set[str] = field(default_factory=set)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def weight(self, name: str) -> Weight:
        if (stored := self.tensors.get(name)) is None:
            raise StartupError(f"{self.name} lacks the weight {name}.")
        self.read.add(name)
        with reading(f"the weight {name} of {stored.path}"):
            if stored.dtype not in (*FLOATS, None):
                raise ValueError(f"it is {stored.dtype}, and no quantization config gives its scales")
            weight = stored.read()
            if isinstance(weight, Tensor) and weight.numel() > 1:  # a bound may be infinite
                check_finite(weight)
        return weight

    def tensor(self, name: str) -> Tensor:
        return dense(self.weight(name))

    def ignore(self, pattern: str) -> None:
        self.read.update(name for name in self.tensors if re.search(pattern, name))

    def refuse_unread(self, pattern: str) -> None:
        if left := sorted(name for name in self.tensors.keys() - self.read if re.search(pattern, name)):
            raise StartupError(f"{self.name} holds {left[0]}, which its encoder of pictures has no place for.")


def encoder_files(checkpoint: Checkpoint, mmproj: str | None) -> EncoderFiles | None:
    """None if there are none."""
    if not isinstance(checkpoint.format, Pretrained):
        from tokenloom.models.checkpoints.gguf.mmproj import may_see, read_mmproj

        wanted = mmproj or may_see(checkpoint.config)
        if not wanted or not (path := find_mmproj(checkpoint.source, checkpoint.format.paths[0], mmproj)):
            return None
        return EncoderFiles(str(path), *read_mmproj(path, checkpoint.config), identity=digest([path]))
    if mmproj:
        raise StartupError(f"it is for a GGUF file, and {checkpoint.name} is not one.")
    if getattr(checkpoint.config, "vision_config", None) is None:
        return None
    stated = checkpoint.json("processor_config.json").get("image_processor")
    if not (stated := stated or checkpoint.json("preprocessor_config.json")):
        return None
    settings = {name: value for name, value in stated.items() if value is not None}
    tensors = {common_name(name): stored for name, stored in checkpoint.tensors.items()}
    return EncoderFiles(checkpoint.name, checkpoint.config, settings, tensors, adapters=checkpoint.adapters)
