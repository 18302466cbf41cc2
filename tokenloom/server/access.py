"""API keys, with what each has used and may use."""

import hashlib
import hmac
import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tokenloom.config import ServerConfig, flag
from tokenloom.errors import OverloadedError, StartupError
from tokenloom.server.errors import HttpError

PROBES = frozenset({"/health", "/ready", "/metrics"})
OPEN_PATHS = PROBES | {"/", "/docs", "/docs/swagger-ui-bundle.js", "/docs/swagger-ui.css", "/openapi.json"}

_MINUTE = 60


class Key:
    """One key's account. Only the event loop touches it.

    `label` says where the key was given, as in "file:3". /metrics is open, and a digest gives a weak key away.
    `tenant` scopes what its requests leave in caches. It is that digest, so it stays with the key wherever the key is
    listed, and is never shown.
    """

    def __init__(self, label: str, config: ServerConfig, tenant: str = "") -> None:
        self.label, self.tenant = label, tenant
        self.open = self.requests = self.rate_limited = self.prompt_tokens = self.generation_tokens = 0
        self._max_requests, self._tokens_per_minute = config.key_max_requests, config.key_tokens_per_minute
        self._used: Counter[int] = Counter()  # tokens, by the second in which they were used

    @contextmanager
    def request(self) -> Iterator[None]:
        """Count a request as open for as long as this lasts, or refuse it."""
        self.requests += 1
        if self._max_requests and self.open >= self._max_requests:
            raise self._refusal(f"This key has {self.open:,} requests open, which is its limit.", 1)
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1

    def check_tokens(self) -> None:
        """Refuse new work once the last minute's tokens have reached the limit. Admitted work is never cut short."""
        if not (limit := self._tokens_per_minute):
            return
        now = time.monotonic()
        self._used = Counter({second: count for second, count in self._used.items() if second + _MINUTE > now})
        used = left = self._used.total()
        if used < limit:
            return
        for second in sorted(self._used):
            if (left := left - self._used[second]) < limit:
                problem = f"This key has used {used:,} tokens in the last minute, and its limit is {limit:,}."
                raise self._refusal(problem, math.ceil(second + _MINUTE - now))

    def charge(self, now: float, prompt_tokens: int, generation_tokens: int) -> None:
        self.prompt_tokens += prompt_tokens
        self.generation_tokens += generation_tokens
        if self._tokens_per_minute:
            self._used[int(now)] += prompt_tokens + generation_tokens

    def _refusal(self, problem: str, seconds: int) -> OverloadedError:
        self.rate_limited += 1
        error = OverloadedError(f"{problem} Try again in {seconds} s.")
        error.code, error.retry_after = "rate_limit_exceeded", seconds
        return error


class Keys:
    """Digests are compared, so that not even a key's length shows in the time taken."""

    def __init__(self, config: ServerConfig) -> None:
        given = [("--api-key", f"flag:{number}", key) for number, key in enumerate(config.api_key, 1)]
        if (path := config.api_key_file) is not None:
            given += [(f"{path}, line {number}", f"file:{number}", key) for number, key in _read(path)]
        self._by_digest: dict[bytes, Key] = {}
        for source, label, key in given:
            if not re.fullmatch(r"[!-~]+", key):
                raise StartupError(f"{source}: a key is one or more ASCII characters, with no spaces.")
            digest = _digest(key)
            self._by_digest.setdefault(digest, Key(label, config, "" if config.share_prefix_cache else digest.hex()))
        for name in ("key_max_requests", "key_tokens_per_minute"):
            if getattr(config, name) and not given:
                raise StartupError(f"{flag(name)} limits each key, and there is none. Add --api-key or --api-key-file.")

    def __bool__(self) -> bool:
        return bool(self._by_digest)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._by_digest.values())

    def check(self, path: str, headers: Mapping[str, str]) -> Key | None:
        """The request's key, if it needs one. Anthropic's clients may send both headers, so either may be right."""
        if not self or path in OPEN_PATHS:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer] if scheme.lower() == "bearer" else []
        if "x-api-key" in headers:
            offered.append(headers["x-api-key"])
        if not offered:
            message = "This server needs a key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise HttpError(401, "unauthorized", message)
        digests = [_digest(each.strip()) for each in offered]
        found = [key for each in digests for own, key in self._by_digest.items() if hmac.compare_digest(each, own)]
        if not found:
            raise HttpError(401, "unauthorized", "The key is not one of this server's.")
        return found[0]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _read(path: str) -> list[tuple[int, str]]:
    """A file's keys, with their line numbers."""
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        problem = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise StartupError(f"--api-key-file: cannot read {path}: {problem}.") from None
    keys = [(number, key) for number, line in enumerate(lines, 1) if (key := line.strip()) and not key.startswith("#")]
    if not keys:
        raise StartupError(f"--api-key-file: {path} holds no key.")
    return keys
