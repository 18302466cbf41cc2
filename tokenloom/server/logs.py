"""The log, as text or as JSON lines."""

import json
import logging
import os
import warnings
from datetime import UTC, datetime


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if fields := getattr(record, "fields", None):
            return " ".join([_time(record), *(f"{name}={value}" for name, value in fields.items())])
        return f"{record.levelname}: {record.message}" if record.levelno > logging.INFO else record.message


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def configure_logging(log_format: str) -> None:
    """Send every library's log to standard error, in one format."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    if log_format == "json":
        os.environ.setdefault("TQDM_DISABLE", "1")  # a progress bar is not a JSON line
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # a client's picture can cause thousands, one for each EXIF tag
    logging.getLogger("tokenloom").setLevel(logging.INFO)
