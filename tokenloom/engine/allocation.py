"""A sequence's place in the cache. Only the cache manager changes it."""

from array import array
from dataclasses import dataclass

from tokenloom.engine.blocks import chain
from tokenloom.kernels.step import BLOCK, Chunk


@dataclass(slots=True)
class ScheduledChunk(Chunk):
    """A chunk, from when it is scheduled until its step is collected."""

    drafted: int = 0  # how many of its guesses are a draft; one before them is a token that is still in flight
    last_row: int = -1  # among the step's logits
    cancelled: bool = False  # it may still run, but its result is not wanted


class Allocation:
    """`tokens` is the sequence's own list. The rest is what the KV cache depends on beside them."""

    def __init__(
        self, sequence: int, tokens: list[int], *, salt: str = "", adapter: int = 0, bidirectional: bool = False
    ) -> None:
        self.sequence = sequence
        self.tokens = tokens
        self.prompt_length = len(tokens)
        self.salt = salt
        self.adapter = adapter
        self.prefix = len(tokens) if bidirectional else 0
        self.rotary_offset = 0

        self.computed = 0  # positions in the cache, as of the last step that was collected
        self.launched: ScheduledChunk | None = None  # its latest chunk, if that has not been collected
        self.blocks = array("i")
        self.window_blocks = array("i")
        self.window_start = 0  # the entries of `window_blocks` before this one have been freed
        self.state = -1  # the slot of the recurrent state after `computed` positions
        self.reserved = (0, 0)  # blocks and window blocks that it has yet to take for its known tokens

        self.hashes: list[bytes] = []  # of its full blocks, as far as they have been needed
        self.cached_blocks = 0  # how many have been offered to the prefix cache
        self.fork = 0  # how many blocks it has in common with an earlier sequence, so a later one may resume there
        self.latest_state: bytes | None = None  # the hash of a saved state that is kept only until the next is

    @property
    def position(self) -> int:
        """Where its next chunk starts."""
        return self.launched.stop if self.launched else self.computed

    def hash_blocks(self, count: int) -> list[bytes]:
        """At least `count` hashes. Each stands for all tokens up to the end of its block."""
        hashes = self.hashes
        for index in range(len(hashes), count):
            parent = hashes[-1] if hashes else self._root()
            hashes.append(chain(parent, self.tokens[index * BLOCK : (index + 1) * BLOCK]))
        return hashes

    def _root(self) -> bytes:
        tenant = chain(b"tenant", map(ord, self.salt))
        return chain(tenant, [-1, self.adapter, self.rotary_offset, *self.tokens[: self.prefix]])
