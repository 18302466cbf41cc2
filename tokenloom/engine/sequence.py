"""One request on its way through the engine."""

import itertools
import time
from array import array
from dataclasses import dataclass, field

from tokenloom.engine.drafts import Drafter
from tokenloom.engine.output import Finish, FinishReason, Output, Timing, Usage
from tokenloom.errors import GenerationError
from tokenloom.kernels.step import Chunk, Draw, Pick
from tokenloom.sampling.guide import Guide
from tokenloom.sampling.sampler import Sampler
from tokenloom.sampling.text import TextStream

_ids = itertools.count()


@dataclass(eq=False, kw_only=True)
class Sequence:
    """`tokens` are known; the first `computed` are in the cache; the first `settled` need no more logits.

    Without log-probabilities every known token is settled. With them, a token that was not sampled (a prompt's,
    or one that a constraint forced) is settled by the logits of the position before it.
    """

    tokens: list[int]
    max_length: int
    pieces: list[bytes]
    sampler: Sampler = field(default_factory=Sampler)
    end_tokens: frozenset[int] = frozenset()
    guide: Guide | None = None
    text: TextStream = field(default_factory=TextStream)
    echo: str = ""
    score_prompt: bool = False
    bidirectional: bool = False
    salt: str = ""
    adapter: int = 0
    arrived: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.id = next(_ids)
        self.prompt_length = len(self.tokens)
        self.settled = 1 if self.score_prompt else self.prompt_length
        self.ending: FinishReason | None = None  # set once no more tokens will come
        self.drafter = Drafter()
        self.warnings: tuple[str, ...] = getattr(self.guide, "warnings", ())

        # The scheduler's.
        self.computed = 0
        self.blocks = array("i")
        self.keys: list[bytes] = []  # of the full blocks, as far as they have been hashed
        self.shared = 0  # how many blocks have been offered to the prefix cache
        self.cached_tokens = 0
        self.chunk_limit = 2**31
        self.started: float | None = None

        self._first_token: float | None = None
        self._published = self.prompt_length
        self._prompt_scores: list[Pick] = []
        self._output = self._new_output(self.echo)
        self._output.prompt_scores = self._prompt_scores if self.score_prompt else None
        self._append(self.guide.begin() if self.guide else [])
        self._publish()

    @property
    def goal(self) -> int:
        """How many positions must be computed before another token can be sampled, or the answer is over."""
        return len(self.tokens) - (self.ending is not None)

    @property
    def done(self) -> bool:
        return self.ending is not None and self.settled == len(self.tokens)

    def chunk(self, stop: int, draft: list[int]) -> Chunk:
        stop += len(draft)
        outputs = max(0, stop - max(self.computed, self.settled - 1))
        prefix = self.prompt_length if self.bidirectional else 0
        tokens = self.tokens + draft if draft else self.tokens
        return Chunk(self.id, tokens, self.computed, stop, self.blocks, prefix, outputs)

    def draws(self, chunk: Chunk) -> list[Draw]:
        """One for each of the chunk's output rows: it scores a known token, or samples a new one."""
        return [
            Draw(self.tokens[position], logprobs=self.sampler.logprobs)
            if position < len(self.tokens)
            else self.sampler.draw(
                chunk.tokens, self.prompt_length, position, self.guide.mask() if self.guide else None
            )
            for position in range(chunk.stop - chunk.outputs + 1, chunk.stop + 1)
        ]

    def advance(self, chunk: Chunk, picks: list[Pick]) -> None:
        known = len(self.tokens)
        for position, pick in enumerate(picks, chunk.stop - chunk.outputs + 1):
            if pick.token < 0:
                self.computed = 0  # the fault may lie in any of its blocks, so none stays in the prefix cache
                raise GenerationError(
                    f"The model's logits for position {position:,} are not finite, or allow no token."
                )
            if position >= known:
                self._append(self.guide.advance(pick.token) if self.guide else [pick.token])
            # A guide may put another token in the sampled one's place, which the next step then scores.
            if position == self.settled and self.tokens[position : position + 1] == [pick.token]:
                (self._prompt_scores if position < self.prompt_length else self._output.scores).append(pick)  # type: ignore[union-attr]
                self.settled += 1
            self._publish()
            # The rows after a wrong guess were computed from a token that is not in the answer.
            if self.done or chunk.tokens[position : position + 1] != [pick.token]:
                break
        if chunk.stop > known:
            self.drafter.review(chunk.stop - known, len(self.tokens) - known - 1)
        self.computed = min(chunk.stop, self.settled - 1)

    def take_output(self) -> Output | None:
        """What has been published since the last call, if anything."""
        if self.settled < self.prompt_length or not (self._output.token_ids or self.done):
            return None
        output, self._output = self._output, self._new_output()
        self._first_token = self._first_token or time.monotonic()
        if self.ending and self.done:
            output.text += self.text.finish()
            now = time.monotonic()
            moments = (self.started or now, self._first_token, now)
            timing = Timing(*(round(1000 * (moment - self.arrived), 2) for moment in moments))
            usage = Usage(self.prompt_length, len(self.tokens) - self.prompt_length, self.cached_tokens)
            output.finish = Finish(
                self.ending,
                self.sampler.seed,
                usage,
                timing,
                bool(self.guide and self.guide.steered),
                self.text.stop_string,
                self.warnings,
            )
        return output

    def _new_output(self, text: str = "") -> Output:
        return Output(self.id, text, scores=[] if self.sampler.logprobs >= 0 else None)

    def _append(self, tokens: list[int]) -> None:
        self.tokens += tokens
        if (self.guide and self.guide.finished) or (tokens and tokens[-1] in self.end_tokens):
            self.ending = "stop"
        elif len(self.tokens) - self.prompt_length >= self.max_length:
            self.ending = "length"
        if self.sampler.logprobs < 0:
            self.settled = len(self.tokens)

    def _publish(self) -> None:
        while self._published < self.settled:
            token = self.tokens[self._published]
            self._published += 1
            self._output.token_ids.append(token)
            if token not in self.end_tokens:
                self._output.text += self.text.push(self.pieces[token])
            if self.text.stopped:
                del self.tokens[self._published :]
                self.ending, self.settled = "stop", self._published
