"""OpenAI's batch files. The output is a stored format: a later version must be able to go on with it."""

import hashlib
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenloom.errors import TokenloomError

_ID_PREFIX = "batch_req_"
_RESULT_START = b'{"id":"' + _ID_PREFIX.encode()


@dataclass(frozen=True)
class Line:
    """A line of the input that is not blank."""

    number: int
    id: str  # a digest of the request, by which a result is known to be this line's
    text: str
    request: dict[str, Any]  # empty if there is a problem
    problem: str | None = None
    ended: bool = True  # by a line break

    @property
    def custom_id(self) -> str | int | None:
        """Ids exported from a table are often numbers. They are handed back as they came."""
        given = self.request.get("custom_id")
        return given if type(given) in (str, int) else None


class InputFile:
    """Read to check it, to run it, and to find lines added meanwhile, so that only the ids stay in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unfinished: Line | None = None  # at the latest check: a last line that is no JSON and has no line break
        if path.exists() and not path.is_file():
            raise TokenloomError(f"--input: {path} must be a regular file, since it is read more than once.")

    def ids(self) -> set[str]:
        """The id of every line. A file that repeats a custom_id, or is no batch file at all, is refused."""
        ids, first = set(), None
        numbers: dict[str, int] = {}  # by custom_id
        for line in self:
            ids.add(line.id)
            first, self.unfinished = first or line, line if line.problem and not line.ended else None
            if line.custom_id is not None:
                earlier = numbers.setdefault(str(line.custom_id), line.number)
                if earlier != line.number:
                    raise TokenloomError(
                        f"--input: the custom_id {line.custom_id!r:.200} is on both line {earlier:,} and line "
                        f"{line.number:,} of {self.path}. Each request needs its own."
                    )
        if not numbers:
            cause = f"Line {first.number:,} {first.problem or 'has no custom_id.'}" if first else "It is empty."
            raise TokenloomError(
                f"--input: {self.path} holds no request. {cause} "
                "Each line must be one JSON object with custom_id, method, url and body."
            )
        return ids

    def lines(self, ids: set[str]) -> Iterator[Line]:
        """The first line with each of these ids."""
        wanted = set(ids)
        for line in self:
            if line.id in wanted:
                wanted.remove(line.id)
                yield line

    def __iter__(self) -> Iterator[Line]:
        copies: Counter[str] = Counter()
        with _explained("--input", self.path):
            with self.path.open("rb") as raw:
                encoding = json.detect_encoding(raw.read(4))
            with self.path.open(encoding=encoding, errors="surrogateescape") as file:
                for number, saved in enumerate(file, 1):
                    # Joining files leaves their byte order marks at the start of a line.
                    if not (text := saved.lstrip("\ufeff").strip()):
                        continue
                    request, problem = _parse(text)
                    digest = _digest(text if problem else json.dumps(request, sort_keys=True))
                    line = Line(number, digest, text, request, problem, saved.endswith("\n"))
                    if line.custom_id is None:  # such lines may be equal, and each gets an error line
                        copies[digest] += 1
                        line = replace(line, id=_digest(f"{digest} {copies[digest]}"))
                    yield line


class OutputFile:
    """Only ever added to, a whole line at a time, so a crash can tear nothing but the last line."""

    def __init__(self, path: Path, source: InputFile) -> None:
        self.path = path
        self.pending = source.ids()
        self.errors = 0
        self.origins: list[dict[str, Any]] = []  # of earlier runs
        self.origin_of: dict[str, dict[str, Any]] = {}  # one of those, by the id of each result that has one
        self.names: set[str] = set()  # of the models in earlier answers
        self.names_without_origin: set[str] = set()  # those in version 1 of the format
        self._answered: set[str] = set()
        self._torn_at: int | None = None
        self.first_error: str | None = None
        if path.exists() and (not path.is_file() or path.samefile(source.path)):
            raise TokenloomError(f"--output: {path} must be a regular file, and not the input.")
        with _explained("--output", path):
            self._file = path.open("a+b")
            try:
                self._lock()
                self._resume(source)
            except BaseException:
                self._file.close()
                raise

    @property
    def results(self) -> int:
        return len(self._answered)

    def mend(self) -> None:
        """End the file with a whole line, once it is known to be this run's to change."""
        with _explained("--output", self.path):
            if self._torn_at is not None:
                self._file.truncate(self._torn_at)
            elif size := self._file.seek(0, os.SEEK_END):
                self._file.seek(size - 1)
                if self._file.read() != b"\n":
                    self._file.write(b"\n")
                    self._file.flush()

    def catch_up(self, source: InputFile) -> None:
        """Take in the lines that were added to the input, or corrected, since it was last checked."""
        ids = source.ids()
        if not self._answered <= ids:
            raise TokenloomError(f"--input: a line of {source.path} was changed or removed after it was answered.")
        self.pending = ids - self._answered
        # An error line for half of a request would keep the finished input from being resumed.
        if source.unfinished and self.pending == {source.unfinished.id}:
            raise TokenloomError(
                f"--input: line {source.unfinished.number:,} of {source.path} is still being written. "
                "Run the same command again when it is whole."
            )
        if source.unfinished:
            self.pending.discard(source.unfinished.id)

    def write(self, line: Line, response: bytes, error: dict[str, Any] | None, origin: dict[str, Any]) -> None:
        """`response` is JSON in ASCII, on one line."""
        values = (
            json.dumps(line.id).encode(),
            json.dumps(line.custom_id).encode(),
            response,
            json.dumps(error).encode(),
            json.dumps(origin, separators=(",", ":")).encode(),
        )
        with _explained("--output", self.path):
            self._file.write(b'{"id":%b,"custom_id":%b,"response":%b,"error":%b,"origin":%b}\n' % values)
            self._file.flush()
        self._count(line.id, error)

    def close(self) -> None:
        with _explained("--output", self.path), self._file:
            os.fsync(self._file.fileno())

    def _count(self, result_id: str, error: dict[str, Any] | None) -> None:
        self.pending.remove(result_id)
        self._answered.add(result_id)
        if error:
            self.errors += 1
            self.first_error = self.first_error or f"line {error.get('line')}: {error.get('message')}"

    def _lock(self) -> None:
        """Two runs at once would answer each request twice. The lock ends with the process, however that ends."""
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TokenloomError(f"--output: another run is writing {self.path}.") from None

    def _resume(self, source: InputFile) -> None:
        """Count an earlier run's results, and change nothing."""
        self._file.seek(0)
        whole = 0
        for number, saved in enumerate(self._file, 1):
            if saved.strip():
                result = _result(saved)
                if result is None and _is_torn(saved):
                    self._torn_at = whole
                    return
                if result is None or result["id"] not in self.pending:
                    cause = "is not a result"
                    if result:
                        cause = f"(custom_id {result.get('custom_id')!r:.200}) is repeated, or answers another request"
                    raise TokenloomError(
                        f"--output: {self.path} was not written from {source.path}: line {number:,} {cause}. "
                        "Name another output file or, to run a corrected request again, delete that line."
                    )
                self._count(result["id"], result.get("error"))
                self._note_origin(result)
            whole += len(saved)

    def _note_origin(self, result: dict[str, Any]) -> None:
        if origin := result.get("origin"):
            if origin not in self.origins:
                self.origins.append(origin)
            self.origin_of[result["id"]] = self.origins[self.origins.index(origin)]
        match result["response"]:
            case {"body": {"model": str(name)}}:
                self.names.add(name)
                if not origin:
                    self.names_without_origin.add(name)


