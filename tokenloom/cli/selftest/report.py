"""The findings, on the terminal as they come, and in one file that is rewritten after each."""

import sys
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from tokenloom.cli.selftest.privacy import Scrubber
from tokenloom.errors import TokenloomError

_KEPT_LINES = 50  # from each end of a long trace
_KEPT_COLUMNS = 400


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["passed", "measured", "warning", "failed", "not run"]
    summary: str
    details: str = ""  # a traceback, or a process's last words


class Report:
    """Every finding is scrubbed as it comes in, so that no form of the report can hold more than another."""

    def __init__(self, title: str, path: Path) -> None:
        self.machine: dict[str, str] = {}
        self.parts: dict[str, list[Finding]] = {}
        self._title, self._path, self._scrub = title, path, Scrubber()
        self._begun, self._finished = time.monotonic(), False
        if path.exists() and not path.is_file():
            raise TokenloomError(f"--output {path} is not a file.")
        self._write()

    def describe(self, facts: dict[str, str]) -> None:
        self.machine |= facts
        self._write()

    def add(self, part: str, finding: Finding) -> None:
        summary, details = _shortened(" ".join(self._scrub(finding.summary).split())), self._scrub(finding.details)
        self.parts.setdefault(part, []).append(replace(finding, summary=summary, details=_shortened(details)))
        self._write()
        print(f"{finding.status:<9}{part}: {finding.name}: {summary}", file=sys.stderr, flush=True)

    def finish(self) -> None:
        self._finished = True
        self._write()

    @property
    def passed(self) -> bool:
        return self._finished and not self._counts().keys() & {"failed", "not run"}

    def announce(self) -> None:
        """Raises unless it passed."""
        line = f"{self._verdict()} The report is in {self._path}."
        if not self.passed:
            raise TokenloomError(line)
        print(line, file=sys.stderr)

    def _counts(self) -> Counter[str]:
        return Counter(each.status for found in self.parts.values() for each in found)

    def _verdict(self) -> str:
        word = "Passed" if self.passed else "Failed" if self._finished else "Unfinished"
        counts = ", ".join(f"{count} {status}" for status, count in sorted(self._counts().items()))
        return f"{word} after {time.monotonic() - self._begun:.0f} s: {counts or 'nothing has run'}."

    def _write(self) -> None:
        lines = [f"# {self._title}", "", self._verdict(), "", *_table(("machine", ""), self.machine.items())]
        for part, found in self.parts.items():
            rows = [(each.name, each.status, each.summary) for each in found]
            lines += ["", f"## {part}", "", *_table(("check", "result", ""), rows)]
            names: dict[str, list[str]] = {}  # one cause, such as a missing compiler, can fail every check
            for each in found:
                names.setdefault(each.details, []).append(each.name)
            for details in filter(None, names):
                lines += ["", f"### {'; '.join(names[details])}", "", "````", details, "````"]
        try:
            self._path.write_text("\n".join(lines) + "\n", "utf-8", "replace")
        except OSError as error:
            raise TokenloomError(f"Cannot write {self._path}: {error.strerror}. Give another --output.") from None


def _table(heading: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> list[str]:
    def row(cells: tuple[str, ...]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|").replace("<", "\\<") for cell in cells) + " |"

    return [row(heading), "|---" * len(heading) + "|", *map(row, rows)]


def _shortened(text: str) -> str:
    lines = [line[:_KEPT_COLUMNS] for line in text.strip().splitlines()]
    if len(lines) > 2 * _KEPT_LINES:
        lines[_KEPT_LINES:-_KEPT_LINES] = ["..."]
    return "\n".join(lines)
