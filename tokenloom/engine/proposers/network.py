"""What a draft model and a prediction head share: a token at a time, for as long as that is expected to pay."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tokenloom.engine.cache.allocation import ScheduledChunk
from tokenloom.engine.generation import Generation
from tokenloom.engine.proposers.costs import DraftCosts
from tokenloom.engine.proposers.lookup import agreement
from tokenloom.engine.proposers.proposer import Drafts, Openings
from tokenloom.engine.sequence import Sequence
from tokenloom.kernels.ops import AnyKernels, DeviceArray
from tokenloom.kernels.step import Chunk
from tokenloom.sampling.sampler import Sampler, SamplingBuilder

logger = logging.getLogger(__name__)

_MEMORY = 0.95  # how much of a running average stays at each update
# A sequence that accepts too few drafts still gets one now and then, for about this share of its time.
_PROBE_SHARE, _SHORTEST_PAUSE = 0.01, 16
_REST_SECONDS = 60  # after a failure


@dataclass(eq=False)
class Follower:
    """A sequence's latest draft, and how its earlier ones have held."""

    sampler: Sampler  # greedy, with the sequence's biases and penalties
    draft: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)  # the network's probability for each token of it
    drafted_after: int = 0  # how many tokens were known then
    # Running averages over the drafted tokens that were put to the test.
    accepted: float = 0.6
    confidence: float = 0.5
    tested: int = 6  # the starting values count as this many tokens

    def note(self, accepted: bool, confidence: float) -> None:
        self.tested += 1
        weight = max(1 - _MEMORY, 1 / self.tested)
        self.accepted += weight * (accepted - self.accepted)
        self.confidence += weight * (confidence - self.confidence)

    def chance(self, confidence: float) -> float:
        """That the target accepts a token, by the network's confidence and how that has held so far."""
        doubt = (1 - self.accepted) / max(1e-3, 1 - self.confidence)
        return max(0.0, 1 - doubt * (1 - confidence)) if doubt < 1 else confidence * self.accepted / self.confidence

    def is_due(self, length: int, cost: float) -> bool:
        pause = max(_SHORTEST_PAUSE, min(1, cost) / _PROBE_SHARE)
        return self.accepted >= cost or not self.drafted_after or length >= self.drafted_after + pause


