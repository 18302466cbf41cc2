"""All that an entry depends on: the settings, the machine, the software and the checkpoint's files."""

import json
import os
import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from xxhash import xxh3_128, xxh3_128_hexdigest

from tokenloom.config import EngineConfig
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.models.checkpoints.source import Source, Stamp

# Every other setting is part of an entry's name, so a new one can at worst cost a slow start.
_WITHOUT_EFFECT = (
    *("device", "threads", "deterministic", "gpu_memory_fraction", "cache_tokens", "max_running", "max_waiting"),
    *("step_tokens", "prefix_cache", "speculation", "draft_model", "chat_format", "model_defaults", "truncate_inputs"),
    *("weight_cache", "weight_cache_dir", "weight_cache_gb", "media_host", "pin_threads"),
    *("prefix_cache_dir", "prefix_cache_gb"),
)
_LIBRARIES = ("gguf", "numpy", "safetensors", "tokenizers", "tokenloom", "torch", "transformers")
_COARSEST_CLOCK = 2 * 10**9  # nanoseconds, on FAT


def digest_of(config: EngineConfig, *, has_head: bool = False) -> str:
    """Of the settings and the processor. Entries that differ in these lie side by side.

    The settings for drafts count only for a model that `has_head` for multi-token prediction.
    """
    settings = {name: value for name, value in asdict(config).items() if name not in _WITHOUT_EFFECT}
    settings |= {"drafts_with_head": config.drafts_with_head} if has_head else {}
    place = os.path.exists(config.model) and os.path.realpath(config.model)
    return xxh3_128_hexdigest(json.dumps([settings, place, _processor()], default=os.fspath).encode())


def _processor() -> list[str]:
    """Beside our kernels, numpy and torch choose code by it, and they compute the rotary tables."""
    described = [platform.machine(), *instruction_sets()]
    if sys.platform == "linux" and os.path.exists(path := "/proc/cpuinfo"):
        with open(path) as lines:
            described += sorted(next((line for line in lines if line.startswith(("flags", "Features"))), "").split())
    return described


def software() -> str:
    """A digest of this package's code, the built kernels among it, and of the versions that read a checkpoint."""
    hasher, package = xxh3_128(repr([*map(version, _LIBRARIES)]).encode()), Path(__file__).parents[2]
    for folder, folders, files in os.walk(package):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(filter(re.compile(r".*\.(py|so)$").match, files)):
            with open(f"{folder}/{name}", "rb") as file:
                hasher.update(name.encode() + file.read())
    return hasher.hexdigest()


def record(sources: Sequence[Source], began: int) -> list[Any] | None:
    """What a load that `began` at this time.time_ns() has looked at. None if a change to it might not show."""
    for stamp in (stamp for source in sources for stamp in source.stamps.values() if stamp):
        may_hide_a_change = stamp.changed % 10**9 == 0 and stamp.changed > began - _COARSEST_CLOCK
        if may_hide_a_change or not _is_unchanged(stamp):
            return None
    return [
        [
            each.name,
            each.revision,
            each.is_pinned,
            {k: v and list(v) for k, v in each.stamps.items()},
            each.listed,
            each.listed_gguf,
        ]
        for each in sources
    ]


def is_current(recorded: list[Any]) -> bool:
    """Whether a load would find the same files now. As a load does, it asks the Hub for the latest commit."""
    for name, revision, was_pinned, saved, listed, listed_gguf in recorded:
        source, stamps = Source(name, revision), {file: each and Stamp(*each) for file, each in saved.items()}
        if was_pinned and (first := next((file for file, stamp in stamps.items() if stamp), None)):
            if not (_finds(source, first, stamps[first]) and all(map(_is_unchanged, filter(None, stamps.values())))):
                return False
            source.recall({file: stamp and Path(stamp.path) for file, stamp in stamps.items()}, listed)
        if not all(_finds(source, *each) for each in stamps.items()) or (listed and source.listing() != listed):
            return False
        if listed_gguf is not None and source.gguf_files() != listed_gguf:
            return False
    return True


def _finds(source: Source, file: str, stamp: Stamp | None) -> bool:
    source.file(file)
    return source.stamps[file] == stamp


def _is_unchanged(stamp: Stamp) -> bool:
    return os.path.exists(stamp.path) and Stamp.of(Path(stamp.path)) == stamp
