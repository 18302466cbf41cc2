"""Bounds the bytes of pictures that open requests hold, since each may have many times what its text may."""

from collections import Counter

from tokenloom.config import ServerConfig
from tokenloom.errors import OverloadedError
from tokenloom.server.access import Key
from tokenloom.server.job import Ticket

_REQUESTS_HELD = 8  # of the largest size


class PictureMemory:
    """It belongs to the event loop. A key may always hold one request's worth, so none can lock another out."""

    def __init__(self, config: ServerConfig) -> None:
        self._each = config.max_picture_bytes
        self._held: Counter[Key | None] = Counter()

    def hold(self, ticket: Ticket, size: int) -> None:
        """Until the request has ended."""
        if self._held[ticket.key] + size > self._each and self._held.total() + size > _REQUESTS_HELD * self._each:
            raise OverloadedError("The server holds as many bytes of pictures as it can. Try again shortly.")
        if size and not ticket.picture_bytes:
            ticket.held.callback(self._release, ticket)
        self._held[ticket.key] += size
        ticket.picture_bytes += size

    def _release(self, ticket: Ticket) -> None:
        self._held[ticket.key] -= ticket.picture_bytes
