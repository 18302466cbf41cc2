"""Taking a model from its entry, or loading it and leaving an entry for the next start."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.host import free_memory, return_freed_memory, usable_cores
from tokenloom.kernels.cpu import CpuKernels
from tokenloom.models.checkpoints.faults import one_line
from tokenloom.models.checkpoints.source import noting_sources
from tokenloom.models.model import LoadedModel
from tokenloom.models.prepared import validity
from tokenloom.models.prepared.codec import Decoding, Encoding
from tokenloom.models.prepared.entry import Entry, Layout
from tokenloom.models.prepared.folder import Folder
from tokenloom.tokenizer.vocabulary import PieceTable

logger = logging.getLogger(__name__)

_SOFTWARE = validity.software()  # now, since an upgrade may replace the files of a process that is running
_OF_THE_MOMENT = ("source", "progress")  # modules whose messages are about one load, and not about the model


class WeightCache:
    """The cache as one model and its settings see it."""

    def __init__(self, config: EngineConfig) -> None:
        self._folder = Folder(config)
        self._path = self._folder.entry(config.model, validity.digest_of(config))
        self._threads = config.threads or usable_cores()

    def open(self, load: Callable[[], LoadedModel]) -> LoadedModel:
        if found := self.find():
            return found
        began = time.time_ns()
        with noting_sources() as sources, _noting_messages() as notices:
            loaded = load()
        if loaded.has_own_code or not isinstance(loaded.model.kernels, CpuKernels):
            return loaded
        files = validity.record(sources, began)
        if files is None or validity.software() != _SOFTWARE:
            logger.info("The prepared weights are not kept, as the model's files or tokenloom's have just changed.")
            return loaded
        loaded = replace(loaded, piece_table=PieceTable.of(loaded.tokenizer))
        if not self._write(loaded, {"software": _SOFTWARE, "files": files, "notices": notices}):
            return loaded
        # Serve from the entry, as later starts will. The page cache holds it now, so the first copy is one too many.
        del loaded
        return_freed_memory()
        found, _ = self._read(logger.log, files)
        return found or load()

    def find(self, *, quietly: bool = False) -> LoadedModel | None:
        """It never raises. `quietly` leaves it to a later `open` to say why there is none."""
        found, notices = self._read((lambda *_: None) if quietly else logger.log)
        if found:
            logger.info("Took the prepared weights from %s", self._path)
        for name, level, message in notices:
            logging.getLogger(name).log(level, "%s", message)
        return found

    def _read(self, log: Callable[..., None], current_files: Any = None) -> tuple[Any, list[Any]]:
        again = "Preparing the weights again, as %s."
        try:
            with self._folder.reading(self._path) as file:
                entry = Entry(file)
                content = entry.content
                if content["software"] != _SOFTWARE:
                    log(logging.INFO, again, "tokenloom or one of its libraries has changed")
                elif content["files"] != current_files and not validity.is_current(content["files"]):
                    log(logging.INFO, again, "the model's files have changed")
                elif entry.size <= free_memory():  # otherwise a load says what is lacking
                    decoding = Decoding(entry.arrays(self._threads), self._threads)
                    return decoding.value(content["model"]), content["notices"]
        except (FileNotFoundError, NotADirectoryError, StartupError):
            pass  # there is no entry, or the model's own files are at fault, which a load will say
        except Exception as error:
            log(logging.WARNING, again, f"{self._path} cannot be used: {_cause(error)}")
        return None, []

    def _write(self, loaded: LoadedModel, content: dict[str, Any]) -> bool:
        from tokenloom.models.checkpoints.progress import Progress

        try:
            encoding = Encoding()
            model, layout = encoding.node(loaded), Layout(encoding.arrays)
            with (
                self._folder.writing(self._path, layout.size) as file,
                Progress(desc="Saving weights", total=layout.size) as progress,
            ):
                layout.write(file, content | {"model": model}, progress.update)
        except (OSError, TypeError) as error:
            notice = "Cannot keep the prepared weights in %s, so the next start is as slow: %s."
            logger.warning(notice, self._folder.path, _cause(error))
            return False
        logger.info("Saved the prepared weights (%.2f GB) as %s", layout.size / 1e9, self._path)
        return True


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
