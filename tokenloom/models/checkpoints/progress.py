"""Progress of long downloads and loads."""

import io
import logging
import sys
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)

LOG_SECONDS = 5.0


class Progress(tqdm):  # type: ignore[misc]
    """A bar on a terminal. Elsewhere, as in a container's log, a line every few seconds."""

    monitor_interval = 0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._logs = not sys.stderr.isatty()
        options.pop("name", None)  # huggingface_hub passes it, and tqdm does not take it
        options |= {"disable": False, "leave": False, "miniters": 1, "delay": 0.5, "unit": "B", "unit_scale": True}
        if self._logs:
            line = "{desc}: {percentage:.0f}% of {total_fmt}B, {remaining} left"
            options |= {"file": io.StringIO(), "bar_format": line, "delay": LOG_SECONDS, "mininterval": LOG_SECONDS}
        super().__init__(*arguments, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self._logs and msg is None:
            logger.info("%s", str(self))
        return bool(super().display(msg, pos))
