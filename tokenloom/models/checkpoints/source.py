"""Where a model's files lie: in a folder, or in a repository on the Hub."""

import json
import logging
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import huggingface_hub as hub  # its parts are imported on first use, and a folder needs none

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints import outlines
from tokenloom.models.checkpoints.faults import one_line, reading

logger = logging.getLogger(__name__)

# Nearly every repository has these, and a model would load without them and then answer wrongly.
_EXPECTED = ("config.json", "generation_config.json", "tokenizer_config.json")
# GGUF files that go with a model's: its encoder of pictures, and its head for multi-token prediction.
MMPROJ, PREDICTION_FILE = re.compile(r"(?i)mmproj"), re.compile(r"(?i)(^|/)mtp-[^/]*$")

_opened: ContextVar[tuple[list["Source"], ...]] = ContextVar("opened", default=())
_earlier: ContextVar[dict[tuple[str, str | None], "Source"] | None] = ContextVar("earlier", default=None)
_checks: ContextVar[list[Callable[[], None]] | None] = ContextVar("checks", default=None)


class Stamp(NamedTuple):
    """It differs once a file is written to or replaced, even by a copy that keeps the time of modification."""

    path: str  # in the Hub's cache, it holds the commit
    target: str
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(str(path.absolute()), str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@contextmanager
def noting_sources() -> Iterator[list["Source"]]:
    """Gather every Source that is made in the block."""
    sources: list[Source] = []
    token = _opened.set((*_opened.get(), sources))
    try:
        yield sources
    finally:
        _opened.reset(token)


@contextmanager
def remembering(repositories: dict[tuple[str, str | None], "Source"]) -> Iterator[None]:
    """In such blocks the Hub is asked each thing once, so a later load reads the same commit and downloads nothing."""
    token = _earlier.set(repositories)
    try:
        yield
    finally:
        _earlier.reset(token)


@contextmanager
def before_weights(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` once, before the first file of weights that the block downloads. It runs outside all such blocks."""
    token = _checks.set([check])
    try:
        yield
    finally:
        _checks.reset(token)


class Source:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self._folder = Path(name) if Path(name).is_dir() else None
        repositories = _earlier.get()
        earlier = repositories.get((name, revision)) if repositories else None
        # A folder that has gone, such as models/mine, may well be somebody's repository on the Hub.
        if not self._folder and (Path(name).is_absolute() or name.startswith(".") or (earlier and earlier._folder)):
            raise StartupError(f"Cannot load {name}: there is no such folder.")
        self._found: dict[str, Path | None] = {}
        self._known_listing: list[str] | None = None
        self._outage: BaseException | None = None
        self._fetched = False  # a file has just been downloaded, so the cache may hold only part of the model
        self.stamps: dict[str, Stamp | None] = {}  # of each file that was asked for, from before it was read
        self.listed: list[str] | None = None  # if the listing was asked for
        self.listed_gguf: list[str] | None = None  # if a folder's GGUF files were
        self.is_pinned = not self._folder  # every answer was the Hub's, and so holds for as long as the commit does
        for sources in _opened.get():
            sources.append(self)
        self._is_repeat = False
        if earlier and not self._folder:
            self._found, self._outage, self.is_pinned = earlier._found, earlier._outage, earlier.is_pinned
            self._known_listing, self._is_repeat = earlier._known_listing, bool(earlier._found)
        if repositories is not None:
            repositories[name, revision] = self

    def file(self, name: str, *, expected: bool = False) -> Path | None:
        """The file, downloaded if need be, or None if there is none. In an outage, an `expected` one is an error."""
        path = None
        try:
            return (path := self._file(name, expected))
        finally:  # after an error too, since a load may go on without the file, and a later one may get it
            if name not in self.stamps:
                self.stamps[name] = Stamp.of(path) if path else None

    def dispensable_file(self, name: str) -> Path | None:
        """As `file`, but a failure does not keep the Hub from being asked for files that matter more."""
        outage = self._outage
        try:
            return self.file(name)
        finally:
            self._outage = outage

    def _file(self, name: str, expected: bool) -> Path | None:
        if self._folder:
            return path if (path := self._folder / name).is_file() else None
        if name not in self._found:
            find = self._weights if outlines.holds_weights(name) else self._download
            self._found[name] = find(name, expected or name in _EXPECTED)
        return self._found[name]

    def recall(self, found: dict[str, Path | None], listing: list[str] | None) -> None:
        """Take over what the Hub once said of the commit that it has just named again."""
        self._found |= found
        self._known_listing = self._known_listing or listing

    def text(self, name: str) -> str:
        if (path := self.file(name)) is None:
            raise self.lacks(name)
        with reading(f"{name} of {self.name}"):
            return path.read_text(encoding="utf-8-sig")

    def json(self, name: str) -> dict[str, Any]:
        """The object that a file holds, which is empty if there is no such file."""
        try:
            content = json.loads(self.text(name)) if self.file(name) else {}
        except ValueError as error:
            raise StartupError(f"{name} of {self.name} is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{name} of {self.name} must hold a JSON object.")
        return content

    @contextmanager
    def plain_copy(self, names: Iterable[str]) -> Iterator[str]:
        """A folder of these files for transformers, which would take a byte order mark for text."""
        with TemporaryDirectory() as folder:
            for name in names:
                if path := self.file(name):
                    Path(folder, name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            yield folder

    def listing(self) -> list[str]:
        """The names of all files. When the Hub cannot be reached, those that are cached."""
        self.listed = self._known_listing = self._known_listing or self._listing()
        return self.listed

    def gguf_files(self) -> list[str]:
        """Those of a repository, or those that lie right in a folder, which may be as large as a user's home."""
        if self._folder is None:
            return [name for name in self.listed or self.listing() if name.endswith(".gguf")]
        names = sorted(path.name for path in self._folder.glob("*.gguf"))
        # They matter only beside a part of a model. Otherwise each new model would make the others' entries stale.
        self.listed_gguf = names if any(MMPROJ.search(name) or PREDICTION_FILE.search(name) for name in names) else []
        return self.listed_gguf

    def _listing(self) -> list[str]:
        folder = self._folder
        if folder is None:
            try:
                if self._outage:
                    raise OSError(one_line(self._outage))
                return hub.list_repo_files(self.name, revision=self.revision)
            except Exception as error:  # the HTTP client's exceptions differ between versions of huggingface_hub
                from huggingface_hub.errors import HFValidationError

                self.is_pinned = False
                try:
                    folder = Path(
                        hub.snapshot_download(
                            self.name, revision=self.revision, local_files_only=True, allow_patterns=[]
                        )
                    )
                except (OSError, HFValidationError):
                    raise self._unavailable(error) from error
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

    def lacks(self, what: str) -> StartupError:
        """The error for a file that is needed and was not found, which during an outage may well exist."""
        return self._unavailable(self._outage, what) if self._outage else StartupError(f"{self.name} lacks {what}.")

    @property
    def options(self) -> dict[str, Any]:
        """For the Hub's clients. Each request to a Hub that is down is retried for long, so it is asked only once."""
        if self._is_repeat and (commit := self._commit()):
            return {"revision": commit, "local_files_only": True}
        return {"revision": self.revision, "local_files_only": self._outage is not None}

    def _commit(self) -> str | None:
        """The Hub's cache keeps each file under a folder of this name."""
        return next((path.parents[name.count("/")].name for name, path in self._found.items() if path), None)

    def _weights(self, name: str, expected: bool) -> Path | None:
        from huggingface_hub.errors import HFValidationError

        try:
            cached = hub.try_to_load_from_cache(self.name, name, revision=self.revision)
        except HFValidationError as error:
            raise self._unavailable(error, name) from error
        is_remote = cached is None and not (self._outage or hub.is_offline_mode())
        if stand_ins := outlines.current.get():
            if is_remote:
                return stand_ins.file(self.name, name, lambda each: partial(self._fetch, each))
            return Path(cached) if isinstance(cached, str) else None
        if is_remote and (checks := _checks.get()) and self._exists(name):
            Context().run(checks.pop())
        return self._download(name, expected)

    def _exists(self, name: str) -> bool:
        try:
            return self._fetch(name, 0, 1) is not None
        except Exception:  # the download that follows says what is wrong
            return False

    def _fetch(self, name: str, start: int, length: int) -> tuple[bytes, int] | None:
        """A part of a file on the Hub, and the file's size. None if there is no such file."""
        url = hub.hf_hub_url(self.name, name, revision=self.revision)
        headers = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        headers |= hub.utils.build_hf_headers()  # type: ignore[attr-defined]
        with hub.get_session().stream("GET", url, headers=headers, timeout=30, follow_redirects=True) as response:
            if response.status_code == 404:
                return None
            if not response.is_success:
                hint = " (a gated model needs HF_TOKEN)" if response.status_code in (401, 403) else ""
                raise OSError(f"the Hub answered {response.status_code}{hint}")
            if response.status_code != 206:
                raise OSError("the Hub gives no parts of files")
            return response.read(), int(response.headers["Content-Range"].rpartition("/")[2])

    def _download(self, name: str, expected: bool) -> Path | None:
        from huggingface_hub.errors import (
            EntryNotFoundError,
            HfHubHTTPError,
            HFValidationError,
            LocalEntryNotFoundError,
        )

        from tokenloom.models.checkpoints.progress import Progress

        options: dict[str, Any] = {"revision": self.revision, "local_files_only": self._outage is not None}
        try:
            cached = hub.try_to_load_from_cache(self.name, name, revision=self.revision)  # a path, a known lack or None
            if cached is not None and self._found:  # an earlier request has brought the cache's revision up to date
                return Path(cached) if isinstance(cached, str) else None
            path = hub.hf_hub_download(self.name, name, tqdm_class=Progress, **options)
            self._fetched |= path != cached
            return Path(path)
        except LocalEntryNotFoundError as error:
            if isinstance(cause := error.__cause__, HfHubHTTPError) and cause.response.status_code == 404:
                return None  # a mirror's answer, without the header by which the Hub says what is missing
            self._outage, self.is_pinned = self._outage or error.__cause__ or error, False
            if cached is None and not hub.is_offline_mode():
                if expected or self._fetched:
                    raise self._unavailable(self._outage, name) from error
                logger.warning("%s of %s is not cached, and the Hub cannot say whether there is one.", name, self.name)
        except EntryNotFoundError:
            pass
        except (OSError, HFValidationError) as error:
            self._outage, self.is_pinned = self._outage or error, False
            raise self._unavailable(error, name) from error
        return None

    def _unavailable(self, error: BaseException, name: str = "config.json") -> StartupError:
        if name == "config.json":
            cause = "it is no folder, and the Hub did not give it (a gated model needs HF_TOKEN)"
        else:
            cause = f"the Hub did not give {name}, and it is not cached (HF_HUB_OFFLINE=1 makes do with the cache)"
        return StartupError(f"Cannot load {self.name}: {cause}. {one_line(error)}")
