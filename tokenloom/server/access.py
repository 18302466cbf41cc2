"""API keys."""

import hashlib
import hmac
import re
from pathlib import Path

from tokenloom.config import ServerConfig
from tokenloom.errors import StartupError
from tokenloom.server.errors import HttpError

PROBES = frozenset({"/health", "/ready", "/metrics"})
OPEN_PATHS = PROBES | {"/", "/docs", "/openapi.json"}


class Keys:
    """Digests are compared, so that not even a key's length shows in the time taken."""

    def __init__(self, config: ServerConfig) -> None:
        keys = [("--api-key", key) for key in config.api_key]
        if config.api_key_file is not None:
            keys += _read(config.api_key_file)
        for source, key in keys:
            if not re.fullmatch(r"[!-~]+", key):
                raise StartupError(f"{source}: a key is one or more ASCII characters, with no spaces.")
        self._digests = [_digest(key) for _, key in keys]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def check(self, path: str, authorization: str) -> None:
        if not self or path in OPEN_PATHS:
            return
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise HttpError(401, "unauthorized", "This server needs a key, as 'Authorization: Bearer KEY'.")
        offered = _digest(key.strip())
        if not sum(hmac.compare_digest(offered, digest) for digest in self._digests):
            raise HttpError(401, "unauthorized", "The key is not one of this server's.")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _read(path: str) -> list[tuple[str, str]]:
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        problem = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise StartupError(f"--api-key-file: cannot read {path}: {problem}.") from None
    keys = [
        (f"{path}, line {number}", key)
        for number, line in enumerate(lines, 1)
        if (key := line.strip()) and not key.startswith("#")
    ]
    if not keys:
        raise StartupError(f"--api-key-file: {path} holds no key.")
    return keys
