"""Fetches pictures from the hosts that --media-host names, and from no others. Importing this loads httpx2."""

import asyncio
import ssl
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import httpx2

from tokenloom.config import MAX_PICTURE_BYTES, host_and_port
from tokenloom.errors import RequestError

SECONDS = 20.0  # for all of a request's pictures
_MAX_REDIRECTS = 5
_CONNECTIONS = 8
_PORTS = {"http": 80, "https": 443}
# A compressed body could grow past any limit at once, and pictures gain nothing from it.
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "Accept-Encoding": "identity"}
_HEADERS |= {"User-Agent": "tokenloom"}


async def fetch(
    names: Mapping[str, str],
    hosts: Collection[str],
    most_bytes: int = MAX_PICTURE_BYTES,
    hold: Callable[[int], None] = lambda size: None,
) -> dict[str, bytes]:
    """The file at each URL of `names`. `hold` is told of bytes as they come, and may refuse them."""
    fetcher = _Fetcher(hosts, most_bytes, hold)
    urls = {url: fetcher.allowed(url, name) for url, name in names.items()}  # all of them, before any is fetched
    # Neither the server's proxies nor its .netrc are for a client's URLs.
    trust, limits = await asyncio.to_thread(_trust), httpx2.Limits(max_connections=_CONNECTIONS)
    async with httpx2.AsyncClient(verify=trust, trust_env=False, limits=limits, timeout=None) as client:
        try:
            async with asyncio.timeout(SECONDS), asyncio.TaskGroup() as group:
                tasks = {text: group.create_task(fetcher.get(client, url, names[text])) for text, url in urls.items()}
        except TimeoutError:
            raise RequestError("messages", f"its pictures could not be fetched within {SECONDS:g} s.") from None
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    return {url: task.result() for url, task in tasks.items()}


def fetch_and_wait(names: Mapping[str, str], hosts: Collection[str]) -> dict[str, bytes]:
    """On a thread of its own, since the caller's may have an event loop running, as a notebook's does."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, fetch(names, hosts)).result()


class _Fetcher:
    def __init__(self, hosts: Collection[str], most_bytes: int, hold: Callable[[int], None]) -> None:
        self._hosts = set(map(host_and_port, hosts))
        self._most_bytes, self._hold, self._received = most_bytes, hold, 0

    def allowed(self, given: str | httpx2.URL, name: str, redirected: bool = False) -> httpx2.URL:
        """The URL is checked as the client has parsed it, so the two cannot differ on its host."""
        try:
            url = httpx2.URL(given)
            host, port = url.raw_host.decode().lower(), url.port or _PORTS[url.scheme]
        except (httpx2.InvalidURL, KeyError, UnicodeError):
            raise RequestError("messages", f"{name} leads to something that is not an http URL.") from None
        if not 0 < port < 2**16 or self._hosts.isdisjoint([(host, None), (host, port)]):
            where = f"{host:.100}:{url.port}" if url.port else f"{host:.100}"
            raise RequestError(
                "messages",
                f"{name} is {'redirected to' if redirected else 'at'} {where}, and nothing is fetched from a host "
                "that --media-host does not name. Send it as a data URL.",
            )
        return url

    async def get(self, client: httpx2.AsyncClient, url: httpx2.URL, name: str) -> bytes:
        try:
            for _ in range(1 + _MAX_REDIRECTS):
                async with client.stream("GET", url, headers=_HEADERS) as response:
                    if response.next_request is None:
                        return await self._read(response, name)
                    url = self.allowed(response.next_request.url, name, redirected=True)
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            # Its text could show a client what a host that is no web server answers.
            raise RequestError("messages", f"{name} could not be fetched: {type(error).__name__}.") from None
        raise RequestError("messages", f"{name} is redirected more than {_MAX_REDIRECTS} times.")

    async def _read(self, response: httpx2.Response, name: str) -> bytes:
        if response.status_code != 200:
            raise RequestError("messages", f"{name} could not be fetched: its host answered {response.status_code}.")
        chunks = []
        async for chunk in response.aiter_raw():
            self._received += len(chunk)
            if self._received > self._most_bytes:
                raise RequestError("messages", f"{name} takes the pictures past --max-picture-bytes.")
            self._hold(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)


@cache
def _trust() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