class NetworkProposer(ABC):
    """A draft goes on for as long as its next token is expected to save more time than it takes."""

    fills_step = False
    name: str  # in the log

    def __init__(self, kernels: AnyKernels, vocabulary_size: int) -> None:
        self.costs = DraftCosts()
        self._kernels = kernels
        self._vocabulary_size = vocabulary_size
        self._followers: dict[Sequence, Follower] = {}
        self._rests_until = 0.0

    @property
    def untouched_bytes(self) -> int:
        """Of a cache of its own, that have never been used."""
        return 0

    @abstractmethod
    def _admit(self, sequence: Generation, chunk: ScheduledChunk, longest: int) -> bool:
        """Whether it can draft for a sequence that has this chunk in the coming step."""

    @abstractmethod
    def _next_chunk(self, sequence: Generation, chunk: ScheduledChunk, draft: list[int]) -> Chunk | None:
        """What the network reads next, or None if there is no room. Without outputs, it ends the draft."""

    @abstractmethod
    def _extend(self, chunks: list[Chunk]) -> DeviceArray:
        """The network's logits."""

    def _keep(self, sequence: Sequence, positions: int) -> None:  # noqa: B027
        """So many positions of what it has read, drafts included, have turned out right."""

    def _start_afresh(self) -> None:
        self._followers = {}

    def would_draft(self, sequences: list[Sequence]) -> bool:
        """For any of these, if their latest tokens were known."""
        cost, followers = self._token_cost(len(sequences)), self._followers
        due = (each not in followers or followers[each].is_due(len(each.tokens), cost) for each in sequences)
        return time.monotonic() >= self._rests_until and any(due)

    def release(self, sequence: Sequence) -> None:
        if sequence in self._followers:
            self._review(sequence)
            del self._followers[sequence]

    def propose(self, openings: Openings, rows: int) -> Drafts:
        """Decodes share the rows equally. A failure here costs no request its answer."""
        ready = {s: (chunk, most) for s, (chunk, most) in openings.items() if chunk.start >= s.prompt_length}
        if not 0 < len(ready) <= rows or time.monotonic() < self._rests_until:
            return {}
        try:
            return self._propose({s: (chunk, min(most, rows // len(ready))) for s, (chunk, most) in ready.items()})
        except Exception:
            logger.exception("The %s failed, and starts afresh in %d s", self.name, _REST_SECONDS)
            self._rests_until = time.monotonic() + _REST_SECONDS
            self._start_afresh()
            return {}

    def _token_cost(self, sequences: int) -> float:
        return self.costs.token_cost(sequences)

    def _propose(self, openings: Openings) -> Drafts:
        cost = self._token_cost(len(openings))
        followers = {s: follower for s, opening in openings.items() if (follower := self._due(s, *opening, cost))}
        survival = dict.fromkeys(followers, 1.0)  # the chance that all of a draft so far is accepted
        while survival:
            batch = {s: chunk for s in survival if (chunk := self._next_chunk(s, openings[s][0], followers[s].draft))}
            for sequence, token, confidence in self._run(batch):
                follower = followers[sequence]
                follower.draft.append(token)
                follower.confidences.append(confidence)
                follower.drafted_after = len(sequence.tokens)
                survival[sequence] *= min(1.0, follower.chance(confidence))
            # Time spent on drafting could have gone into steps, each of which yields more than one token.
            survival = {
                s: chance
                for s, chance in survival.items()
                if s in batch and batch[s].outputs and len(followers[s].draft) < openings[s][1]
                if chance * followers[s].accepted > cost * (1 + followers[s].accepted)
            }
        return {sequence: follower.draft for sequence, follower in followers.items() if follower.draft}

    def _due(self, sequence: Generation, chunk: ScheduledChunk, longest: int, cost: float) -> Follower | None:
        """None if it cannot draft for the sequence, or that does not pay."""
        if not self._admit(sequence, chunk, longest):
            return None
        if sequence not in self._followers:
            self._followers[sequence] = Follower(replace(sequence.sampler, temperature=0.0, logprobs=0))
        self._review(sequence)
        follower = self._followers[sequence]
        return follower if follower.is_due(len(sequence.tokens), cost) else None

    def _review(self, sequence: Sequence) -> None:
        """Learn from what the target accepted of the last draft."""
        follower, tokens = self._followers[sequence], sequence.tokens
        accepted = agreement(follower.draft, tokens[follower.drafted_after : -1]) if follower.draft else 0
        for index, confidence in enumerate(follower.confidences[: accepted + 1]):
            follower.note(index < accepted, confidence)
        self._keep(sequence, min(follower.drafted_after + accepted if follower.draft else len(tokens), len(tokens) - 1))
        follower.draft, follower.confidences = [], []

    def _run(self, batch: dict[Generation, Chunk]) -> Iterable[tuple[Generation, int, float]]:
        if not batch:
            return []
        began = time.perf_counter()
        logits = self._extend(list(batch.values()))
        drafting, sampling = [sequence for sequence, chunk in batch.items() if chunk.outputs], SamplingBuilder()
        if not drafting:
            return []
        for sequence in drafting:
            follower = self._followers[sequence]
            sampling.sample(follower.sampler, sequence.tokens, sequence.prompt_length, follower.draft)
        sampled = self._kernels.sample(logits, self._vocabulary_size, sampling.build())()
        if all(chunk.speculative_tokens or chunk.stop - chunk.start <= 2 for chunk in batch.values()):
            self.costs.note_pass(time.perf_counter() - began)
        if sampled.tokens.min() < 0:
            raise FloatingPointError("Its logits are not finite.")
        return zip(drafting, sampled.tokens.tolist(), map(math.exp, sampled.logprobs.tolist()), strict=True)
