"""Taking what could name a person or a machine out of tracebacks and logs."""

import getpass
import os
import re
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import tokenloom

_SECRET_VARIABLE = re.compile(r"KEY|TOKEN(?!LOOM|IZER)|SECRET|PASS|CREDENTIAL|AUTH|PROXY|URL|ENDPOINT", re.IGNORECASE)
_SHORTEST_SECRET = 6  # shorter values are switches, such as "false", and would be found in ordinary words
_CARD_ID = re.compile(r"\b(GPU|MIG)-[0-9a-f-]{36}")
_REST = r"""[^\s"'`,;:()\[\]<>]*"""
_PATH = re.compile(rf"(?<![\w>/])(/[\w.-]+)(?:/{_REST})?")


class Scrubber:
    """A file of Python's or of a package keeps its path within that. Any other path is left out whole."""

    def __init__(self) -> None:
        secrets = {value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)}
        secrets |= {part.strip() for value in secrets for part in value.split(",")}
        self._secrets = _any_of({each for each in secrets if len(each) >= _SHORTEST_SECRET})
        # Folders are looked for by name first, because no pattern can tell where a path with spaces ends.
        own = re.escape(os.path.join(Path(tokenloom.__file__).parents[1], ""))
        libraries = {f"{each}/" for each in sys.path if re.search(r"(-packages|python3[.\d]*|lib-dynload)$", each)}
        self._code = f"{_any_of(libraries)}|{own}(?=tokenloom/|benchmarks/)"
        folders = {os.path.expanduser("~"), os.getcwd(), tempfile.gettempdir(), sys.prefix, *sys.path}
        folders |= {part for value in os.environ.values() for part in value.split(os.pathsep)}
        self._folders = _any_of({each for each in folders if len(each) > 1 and each[0] == "/" and os.path.isdir(each)})
        names = {socket.gethostname(), socket.gethostname().partition(".")[0]}
        with suppress(KeyError, OSError):  # a container's user may have no name
            names.add(getpass.getuser())
        self._names = _any_of(names - {"", "root", "tokenloom", "localhost"})

    def __call__(self, text: str) -> str:
        text = re.sub(self._secrets, "<secret>", text)
        text = re.sub(rf"(?<![\w/])(?:{self._code})", "", text)
        text = re.sub(rf"(?:(?<![\w/])|(?<=-[IL])|(?<=file://))(?:{self._folders}){_REST}", "<path>", text)
        # A route, such as /v1/completions, is no path.
        text = _PATH.sub(lambda found: "<path>" if os.path.exists(found[1]) else found[0], text)
        text = re.sub(r"""(["'])<path>.*?\1""", r"\1<path>\1", text)  # in quotes, it may go on past a space
        return re.sub(rf"(?<!\w)(?:{self._names})(?!\w)", "<name>", _CARD_ID.sub("<card>", text))


def _any_of(texts: set[str]) -> str:
    """A pattern that prefers the longest, and matches nothing if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
