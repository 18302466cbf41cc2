"""OLMo 2 and 3, which share an architecture's name."""

from tokenloom.models.checkpoints.gguf.conversion import Conversion
from tokenloom.models.checkpoints.gguf.metadata import Metadata, Options, common, layer_types, with_local_rotary


def _olmo(file: Metadata) -> Options:
    if not (window := file.get("attention.sliding_window", 0)):
        return common(file, "olmo2")
    options = with_local_rotary(file, common(file, "olmo3"), theta=file.get("rope.freq_base", 10_000.0))
    return options | {"sliding_window": window, "layer_types": layer_types(file, 4)}


OLMO2 = Conversion(_olmo)
