"""Drafts from a smaller model with the same vocabulary, which has a cache of its own."""

import logging
import math
import time
from dataclasses import dataclass, field, replace

from tokenloom.engine.cache.allocation import Allocation, ScheduledChunk
from tokenloom.engine.generation import Generation
from tokenloom.engine.policy import Policy
from tokenloom.engine.proposers.lookup import agreement
from tokenloom.engine.proposers.proposer import Drafts, Openings
from tokenloom.engine.sequence import Sequence
from tokenloom.models.model import EngineModel
from tokenloom.sampling.sampler import Sampler, SamplingBuilder

logger = logging.getLogger(__name__)

_MEMORY = 0.95  # how much of a running average stays at each update
_PROBE_EVERY = 16  # steps between drafts for a sequence that accepts too few of them
_REST_SECONDS = 60  # after a failure
_ROW_COST = 0.03  # what one more row adds to the target's step, as a share of it


@dataclass(eq=False)
class _Follower:
    """A sequence as the draft model has it."""

    allocation: Allocation
    sampler: Sampler  # greedy, with the sequence's biases and penalties
    chunks: list[ScheduledChunk] = field(default_factory=list)  # of the last draft, not yet known to be right
    draft: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)  # the draft model's probability for each token of it
    drafted_after: int = 0  # how many tokens were known then
    # Running averages over the drafted tokens that were put to the test.
    accepted: float = 0.6
    confidence: float = 0.5
    tested: int = 6  # the starting values count as this many tokens
    skipped: int = 0

    def note(self, accepted: bool, confidence: float) -> None:
        self.tested += 1
        weight = max(1 - _MEMORY, 1 / self.tested)
        self.accepted += weight * (accepted - self.accepted)
        self.confidence += weight * (confidence - self.confidence)

    def chance(self, confidence: float) -> float:
        """That the target accepts a token, by the draft model's confidence and how that has held so far."""
        doubt = (1 - self.accepted) / max(1e-3, 1 - self.confidence)
        return max(0.0, 1 - doubt * (1 - confidence)) if doubt < 1 else confidence * self.accepted / self.confidence


