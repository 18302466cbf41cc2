"""What the scheduler knows of a piece of work: its tokens, its place in the cache, and whose it is."""

import itertools
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from tokenloom.engine.cache.allocation import Allocation
from tokenloom.engine.output import FinishReason, Output, Timing
from tokenloom.kernels.step import Span

NO_LIMIT = 2**31

_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Share:
    """What a tenant or a request has of the engine."""

    keyless: bool = False  # a tenant that is one request
    running: int = 0  # sequences
    last_start: int = 0  # the scheduler's turn at which one of them last began to run
    debt: float = 0.0  # prefill tokens that it has had beyond its share, or if negative short of it


@dataclass(slots=True)
class SequenceStats:
    """For its usage, its timing and the log."""

    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None
    cached_tokens: int = 0  # of the prompt
    parted_at: int | None = None  # if it missed the cache: its tokens in common with an earlier one of its scope

    def timing(self, first_token: float | None = None) -> Timing:
        now = time.monotonic()
        moments = (self.started or now, first_token or now, now)
        return Timing(*(round(1000 * (moment - self.arrived), 2) for moment in moments))


@dataclass(eq=False, kw_only=True)
class Sequence(ABC):
    """`tokens` are known. The model's output is still wanted at each position from `scored_tokens - 1` on.

    There are two kinds: a `Generation`, whose tokens grow, and a `Pooling`.
    """

    tokens: list[int]
    spans: tuple[Span, ...] = ()
    priority: int = 0
    salt: str = ""
    weights: str = ""
    adapter: int = 0
    after_tool: bool = False
    stats: SequenceStats = field(default_factory=SequenceStats)

    def __post_init__(self) -> None:
        self.id = next(_ids)
        self.prompt_length = self.longest = self.scored_tokens = len(self.tokens)
        self.ending: FinishReason | None = None  # set once no more tokens will come
        self.rewinds = False  # its last position may have to be computed again
        self.allocation = Allocation(
            self.id, self.tokens, salt=self.salt, weights=self.weights, adapter=self.adapter, spans=self.spans
        )

        # The scheduler's.
        self.tenant_share, self.request_share = Share(keyless=True), Share()
        self.preemptions = 0
        self.last_step = 0
        self.chunk_limit = NO_LIMIT

    @property
    def tokens_to_compute(self) -> int:
        """How many positions must be in the cache before another token can be sampled, or the answer is over."""
        return len(self.tokens) - (self.ending is not None)

    @property
    def done(self) -> bool:
        return self.ending is not None and self.scored_tokens == len(self.tokens)

    @abstractmethod
    def take_output(self) -> Output | None:
        """What is new for its caller since the last call, if anything."""
