"""Other libraries' exceptions, as messages that name the file at fault."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tokenloom.errors import StartupError

logger = logging.getLogger(__name__)


class UnreadSchemeError(Exception):
    """A way of quantizing that is not read here. The message names it."""


def one_line(error: BaseException) -> str:
    """A library's exception, as the end of a message."""
    text = str(error)
    if "trust_remote_code" in text:
        return "it needs Python code of its own. Read that code, then give --trust-remote-code."
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or "allocate memory" in text:
        return "there is too little memory. Try a narrower --dtype, or a smaller model."
    if isinstance(error, KeyError):
        return f"{text} is missing or unknown."
    return (" ".join(text.split()) or type(error).__name__)[:300]


def warn_of_lost_head(error: StartupError) -> None:
    logger.warning("The head for multi-token prediction is left out, which changes no answer. %s", error)


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Name the file or tensor at fault, whichever library's exception a damaged one raises."""
    try:
        yield
    except (StartupError, UnreadSchemeError):
        raise
    except Exception as error:
        raise StartupError(f"Cannot read {what}: {one_line(error)}") from error


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Files from anywhere go through four libraries, each with exceptions of its own."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        logger.debug("Loading failed", exc_info=True)
        raise StartupError(f"Cannot load {model}: {one_line(error)}") from error
