"""Keeping other web sites from using the server through a visitor's browser.

With no keys, loopback is all that guards a server, and a browser is on the inside. CORS stops another site's page from
calling it, unless that site points its own name at 127.0.0.1 (DNS rebinding). The name then shows in `Host`.
"""

import ipaddress
from collections.abc import Mapping
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.types import Scope

from tokenloom.config import ServerConfig
from tokenloom.errors import RequestError, StartupError
from tokenloom.server.errors import HttpError

# No site can have these. The last two are how Docker's and Podman's containers reach their host's loopback.
_LOCAL_NAMES = ("localhost", "*.localhost", "0.0.0.0", "::", "host.docker.internal", "host.containers.internal")


class Sites:
    def __init__(self, config: ServerConfig, keyed: bool) -> None:
        self.address: str | None = None  # that is listened on; unknown where another server holds the socket
        self._keyed, self._insists = keyed, bool(config.allowed_host)
        self._origins = cors_origins(config)
        self._names = [*_LOCAL_NAMES, config.host.lower()]
        for given in config.allowed_host:
            if not (name := _name_in(given)):
                raise StartupError(f"--allowed-host must be a name such as llm.example.com, not {given!r}.")
            self._names.append(name)

    def check(self, scope: Scope, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host"), headers.get("origin")
        local = (scope.get("server") or [""])[0]
        guarded = not self._keyed and (self._insists or is_loopback(self.address or local))
        if guarded and host and not self._is_own(host, local):  # a browser always sends one
            raise _refusal(f"answers only to its own names, and not to the Host {host!r:.100}", "--allowed-host NAME")
        if origin is None:
            return
        # A page on any site may post other types to any address, unasked. For JSON, the browser consults CORS first.
        if scope["method"] == "POST" and not headers.get("content-type", "").lower().startswith("application/json"):
            raise RequestError(None, "A web page must send 'Content-Type: application/json'.")
        # A proxy in front may have rewritten Host. Other schemes are those of installed programs, such as editors.
        of_a_site = origin == "null" or origin.startswith(("http://", "https://"))
        if guarded and of_a_site and not self._is_own(origin, local) and self._origins.isdisjoint(("*", origin)):
            way_out = "--cors-origin ORIGIN, or --allowed-host NAME if that is this server's own name"
            raise _refusal(f"does not answer pages from the Origin {origin!r:.100}", way_out)

    def _is_own(self, authority: str, local_address: str) -> bool:
        if not (name := _name_in(authority)):
            return False
        return is_loopback(name) or name == local_address or any(fnmatchcase(name, own) for own in self._names)


def cors_origins(config: ServerConfig) -> set[str]:
    """As browsers spell them."""
    return {origin.removesuffix("/").lower() for origin in config.cors_origin}


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _name_in(text: str) -> str:
    """The name or address in a Host or a URL, as DNS compares it. Empty if there is none."""
    try:
        name = urlsplit(text if "//" in text else f"//{text}").hostname or ""
        return "" if " " in name else name.encode("idna").decode().removesuffix(".")
    except ValueError:
        return ""


def _refusal(problem: str, way_out: str) -> HttpError:
    return HttpError(403, "forbidden", f"This server has no keys, so it {problem}. To allow it, start with {way_out}.")
