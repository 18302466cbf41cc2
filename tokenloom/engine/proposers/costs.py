"""What drafts cost on this machine, at this load and depth, as the engine's own steps show it."""

from collections import deque
from dataclasses import dataclass
from statistics import median

_SAMPLES = 15  # of each kind. Their median passes over a step that something else has held up.
_FEWEST_SAMPLES = 3
_ROW_COST = 0.03  # what one more row adds to a step, as a share of it, until that has been measured


@dataclass
class _Step:
    decodes: int
    drafted: int
    seconds: float = 0.0


class DraftCosts:
    """A row's cost is read from neighbouring steps that differ only in their drafts. With experts it is a large one."""

    def __init__(self) -> None:
        self._passes, self._rows, self._plain_steps = (deque[float](maxlen=_SAMPLES) for _ in range(3))
        self._previous: _Step | None = None
        self._current: _Step | None = None

    def token_cost(self, sequences: int) -> float:
        """What it takes to draft a token for so many sequences and to check those, as a share of a plain step."""
        if len(self._plain_steps) < _FEWEST_SAMPLES:
            return _ROW_COST
        step = median(self._plain_steps)
        return ((median(self._passes) if self._passes else 0) + sequences * self._row_seconds(step)) / step

    def note_pass(self, seconds: float) -> None:
        """The time that one token of each draft took."""
        self._passes.append(seconds)

    def begin_step(self, decodes: int, drafted: int) -> None:
        """A step that holds anything but decodes and their drafts counts as having no decodes."""
        previous, step = self._previous, self._current
        if step and previous and step.decodes == previous.decodes and step.drafted != previous.drafted:
            self._rows.append((step.seconds - previous.seconds) / (step.drafted - previous.drafted))
        if step and step.seconds > 0:
            rows = step.drafted * self._row_seconds(step.seconds)
            self._plain_steps.append(max(step.seconds - rows, step.seconds / (1 + step.drafted)))
        self._previous, self._current = step, _Step(decodes, drafted) if decodes else None

    def note_step(self, seconds: float) -> None:
        """A step's time comes in two parts if it is launched in one call and collected in the next."""
        if self._current:
            self._current.seconds += seconds

    def _row_seconds(self, step: float) -> float:
        return max(0.0, median(self._rows)) if len(self._rows) >= _FEWEST_SAMPLES else _ROW_COST * step