def _parse(text: str) -> tuple[dict[str, Any], str | None]:
    try:
        request = json.loads(text)
    except json.JSONDecodeError as error:
        return {}, f"is not JSON: {error.msg.removesuffix(' at')} at column {error.colno:,}."
    except (ValueError, RecursionError):
        return {}, "holds a number that is too large, or is nested too deeply."
    return (request, None) if isinstance(request, dict) else ({}, "is not a JSON object.")


def _digest(text: str) -> str:
    return _ID_PREFIX + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _result(saved: bytes) -> dict[str, Any] | None:
    try:
        result = json.loads(saved)
    except (ValueError, RecursionError):
        return None
    is_result = isinstance(result, dict) and isinstance(result.get("id"), str) and "response" in result
    return (
        result if is_result and all(isinstance(result.get(name), dict | None) for name in ("error", "origin")) else None
    )


def _is_torn(saved: bytes) -> bool:
    """The start of a result, at the file's end. After a power cut, some file systems fill the rest with zeros."""
    return not saved.endswith(b"\n") and _RESULT_START.startswith(saved.rstrip(b"\0")[: len(_RESULT_START)])


@contextmanager
def _explained(flag: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeDecodeError) as error:
        raise TokenloomError(f"{flag}: {path}: {error.strerror if isinstance(error, OSError) else error}.") from None
