"""A sequence that generates: which of its tokens are known, and how the next is chosen."""

from dataclasses import dataclass, field
from typing import Any

from tokenloom.engine.answer import Answer
from tokenloom.engine.cache.allocation import ScheduledChunk
from tokenloom.engine.output import Finish, FinishReason, Output, Usage
from tokenloom.engine.sequence import NO_LIMIT, Sequence
from tokenloom.errors import GenerationError
from tokenloom.kernels.sampling import SampledBatch
from tokenloom.sampling.guide import Guide
from tokenloom.sampling.sampler import Sampler, SamplingBuilder


@dataclass(eq=False, kw_only=True)
class Generation(Sequence):
    """The first `scored_tokens` of its tokens need no more logits.

    Without log-probabilities that is all of them. With them, a token that was not sampled (a prompt's, or one that
    a constraint forced) is scored by the logits of the position before it. Only scored tokens are published.
    """

    max_length: int
    answer: Answer
    sampler: Sampler = field(default_factory=Sampler)
    end_tokens: frozenset[int] = frozenset()
    guide: Guide | None = None
    min_tokens: int = 0
    early_mask: Any = None  # allows every token but the end tokens, until `min_tokens` are there
    score_prompt: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.longest += self.max_length
        if self.score_prompt:
            self.scored_tokens = 1
        self._scores = self.sampler.logprobs >= 0
        # A guide may put another token in the sampled one's place, and scoring that takes the same logits again.
        self.rewinds = self._scores and self.guide is not None
        self._plain = not (self._scores or self.guide or self.min_tokens)  # a sampled token is simply the next token
        self._last_masked = NO_LIMIT  # the last position of its chunk that was sampled with the right mask

        self.answer.new_scores = [] if self._scores else None
        self.answer.prompt_scores = [] if self.score_prompt else None
        self.answer.min_tokens = self.min_tokens
        if self.guide and self.answer.text.stops:
            self.answer.text.stops.may_stop = self.guide.may_stop
        self._append(self.guide.begin() if self.guide else [])
        self._publish()

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.guide.warnings if self.guide else ()

    def add_sampling_rows(self, chunk: ScheduledChunk, sampling: SamplingBuilder) -> None:
        """One for each of the chunk's output rows: it scores a known token, or samples a new one."""
        tokens, sampler = self.tokens, self.sampler
        known = len(tokens)
        if self._plain and chunk.outputs == 1:
            sampling.sample(sampler, tokens, self.prompt_length)
            return
        draft = (
            list(chunk.speculative_tokens[len(chunk.speculative_tokens) - (chunk.stop - known) :])
            if chunk.stop > known
            else []
        )
        masks: list[Any] = [None] * (1 + len(draft))
        if self.guide and chunk.stop >= known:
            masks = self.guide.masks(draft) if draft else [self.guide.mask()]
        self._last_masked = known + len(masks) - 1
        for position in range(chunk.stop - chunk.outputs + 1, chunk.stop + 1):
            if position < known:
                sampling.score(tokens[position], sampler.logprobs)
            elif position > self._last_masked:
                sampling.skip(1)
            else:
                mask = self._without_end(masks[position - known], position)
                sampling.sample(sampler, tokens, self.prompt_length, draft[: position - known], mask)

    def advance(self, chunk: ScheduledChunk, sampled_ids: list[int], sampled: SampledBatch | None) -> int:
        """Take the chunk's rows of a step's sampled tokens. Returns how many positions in the cache are right."""
        if self._plain and chunk.outputs == 1 and (token := sampled_ids[chunk.last_row]) >= 0:
            self._take_plain(token)
            return chunk.stop
        tokens, speculative_tokens = self.tokens, chunk.speculative_tokens
        first_speculative = chunk.stop - len(speculative_tokens)
        position = chunk.stop - chunk.outputs
        for row in range(chunk.last_row - chunk.outputs + 1, chunk.last_row + 1):
            # The rows from a wrong speculative token on were computed from a token that is not in the answer.
            if position >= first_speculative and speculative_tokens[position - first_speculative] != tokens[position]:
                break
            position += 1
            token, is_new = sampled_ids[row], position == len(tokens)
            if is_new and chunk.drafted and position > self._last_masked:
                break
            if token < 0 and (is_new or position == self.scored_tokens):
                raise GenerationError(
                    f"The model's logits for position {position:,} are not finite, or allow no token."
                )
            if is_new:
                self._append(self.guide.advance(token) if self.guide else [token])
            if sampled and position == self.scored_tokens and tokens[position : position + 1] == [token]:
                scores = self.answer.prompt_scores if position < self.prompt_length else self.answer.new_scores
                scores.append(sampled.token(row, self.sampler.logprobs))  # type: ignore[union-attr]
                self.scored_tokens += 1
            self._publish()
            if self.ending and self.scored_tokens == len(tokens):
                break
        return min(position, self.scored_tokens - 1)

    def take_output(self) -> Output | None:
        """What has been published since the last call, if anything."""
        if self.ending and self.scored_tokens == len(self.tokens):
            self.answer.text.finish()
            output = self.answer.take(self.id)
            output.finish = self._finish(self.ending)
            return output
        return self.answer.take(self.id) if self.answer.new_tokens else None

    def _finish(self, reason: FinishReason) -> Finish:
        usage = Usage(self.prompt_length, self.answer.length, self.stats.cached_tokens)
        steered = bool(self.guide and self.guide.steered)
        stop_string = stops.found if (stops := self.answer.text.stops) else None
        timing = self.stats.timing(self.answer.first_token)
        return Finish(reason, self.sampler.seed, usage, timing, steered, stop_string, self.warnings)

    def _without_end(self, mask: Any, position: int) -> Any:
        """A constraint that allows nothing but an end token comes before `min_tokens`."""
        if position - self.prompt_length >= self.min_tokens:
            return mask
        both = self.early_mask if mask is None else mask & self.early_mask
        return both if both.any() else mask

    def _take_plain(self, token: int) -> None:
        """`_append` and `_publish` in one, for what most sequences do in most steps."""
        self.tokens.append(token)
        self.scored_tokens += 1
        if token in self.end_tokens:
            self.ending = "stop"
        elif self.scored_tokens >= self.longest:
            self.ending = "length"
        if self.answer.publish(token, self.ending is not None):
            self.ending = "stop"

    def _append(self, new: list[int]) -> None:
        tokens = self.tokens
        tokens += new
        if (self.guide and self.guide.finished) or (new and new[-1] in self.end_tokens):
            self.ending = "stop"
        elif len(tokens) >= self.longest:
            self.ending = "length"
        if not self._scores:
            self.scored_tokens = len(tokens)

    def _publish(self) -> None:
        tokens, answer = self.tokens, self.answer
        while (published := self.prompt_length + answer.length) < self.scored_tokens:
            if answer.publish(tokens[published], self.ending is not None and published + 1 == len(tokens)):
                del tokens[published + 1 :]
                self.ending, self.scored_tokens = "stop", published + 1


GenerationBatch = list[tuple[Generation, ScheduledChunk]]
