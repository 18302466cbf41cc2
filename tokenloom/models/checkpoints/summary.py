"""Summing up a checkpoint's files, for the lists of models."""

from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.gguf import Gguf
from tokenloom.models.model import Summary
from tokenloom.models.pooling.pipeline import Pipeline


def summarize(checkpoint: Checkpoint, pipeline: Pipeline | None, digest: str, prediction_head: bool) -> Summary:
    paths = {*checkpoint.format.paths, *(stored.path for stored in checkpoint.format.tensors.values())}
    files = [path.stat() for path in paths]
    file_bytes = sum(each.st_size for each in files)
    parameters = sum(stored.count for stored in checkpoint.format.tensors.values())
    stored = "" if checkpoint.is_quantized() else str(checkpoint.dtype()).removeprefix("torch.")
    return Summary(
        family=checkpoint.config.model_type,
        parameters=parameters,
        width=pipeline.dimensions if pipeline else getattr(checkpoint.config.get_text_config(), "hidden_size", None),
        format="gguf" if isinstance(checkpoint.format, Gguf) else "safetensors",
        precision=stored or f"{8 * file_bytes / parameters:.1f} bits",
        file_bytes=file_bytes,
        modified=max(each.st_mtime for each in files),
        digest=digest,
        prediction_head=prediction_head,
    )