class DraftModel:
    """A draft goes on for as long as its next token is expected to save more time than it takes."""

    fills_step = False

    def __init__(self, model: EngineModel, policy: Policy, vocabulary_size: int, weights: str = "") -> None:
        self.model = model
        self._weights = weights
        self._policy = policy
        self._vocabulary_size = vocabulary_size
        self._cache = policy.cache_manager()
        self._followers: dict[Sequence, _Follower] = {}
        self._pass_seconds = self._step_seconds = self._launch_seconds = 0.0
        self._rests_until = 0.0
        model.allocate(policy.cache)

    @property
    def untouched_bytes(self) -> int:
        return self.model.cache_layout.bytes_of(self._cache.untouched)

    def note_target_time(self, seconds: float, *, launched: bool) -> None:
        """A step's time comes in two parts if it is launched in one call and collected in the next."""
        if launched and self._launch_seconds:
            self._step_seconds = _averaged(self._step_seconds, self._launch_seconds)
        self._launch_seconds = seconds if launched else self._launch_seconds + seconds

    def release(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence, None):
            self._review(follower)
            self._cache.free(follower.allocation)

    def propose(self, openings: Openings, rows: int) -> Drafts:
        """Decodes whose latest token is known share the rows equally. A failure here costs no request its answer."""
        ready = {
            sequence: most
            for sequence, (chunk, most) in openings.items()
            if chunk.start >= sequence.prompt_length and not chunk.speculative_tokens
        }
        if not 0 < len(ready) <= rows or time.monotonic() < self._rests_until:
            return {}
        try:
            return self._propose({sequence: min(most, rows // len(ready)) for sequence, most in ready.items()})
        except Exception:
            logger.exception("The draft model failed, and starts afresh in %d s", _REST_SECONDS)
            self._rests_until = time.monotonic() + _REST_SECONDS
            self._cache, self._followers = self._policy.cache_manager(), {}
            return {}

    def _token_cost(self) -> float:
        """What it takes to draft a token and to check it, as a share of the target's step."""
        return _ROW_COST + (self._pass_seconds / self._step_seconds if self._step_seconds else 0)

    def _propose(self, longest: dict[Generation, int]) -> Drafts:
        cost = self._token_cost()
        followers = {s: follower for s in longest if (follower := self._follower(s, longest[s], cost))}
        survival = dict.fromkeys(followers, 1.0)  # the chance that all of a draft so far is accepted
        while survival:
            batch = {s: chunk for s in survival if (chunk := self._next_chunk(followers[s]))}
            for sequence, token, confidence in self._run(batch):
                follower = followers[sequence]
                follower.draft.append(token)
                follower.confidences.append(confidence)
                survival[sequence] *= min(1.0, follower.chance(confidence))
            # Time spent on drafting could have gone into steps, each of which yields more than one token.
            survival = {
                s: chance
                for s, chance in survival.items()
                if s in batch and batch[s].outputs and len(followers[s].draft) < longest[s]
                if chance * followers[s].accepted > cost * (1 + followers[s].accepted)
            }
        return {sequence: follower.draft for sequence, follower in followers.items() if follower.draft}

    def _follower(self, sequence: Generation, longest: int, cost: float) -> _Follower | None:
        """None if the sequence is too long for the draft model, or drafts for it do not pay."""
        length = len(sequence.tokens)
        follower = self._followers.get(sequence)
        if length + longest > min(self.model.context, self._policy.rotary_switch or math.inf):
            self.release(sequence)
            return None
        if follower is None:
            allocation = Allocation(sequence.id, sequence.tokens, salt=sequence.salt, weights=self._weights)
            if len(self._followers) >= self._policy.max_running or not self._cache.admit(
                allocation, length, length - 1
            ):
                return None
            sampler = replace(sequence.sampler, temperature=0.0, logprobs=0)
            follower = self._followers[sequence] = _Follower(allocation, sampler)
        self._review(follower)
        follower.drafted_after = length
        follower.skipped = (follower.skipped + 1) % _PROBE_EVERY if follower.accepted < cost else 0
        return None if follower.skipped else follower

    def _review(self, follower: _Follower) -> None:
        """Keep the cache of what the target accepted of the last draft, and learn from it."""
        allocation, known = follower.allocation, follower.drafted_after
        accepted = agreement(follower.draft, allocation.tokens[known:-1])
        for index, confidence in enumerate(follower.confidences[: accepted + 1]):
            follower.note(index < accepted, confidence)
        for chunk in follower.chunks:
            right = chunk.stop <= min(known + accepted, len(allocation.tokens) - 1)
            self._cache.commit(allocation, chunk, chunk.stop if right else allocation.computed)
        follower.chunks, follower.draft, follower.confidences = [], [], []

    def _next_chunk(self, follower: _Follower) -> ScheduledChunk | None:
        """The last drafted token, or what the draft model has yet to read, a step's worth at a time."""
        allocation = follower.allocation
        end = len(allocation.tokens) + len(follower.draft)
        stop = min(end, allocation.position + self._policy.step_tokens)
        if chunk := self._cache.extend(allocation, stop, int(stop == end), follower.draft[-1:]):
            follower.chunks.append(chunk)
        return chunk

    def _run(self, batch: dict[Generation, ScheduledChunk]) -> list[tuple[Generation, int, float]]:
        if not batch:
            return []
        began = time.perf_counter()
        logits = self.model.extend(list(batch.values()))
        drafting, sampling = [sequence for sequence, chunk in batch.items() if chunk.outputs], SamplingBuilder()
        if not drafting:
            return []
        for sequence in drafting:
            follower = self._followers[sequence]
            sampling.sample(follower.sampler, sequence.tokens, sequence.prompt_length, follower.draft)
        sampled = self.model.kernels.sample(logits, self._vocabulary_size, sampling.build())()
        if all(chunk.speculative_tokens or chunk.stop - chunk.start <= 2 for chunk in batch.values()):
            self._pass_seconds = _averaged(self._pass_seconds, time.perf_counter() - began)
        if sampled.tokens.min() < 0:
            raise FloatingPointError("Its logits are not finite.")
        return list(zip(drafting, sampled.tokens.tolist(), map(math.exp, sampled.logprobs.tolist()), strict=True))


def _averaged(average: float, value: float) -> float:
    return _MEMORY * average + (1 - _MEMORY) * value if average else value
