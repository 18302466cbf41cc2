"""GGUF, llama.cpp's format: one file with the config, the tokenizer and the weights."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints import outlines
from tokenloom.models.checkpoints.faults import warn_of_lost_head
from tokenloom.models.checkpoints.gguf.config import read_config
from tokenloom.models.checkpoints.gguf.file import log_widened, read_parts
from tokenloom.models.checkpoints.gguf.prediction import lacks_head, with_head
from tokenloom.models.checkpoints.gguf.tensors import rename_tensors
from tokenloom.models.checkpoints.gguf.tokenizer import read_end_tokens, read_tokenizer, with_start_token
from tokenloom.models.checkpoints.stored import ChatTemplates, reading
from tokenloom.tokenizer import Tokenizer

_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    **{name: name for name in ("penalty_last_n", "mirostat", "xtc_probability")},
}
_POOLINGS = {-1: None, 0: None, 1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}


class Gguf:
    def __init__(self, paths: Sequence[Path], find_head: Callable[[], Path | None]) -> None:
        """`find_head` gives the file with the model's head for multi-token prediction, if that is a file of its own."""
        self.paths, self._path = list(paths), paths[0]
        self._metadata, tensors = read_parts(paths)
        log_widened(self._path, tensors.values())
        with reading(self._path):
            self.config = read_config(self._path, self._metadata, tensors)
            self.tensors = rename_tensors(tensors, self._metadata, self.config)
            # An encoder's classifier ranks whatever the file says, as the converter does not always say so.
            self.pooling = None if "classifier.weight" in self.tensors else _pooling(self._metadata)
        if lacks_head(self._metadata) and not self.pooling:
            try:
                with outlines.dispensable(), reading(f"the mtp file beside {self._path}"):
                    if path := find_head():
                        self.config, self.tensors = with_head(path, self._metadata, tensors)
            except StartupError as error:
                warn_of_lost_head(error)

    def tokenizer(self) -> Tokenizer:
        with reading(f"the tokenizer in {self._path}"):
            return read_tokenizer(self._metadata, self.config.vocab_size)

    def chat_templates(self) -> ChatTemplates:
        keys = {use: f"tokenizer.chat_template.{use}" for use in self._metadata.get("tokenizer.chat_templates", ())}
        keys = {"default": "tokenizer.chat_template"} | keys
        # The converter copies a template's file, with any byte order mark.
        texts = {use: self._metadata.get(key, "").removeprefix("\ufeff") for use, key in keys.items()}
        with reading(f"the tokenizer in {self._path}"):
            texts |= {use: with_start_token(t, self._metadata) for use, t in texts.items() if t and use != "rerank"}
        return {use: (text, f"{keys[use]} in {self._path}") for use, text in texts.items() if text}

    def generation_config(self) -> dict[str, Any]:
        stated = {name: self._metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        # The file holds float32, in which 0.7 is 0.699999988.
        settings: dict[str, Any] = {
            name: round(value, 6) for name, value in stated.items() if isinstance(value, int | float)
        }
        if suppressed := self._metadata.get("tokenizer.ggml.suppress_tokens"):
            settings["suppress_tokens"] = suppressed
        with reading(f"the tokenizer in {self._path}"):
            return {**settings, "eos_token_id": read_end_tokens(self._metadata)}


def _pooling(metadata: Mapping[str, Any]) -> str | None:
    key = f"{metadata['general.architecture']}.pooling_type"
    if (stated := metadata.get(key, 0)) not in _POOLINGS:
        raise ValueError(f"it sets {key} to {stated}, which tokenloom does not read")
    return _POOLINGS[stated]
