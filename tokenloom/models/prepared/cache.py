"""Taking a model from its entry, or loading it and leaving an entry for the next start."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.host import free_memory, return_freed_memory, usable_cores
from tokenloom.kernels.cpu import CpuKernels
from tokenloom.models.checkpoints.faults import one_line
from tokenloom.models.checkpoints.source import Source, noting_sources
from tokenloom.models.model import LoadedModel, Summary
from tokenloom.models.prepared import validity
from tokenloom.models.prepared.codec import Decoding, Encoding
from tokenloom.models.prepared.entry import Entry, Layout
from tokenloom.models.prepared.folder import Folder
from tokenloom.models.survey import Survey
from tokenloom.tokenizer.vocabulary import PieceTable

logger = logging.getLogger(__name__)

_SOFTWARE = validity.software()  # now, since an upgrade may replace the files of a process that is running
_OF_THE_MOMENT = ("source", "progress")  # modules whose messages are about one load, and not about the model


class _Place:
    """Where one thing is kept for one model and its settings."""

    def __init__(self, config: EngineConfig, suffix: str) -> None:
        self._folder = Folder(config)
        digests = {has_head: validity.digest_of(config, has_head=has_head) for has_head in (False, True)}
        self._paths = {has_head: self._folder.entry(config.model, each, suffix) for has_head, each in digests.items()}
        self._path = self._paths[os.path.exists(self._paths[True])]
        self._threads, self._pin = config.threads or usable_cores(), config.pin_threads

    def _read(self, *, quietly: bool = False, current_files: Any = None) -> Any:
        """None if there is nothing, or nothing that can be used. The log then says why, unless `quietly`."""
        level, cause = logging.INFO, ""
        try:
            with self._folder.reading(self._path) as file:
                entry = Entry(file)
                content = entry.content
                if content["software"] != _SOFTWARE:
                    cause = "tokenloom or one of its libraries has changed"
                elif content["files"] != current_files and not validity.is_current(content["files"]):
                    cause = "the model's files have changed"
                elif entry.size <= free_memory():  # otherwise a load says what is lacking
                    self._folder.renew(self._path)
                    return Decoding(entry.arrays(self._threads), self._threads, self._pin).value(content["value"])
        except (FileNotFoundError, NotADirectoryError, StartupError):
            pass  # there is no entry, or the model's own files are at fault, which a load will say
        except Exception as error:
            level, cause = logging.WARNING, f"{self._path} cannot be used: {_cause(error)}"
        if cause and not quietly:
            logger.log(level, "Preparing the weights again, as %s.", cause)
        return None

    def _write(self, value: object, summary: Summary | None, sources: list[Source], began: int) -> list[Any]:
        """`value` was made from `sources`, from the time `began` on. Returns the record of their files."""
        from tokenloom.models.checkpoints.progress import Progress

        files = validity.record(sources, began)
        if files is None or validity.software() != _SOFTWARE:
            raise OSError("the model's files or tokenloom's have only just changed")
        has_head = bool(summary and summary.prediction_head)
        self._path = self._paths[has_head]
        with suppress(OSError):  # it is of earlier files, which had a head or lacked one
            self._paths[not has_head].unlink()
        encoding = Encoding()
        content = {"software": _SOFTWARE, "files": files, "value": encoding.node(value)}
        layout = Layout(encoding.arrays, content)
        with (
            self._folder.writing(self._path, layout.most_bytes) as file,
            Progress(desc="Saving weights", total=layout.size) as progress,
        ):
            layout.write(file, progress.update)
        return files


class WeightCache(_Place):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config, "weights")

    def open(self, load: Callable[[], LoadedModel]) -> LoadedModel:
        if found := self.find():
            return found
        began = time.time_ns()
        with noting_sources() as sources, _noting_messages() as notices:
            loaded = load()
        if loaded.has_own_code or not isinstance(loaded.model.kernels, CpuKernels):
            return loaded
        loaded = replace(loaded, piece_table=PieceTable.of(loaded.tokenizer))
        try:
            files = self._write((loaded, list(dict.fromkeys(notices))), loaded.summary, sources, began)
        except (OSError, TypeError) as error:
            notice = "Cannot keep the prepared weights in %s, so the next start is as slow: %s."
            logger.warning(notice, self._folder.path, _cause(error))
            return loaded
        logger.info("Saved the prepared weights as %s", self._path)
        # Serve from the entry, as later starts will. The page cache holds it now, so the first copy is one too many.
        del loaded
        return_freed_memory()
        kept: tuple[LoadedModel, Any] | None = self._read(current_files=files)
        return kept[0] if kept else load()

    def find(self, *, quietly: bool = False) -> LoadedModel | None:
        kept: tuple[LoadedModel, Any] | None = self._read(quietly=quietly)
        if not kept:
            return None
        logger.info("Took the prepared weights from %s", self._path)
        for name, level, message in kept[1]:
            logging.getLogger(name).log(level, "%s", message)
        return kept[0]


class SurveyCache(_Place):
    """It logs nothing: whatever keeps a survey out of the cache will be said of the weights."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config, "survey")
        self._insists = config.deterministic

    def open(self, survey: Callable[[], Survey]) -> Survey:
        found: Survey | None = self._read(quietly=True)
        if found and not (self._insists and found.backend == "fallback"):  # which a new survey refuses
            return found
        began = time.time_ns()
        with noting_sources() as sources:
            found = survey()
        if not found.has_own_code:
            with suppress(OSError):
                self._write(found, found.summary, sources, began)
        return found


def _cause(error: Exception) -> str:
    text = getattr(error, "strerror", None) or one_line(error)
    return text[0].lower() + text[1:].rstrip(".")


@contextmanager
def _noting_messages() -> Iterator[list[tuple[str, int, str]]]:
    """What this thread logs about the model, which a later start must say too."""
    notices: list[tuple[str, int, str]] = []
    thread = threading.get_ident()

    class Noting(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread and record.module not in _OF_THE_MOMENT:
                notices.append((record.name, record.levelno, record.getMessage()))

    ours, handlers = logging.getLogger("tokenloom"), list[logging.Handler]([Noting(logging.INFO)])
    if logging.lastResort and not ours.hasHandlers():  # it shows warnings only where there is no handler at all
        handlers.append(logging.lastResort)
    for handler in handlers:
        ours.addHandler(handler)
    try:
        yield notices
    finally:
        for handler in handlers:
            ours.removeHandler(handler)
