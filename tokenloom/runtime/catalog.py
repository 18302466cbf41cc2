"""From what the operator names (models, a file of them, a folder of them) to the models on offer."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenloom.config import EngineConfig, ServerConfig, flag
from tokenloom.errors import StartupError
from tokenloom.runtime.models_file import place, read_models_file
from tokenloom.runtime.offer import Offer

logger = logging.getLogger(__name__)

_DEPTH = 3  # of folders, which is enough for PUBLISHER/REPOSITORY/TYPE/FILE
_NO_MODEL = re.compile(r"(?i)mmproj|imatrix|^mtp-|-(?!00001)\d{5}-of-\d{5}\.gguf$")  # companions, and later parts
_SUFFIX = re.compile(r"(?i)(-00001-of-\d{5})?\.gguf$")
# Flags that only some models fit: those that generate, and those whose survey does not refuse them.
_TO_GENERATE = ("attention", "chat_format", "chat_template", "draft_model")
_IF_TAKEN = ("context_length", "draft_model", "kv_dtype", "quantize")
_DEFAULTS = EngineConfig()


@dataclass
class _Entry:
    offer: Offer
    table: dict[str, Any] = field(default_factory=dict)  # its own settings, if the models file names it


def models_in_environment() -> list[str]:
    """TOKENLOOM_MODEL may name several, between commas. A path may have a comma of its own."""
    text = os.environ.get("TOKENLOOM_MODEL", "").strip()
    names = [text] if "," not in text or os.path.exists(text) else text.split(",")
    return [name.strip() for name in names if name.strip()]


class Catalog:
    """`flags` are for all models that they fit. With nothing named, their own `model` is offered."""

    def __init__(self, flags: EngineConfig, server: ServerConfig, models: Sequence[str] = ()) -> None:
        self._flags, self._file = flags, Path(server.models_file or "").expanduser()
        if not (models or server.models_file or server.models_dir):
            models = [flags.model]
        self._entries = [_Entry(Offer(model, replace(flags, model=model))) for model in models]
        if server.models_file:
            self._entries += [self._from_table(*each) for each in read_models_file(self._file).items()]
        if server.models_dir:
            named = {Path(entry.offer.config.model).resolve() for entry in self._entries}
            for name, path in _models_in(Path(server.models_dir).expanduser()).items():
                if path.resolve() not in named:  # so that a table can give settings to one of the folder's models
                    self._entries.append(_Entry(Offer(name, replace(flags, model=str(path)))))
        self.offers = [entry.offer for entry in self._entries]
        if len(self.offers) == 1:
            self.offers[0].name = server.served_model_name or self.offers[0].name
            return
        if server.served_model_name:
            raise StartupError("--served-model-name is for one model. To name several, use --models-file.")
        if flags.mmproj not in (None, "none"):
            raise StartupError("--mmproj is for one model. Give it as mmproj in that model's table of --models-file.")
        for entry in self._entries:
            if "lora" not in entry.table:
                entry.offer.config = replace(entry.offer.config, lora=())  # until it is known whose they are
        self._refuse_equal_names()

    def examine(self) -> None:
        """Survey each of several models, which downloads what is missing, and leave out the flags that it does not fit.

        A mistake of the operator's stops the start. A model whose files on disk are at fault only gets that `fault`.
        """
        if len(self._entries) == 1 and not self._entries[0].table:
            return
        for entry in self._entries:
            try:
                self._fit(entry)
            except StartupError as error:
                key = _blamed(error)
                if len(self._entries) == 1 or key or not _is_model(Path(entry.offer.config.model)):
                    raise self._explained(entry, error) from error
                entry.offer.fault = str(error)
        if len(self._entries) > 1:
            self._assign_adapters()
            self._refuse_equal_names()

    def _from_table(self, name: str, table: dict[str, Any]) -> _Entry:
        entry = _Entry(Offer(name, self._flags), table)
        if not (name and name == name.strip() and name.isprintable()):
            raise StartupError(f"{place(self._file, name)}: a name is printable text, with no space at either end.")
        try:
            unwanted: dict[str, Any] = {"draft_model": None} if table.get("speculation") is False else {}
            entry.offer.config = replace(self._flags, **unwanted | table)
        except StartupError as error:
            raise self._explained(entry, error) from None
        return entry

    def _fit(self, entry: _Entry) -> None:
        offer = entry.offer

        def leave_out(name: str, reason: object) -> None:
            offer.config, offer.surveyed = replace(offer.config, **{name: getattr(_DEFAULTS, name)}), None
            logger.info("%s does not apply to %s: %s", flag(name), offer.name, reason)

        def is_shared(name: str | None) -> bool:
            given = name and getattr(offer.config, name) != getattr(_DEFAULTS, name)
            return bool(given and name not in entry.table and len(self._entries) > 1)

        if is_shared("draft_model") and offer.config.draft_model == offer.config.model:
            leave_out("draft_model", "it is that model.")
        _base_names(offer.config.lora)
        while not offer.surveyed:
            try:
                offer.survey()
            except StartupError as error:
                name = _blamed(error)
                if not (name and name in _IF_TAKEN and str(error).startswith("--") and is_shared(name)):
                    raise
                leave_out(name, error)
            for name in filter(is_shared, _TO_GENERATE if offer.task not in (None, "generate") else ()):
                leave_out(name, "it generates no text.")
        _check_chat(offer.config)

    def _assign_adapters(self) -> None:
        """An adapter's name leads to one model, and shapes cannot tell two models of one family apart."""
        takers = [entry for entry in self._entries if entry.offer.task and "lora" not in entry.table]
        generators = [entry for entry in takers if entry.offer.task == "generate"]
        for setting, (name, base) in zip(self._flags.lora, _base_names(self._flags.lora).items(), strict=True):
            fitting = [entry for entry in takers if Path(entry.offer.config.model).resolve() == Path(base).resolve()]
            fitting = fitting or generators
            if len(fitting) != 1:
                raise StartupError(f"--lora {name}: say which model it is for, as lora in a table of --models-file.")
            offer = fitting[0].offer
            offer.config, offer.surveyed = replace(offer.config, lora=(*offer.config.lora, setting)), None
            offer.survey()

    def _refuse_equal_names(self) -> None:
        seen: set[str] = set()
        for entry in self._entries:
            for at, name in enumerate([entry.offer.name, *entry.offer.adapters]):
                if name in seen:
                    where = f"{place(self._file, entry.offer.name, 'lora' if at else '')}: " if entry.table else ""
                    raise StartupError(f"{where}Two models or adapters are named {name!r}. Each needs its own name.")
                seen.add(name)

    def _explained(self, entry: _Entry, error: StartupError) -> StartupError:
        """Say where the setting at fault was given."""
        key = _blamed(error)
        if not entry.table or (key and key not in entry.table):
            return StartupError(f"{entry.offer.name}: {error}") if key else error
        key = key or "model"
        problem = str(error).removeprefix(flag(key)).lstrip(": ")
        return StartupError(f"{place(self._file, entry.offer.name, key)}: {problem}")


