"""A sequence's place in the cache. Only the cache manager changes it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.engine.cache.blocks import chain
from tokenloom.kernels.cache import PoolName
from tokenloom.kernels.step import BLOCK, Chunk, Encoding, Span


@dataclass(slots=True)
class ScheduledChunk(Chunk):
    """A chunk, from when it is scheduled until its step is collected."""

    drafted: int = (
        0  # how many of its speculative tokens are a draft; one before them is a token that is still in flight
    )
    last_row: int = -1  # among the step's logits
    cancelled: bool = False  # it may still run, but its result is not wanted


class Allocation:
    """`tokens` is the sequence's own list. The rest is what the KV cache depends on beside them."""

    def __init__(
        self,
        sequence: int,
        tokens: list[int],
        *,
        salt: str = "",
        weights: str = "",
        adapter: int = 0,
        spans: Sequence[Span] = (),
    ) -> None:
        self.sequence = sequence
        self.tokens = tokens
        self.prompt_length = len(tokens)
        self.salt = salt
        # The identity of the model with its adapter, the same in any process. Without one, adapters still stay apart.
        self.weights = weights or str(adapter)
        self.adapter = adapter
        self.spans = spans
        self.rotary_offset = 0

        self.computed = 0  # positions in the cache, as of the last step that was collected
        self.launched: ScheduledChunk | None = None  # its latest chunk, if that has not been collected
        self.blocks = array("i")
        self.window_blocks = array("i")
        self.window_start = 0  # the entries of `window_blocks` before this one have been freed
        self.state = -1  # the slot of the recurrent state after `computed` positions
        self.base, self.updates = -1, 0  # as in a Chunk. It holds that slot too.
        self.reserved = (0, 0)  # blocks and window blocks that it has yet to take for its known tokens

        self.hashes: list[bytes] = []  # of its full blocks, as far as they have been needed
        self.cached_blocks = 0  # how many have been offered to the prefix cache
        self.useless: list[tuple[PoolName, bytes]] = []  # what it has taken out of that, and the disk need not keep
        self.fork = 0  # how many blocks it has in common with an earlier sequence, so a later one may resume there
        self.latest_state = 0  # the position of the latest state that it has cached
        self.inherited: set[int] = set()  # positions before its own where its conversation may resume
        self.first_point = 0  # the earliest of those, which other conversations are the most likely to share
        # Where the prompt that ended with the user's latest message resumes. At the user's next, many templates
        # write all that follows it anew, without the reasoning.
        self.user_turn = 0
        self.shared = 0  # tokens in common with the closest earlier sequence
        self.continues = False  # that one was an earlier turn of its conversation
        self.expected = 0  # tokens that the cache would have, if it had kept all and that one's prompt had not changed

    @property
    def position(self) -> int:
        """Where its next chunk starts."""
        return self.launched.stop if self.launched else self.computed

    @property
    def prompt_ends(self) -> tuple[int, int]:
        """Where the next turn resumes, if its template opens this answer differently, and where this prompt does."""
        last = (self.prompt_length - 1) // BLOCK * BLOCK
        return max(0, last - BLOCK), last

    def awaited(self) -> Encoding | None:
        """The first encoding that its next chunks need, and that is not done."""
        position = self.position
        if position >= self.prompt_length:
            return None
        needed = (span.encoding for span in self.spans if span.stop > position and span.encoding)
        return next((encoding for encoding in needed if not encoding.done), None)

    def cut(self, stop: int) -> int:
        """The nearest place where its next chunk may stop, which is never inside a two-way span."""
        for span in self.spans:
            if span.two_way and span.start < stop < span.stop:
                return span.start if span.start > self.position else span.stop
        return stop

    def hash_blocks(self, count: int) -> list[bytes]:
        """At least `count` hashes. Each stands for all that the keys up to the end of its block depend on."""
        hashes = self.hashes
        for index in range(len(hashes), count):
            parent = hashes[-1] if hashes else self.root()
            for span in self.spans:
                if span.start // BLOCK == index:
                    seen = self.tokens[span.start : span.stop] if span.two_way else ()
                    parent = chain(chain(parent, [-2, *span.digest]), [span.start, span.stop, span.two_way, *seen])
            hashes.append(chain(parent, self.tokens[index * BLOCK : (index + 1) * BLOCK]))
        return hashes

    def hash_at(self, position: int) -> bytes:
        """Of the tokens before a position at which a block ends."""
        return self.hash_blocks(position // BLOCK)[position // BLOCK - 1]

    def root(self) -> bytes:
        """The hash of all that is neither a token nor a span. Sequences share nothing unless it is equal."""
        tenant = chain(b"tenant", map(ord, self.salt))
        return chain(tenant + self.weights.encode(), [-1, self.rotary_offset])
