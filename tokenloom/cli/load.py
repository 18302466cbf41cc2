"""A load client for any OpenAI-compatible server. It often shares the server's cores, so it does little."""

import http.client
import json
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from tokenloom.errors import TokenloomError

TIMEOUT = 600  # seconds of silence; a request may wait long in a full queue


@dataclass
class Reply:
    """One streamed answer. The times are readings of `time.perf_counter`."""

    start: float = 0.0
    events: list[float] = field(default_factory=list)  # when each piece of text arrived
    end: float = 0.0
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def send_all(
    url: str, bodies: Sequence[Mapping[str, Any]], clients: int, api_key: str | None = None
) -> tuple[float, list[Reply]]:
    """Stream every body, `clients` at a time. Returns the wall time in seconds, and the replies in order.

    A body with `messages` goes to the chat route. A request that fails has its `error` set, and the rest go on.
    """
    replies = [Reply() for _ in bodies]
    work = iter(list(zip(bodies, replies, strict=True)))

    def client() -> None:
        for body, reply in work:
            reply.start = time.perf_counter()
            try:
                _stream(url, body, api_key, reply)
            except TokenloomError as error:
                reply.error = str(error)
            reply.end = time.perf_counter()

    # Daemons, so that Ctrl-C need not wait for their answers.
    threads = [threading.Thread(target=client, daemon=True) for _ in range(min(clients, len(bodies)))]
    start = time.perf_counter()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return time.perf_counter() - start, replies


def first_model(url: str, api_key: str | None = None) -> str:
    """The name of the model that the server lists first."""
    with _call(url, "models", None, api_key) as response:
        return str(json.load(response)["data"][0]["id"])


def _stream(url: str, body: Mapping[str, Any], api_key: str | None, reply: Reply) -> None:
    route = "chat/completions" if "messages" in body else "completions"
    with _call(url, route, {**body, "stream": True, "stream_options": {"include_usage": True}}, api_key) as response:
        for line in response:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            now, event = time.perf_counter(), json.loads(line[5:])
            if event.get("error"):
                raise TokenloomError(f"The stream failed: {_message(line[5:])}")
            reply.usage = event.get("usage") or reply.usage
            for choice in event.get("choices") or ():
                if text := choice.get("text") or (choice.get("delta") or {}).get("content"):
                    reply.text += text
                    reply.events.append(now)
    if "completion_tokens" not in reply.usage:
        raise TokenloomError("The stream ended without reporting its usage.")


@contextmanager
def _call(url: str, route: str, body: object, api_key: str | None) -> Iterator[http.client.HTTPResponse]:
    """Every failure, in the caller's reading of the answer too, becomes a TokenloomError."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise TokenloomError(f"The URL must start with http:// or https:// and a host, not {url!r}.")
        path = f"{parts.path.rstrip('/').removesuffix('/v1')}/v1/{route}"
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        with closing(connect(parts.netloc, timeout=TIMEOUT)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body).encode() if body else None, headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise TokenloomError(f"{path} answered {response.status}: {_message(response.read(4096))}")
                yield response
    except OSError as error:
        raise TokenloomError(f"No answer from {url}: {error.strerror or error}.") from None
    except (http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError) as error:
        raise TokenloomError(f"Cannot speak OpenAI's API with {url} ({type(error).__name__}).") from None


def _message(body: bytes) -> str:
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:300]
