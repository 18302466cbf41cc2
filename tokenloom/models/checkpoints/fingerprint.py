"""Telling one model's files from another's, wherever they lie. Outputs of `batch` store these digests."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from tokenloom.models.checkpoints.checkpoint import Checkpoint

_SETTINGS = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_POOLING = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json")
_PIECES, _PIECE = 1024, 16_384  # bytes


def fingerprints(checkpoint: Checkpoint) -> tuple[str, dict[str, str]]:
    """That of the model, and that of each adapter of --lora, by name."""
    names = _SETTINGS + _POOLING if checkpoint.file("modules.json") else _SETTINGS
    adapters = checkpoint.adapter_files()
    own = adapters[0] if checkpoint.default_adapter else []
    model = digest([*checkpoint.format.paths, *filter(None, map(checkpoint.file, names)), *own])
    return model, {name: digest(adapters[number - 1]) for name, number in checkpoint.adapter_numbers.items()}


def digest(paths: Iterable[Path]) -> str:
    """Of a file over 16 MiB, only evenly spaced pieces are read. Training changes whole tensors, so they show it."""
    hasher = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        hasher.update(b"%d:" % size)
        with path.open("rb") as file:
            for start in range(0, size, max(_PIECE, size // _PIECES)):
                file.seek(start)
                hasher.update(file.read(_PIECE))
    return hasher.hexdigest()[:16]
