"""Past responses, for `previous_response_id`. They live in memory, apart for each key, and the oldest give way."""

import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass

from tokenloom.server.access import Key

MAX_STORED_BYTES = 128 * 2**20

_OVERHEAD = 1024  # bytes of Python's own for an entry


@dataclass(frozen=True)
class Stored:
    """All as JSON, so that its size is known and the garbage collector has nothing to visit."""

    response: bytes
    history: bytes  # the list of input items that it answered, those of earlier responses included
    output: dict[str, bytes]  # its own items, by id

    @property
    def size(self) -> int:
        return _OVERHEAD + len(self.response) + len(self.history) + sum(map(len, self.output.values()))


class Store:
    """Thread-safe."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self.max_bytes = max_bytes
        self._entries: defaultdict[Key | None, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._bytes: Counter[Key | None] = Counter()
        self._lock = threading.RLock()

    def get(self, key: Key | None, name: str) -> Stored | None:
        with self._lock:
            if entry := self._entries[key].get(name):
                self._entries[key].move_to_end(name)
            return entry

    def put(self, key: Key | None, name: str, entry: Stored) -> None:
        """The key that holds the most makes room, so a busy key cannot push out a quiet one's conversation."""
        with self._lock:
            self._entries[key][name] = entry
            self._bytes[key] += entry.size
            while self._bytes.total() > self.max_bytes:
                [(largest, _)] = self._bytes.most_common(1)
                self.delete(largest, next(iter(self._entries[largest])))

    def delete(self, key: Key | None, name: str) -> bool:
        with self._lock:
            if entry := self._entries[key].pop(name, None):
                self._bytes[key] -= entry.size
            return entry is not None