def _blamed(error: StartupError) -> str | None:
    """The setting at fault. Such errors start with its flag, where others may end in one as the way out."""
    found = re.match(r"(?:Cannot use |The model of )?--([a-z-]+)", str(error))
    name = found[1].replace("-", "_") if found else ""
    return name if hasattr(_DEFAULTS, name) else None


def _base_names(lora: Sequence[str]) -> dict[str, str]:
    """Open the adapters, and return by their names the models that they were trained on."""
    if not lora:
        return {}
    from tokenloom.models.checkpoints.adapters import named_adapters

    try:
        return {name: each.config.get("base_model_name_or_path") or "?" for name, each in named_adapters(lora).items()}
    except StartupError as error:
        raise StartupError(f"--lora {str(error).removeprefix('--lora ')}") from error


def _check_chat(config: EngineConfig) -> None:
    from tokenloom.chat.formats import named_format

    named_format(config.chat_format)
    if config.chat_template and not Path(config.chat_template).is_file():
        raise StartupError(f"--chat-template {config.chat_template}: there is no such file.")


def _is_model(path: Path) -> bool:
    return path.is_file() or any((path / name).is_file() for name in ("config.json", "adapter_config.json"))


def _models_in(folder: Path) -> dict[str, Path]:
    """By their paths within the folder, where a GGUF file's has no suffix unless that would leave two alike."""
    try:
        if folder.is_dir() and _is_model(folder):
            raise StartupError(f"--models-dir {folder} is itself a model. Give it with no flag, or give its parent.")
        paths = {path.relative_to(folder).as_posix(): path.absolute() for path in _walk(folder, _DEPTH)}
    except OSError as error:
        raise StartupError(f"--models-dir {folder}: {error.strerror}.") from None
    if not paths:
        raise StartupError(f"--models-dir {folder} holds no folder with a config.json, and no .gguf file.")
    short = {name: _SUFFIX.sub("", name) for name in paths}
    names = list(short.values())
    return {short[name] if names.count(short[name]) == 1 else name: path for name, path in paths.items()}


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or not path.name.isprintable():
            continue
        try:
            if not path.is_dir():
                if path.suffix.lower() == ".gguf" and path.is_file() and not _NO_MODEL.search(path.name):
                    yield path
            elif _is_model(path):
                yield path
            elif depth:
                yield from _walk(path, depth - 1)
        except PermissionError:  # as a disk's lost+found
            logger.warning("%s cannot be read, so no model in it is offered.", path)
