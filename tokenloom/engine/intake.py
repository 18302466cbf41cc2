"""From a request to a sequence. Every refusal that needs the model is made here, off the worker."""

import secrets
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenloom.engine.answer import Answer
from tokenloom.engine.defaults import ModelDefaults
from tokenloom.engine.generation import Generation
from tokenloom.engine.pooling import Pooling, PoolingRequest
from tokenloom.engine.prompt import Prompt
from tokenloom.engine.request import Request
from tokenloom.engine.sequence import Sequence, SequenceStats
from tokenloom.errors import ContextLengthError, FieldName, RequestError
from tokenloom.kernels.step import Span
from tokenloom.sampling.detokenizer import Detokenizer
from tokenloom.sampling.sampler import Sampler, best_share
from tokenloom.sampling.stops import StopStrings
from tokenloom.tokenizer.vocabulary import TooManyTokens, Vocabulary

if TYPE_CHECKING:
    from tokenloom.constraints import Compiler

_SUPPRESSED = -1e9  # as a bias. It is finite, so that a constraint that allows no other token can still be met.


def random_seed() -> int:
    """Small enough for JavaScript to hold exactly, even after a choice's index is added."""
    return secrets.randbelow(2**52)


class Intake:
    """Thread-safe."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        context: int,
        bidirectional: bool,
        *,
        adapters: Mapping[str, int] | None = None,
        default_adapter: int = 0,
        identities: Mapping[int, str] | None = None,
        defaults: ModelDefaults | None = None,
        base: "Intake | None" = None,
    ) -> None:
        """An adapter's intake uses the compiler of its `base`, which has the same table of tokens."""
        self._base = base
        self.vocabulary = vocabulary
        self.context = context
        self.bidirectional = bidirectional
        self.adapters = adapters or {}
        self._default_adapter = default_adapter
        self._identities = identities or {0: ""}
        self._defaults = defaults or ModelDefaults({})
        self._suppressed = {token: _SUPPRESSED for token in self._defaults.suppressed if 0 <= token < vocabulary.size}
        self._compiler: Compiler | None = None
        self._lock = threading.Lock()

    def compiler(self) -> "Compiler":
        if self._base:
            return self._base.compiler()
        with self._lock:
            if self._compiler is None:
                from tokenloom.constraints import Compiler

                self._compiler = Compiler(self.vocabulary)
            return self._compiler

    def prepare(self, request: Request | PoolingRequest, arrived: float | None = None) -> Sequence:
        stats = SequenceStats(arrived or time.monotonic())
        return self._generation(request, stats) if isinstance(request, Request) else self._pooling(request, stats)

    def _generation(self, request: Request, stats: SequenceStats) -> Generation:
        vocabulary = self.vocabulary
        request = self._defaults.fill(request)
        adapter = self._adapter(request.adapter)
        if request.prompt_logprobs and (self.bidirectional or request.token_healing):
            cause = "this model reads its prompt in both directions" if self.bidirectional else "of token_healing"
            raise RequestError("echo", f"a prompt's log-probabilities would mean nothing, because {cause}.")
        tokens = self.tokenize(request.prompt, request.add_special_tokens is not False)
        max_length = self._budget(request, len(tokens))
        echo = ""
        if request.echo:
            echo = request.prompt if isinstance(request.prompt, str) else vocabulary.decode(tokens)
        sampler, end_tokens = self._sampler(request), self._end_tokens(request)
        # A guide decides for itself where a constrained answer ends, even if an end token is also plain text.
        ends = frozenset() if request.constrained else end_tokens
        healed = b""
        # A special token has no text to heal, and the model needs at least one token to go on from.
        # An end token would end the answer as soon as it was written again.
        healable = len(tokens) > 1 and vocabulary.pieces[tokens[-1]] and tokens[-1] not in ends
        if request.token_healing and max_length and healable:
            healed = vocabulary.pieces[tokens.pop()]
        guide = None
        if request.compiled:
            guide = request.compiled.guide(max_length, end_tokens)
        elif request.constraint or healed:
            guide = self.compiler().compile(
                request.constraint,
                budget=max_length,
                finish_match=request.finish_match,
                end_tokens=end_tokens,
                prefix=healed,
            )
        return Generation(
            tokens=tokens,
            spans=self._spans(Prompt(tokens, request.prompt.spans if isinstance(request.prompt, Prompt) else ())),
            stats=stats,
            max_length=max_length,
            answer=self._answer(request, end_tokens, len(healed), echo),
            sampler=sampler,
            end_tokens=ends,
            guide=guide,
            min_tokens=request.min_tokens or 0,
            early_mask=self._mask_without(end_tokens) if request.min_tokens else None,
            score_prompt=request.prompt_logprobs,
            priority=request.priority or 0,
            salt=request.cache_scope,
            weights=self._identities[adapter],
            adapter=adapter,
            after_tool=isinstance(request.prompt, Prompt) and request.prompt.after_tool,
        )

    def _pooling(self, request: PoolingRequest, stats: SequenceStats) -> Pooling:
        adapter = self._adapter(request.adapter)
        return Pooling(
            tokens=request.tokens,
            spans=self._spans(Prompt(request.tokens)),
            stats=stats,
            rows=request.rows,
            priority=request.priority,
            salt=request.cache_scope,
            weights=self._identities[adapter],
            adapter=adapter,
        )

    def _spans(self, prompt: Prompt) -> tuple[Span, ...]:
        return tuple((prompt.read_both_ways() if self.bidirectional else prompt).spans)

    def _answer(self, request: Request, end_tokens: frozenset[int], healed: int, echo: str) -> Answer:
        keep_stop, show_special = bool(request.include_stop_str_in_output), request.skip_special_tokens is False
        compiled, vocabulary = request.compiled, self.vocabulary
        special_text = vocabulary.special_text
        if request.constraint and not compiled and show_special:
            special_text = {token: text for token, text in special_text.items() if token not in end_tokens}
        return Answer(
            text=Detokenizer(
                compiled.token_bytes if compiled else vocabulary.pieces,
                special_text,
                show_special=show_special,
                stops=StopStrings(request.stop_strings, keep_stop) if request.stop_strings else None,
                line_limits=request.line_limits,
                skip=healed,
                decoding=vocabulary.decoding if request.stands_alone else None,
            ),
            # A constraint's match may end in the text of an end token.
            silent_end_tokens=frozenset() if (request.constraint or keep_stop) and not compiled else end_tokens,
            echo=echo,
        )

    def _mask_without(self, tokens: frozenset[int]) -> NDArray[np.int32]:
        allowed = np.ones(-(-self.vocabulary.width // 32) * 32, bool)
        allowed[list(tokens)] = False
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def tokenize(self, prompt: object, add_special_tokens: bool = True) -> list[int]:
        vocabulary = self.vocabulary
        if isinstance(prompt, str):
            try:
                tokens = vocabulary.encode(prompt, start=add_special_tokens, limit=self.context)
            except TooManyTokens as error:
                problem = f"has {len(prompt):,} characters, more than the context's {self.context:,} tokens can hold."
                raise ContextLengthError(
                    "prompt", problem, context=self.context, prompt_tokens=error.at_least
                ) from None
            if not tokens:
                if (start := vocabulary.tokenizer.role("bos_token")) is None:
                    raise RequestError("prompt", "is empty, and this model has no start token to begin from.")
                tokens = [start]
        else:
            tokens = list(prompt.tokens if isinstance(prompt, Prompt) else prompt)  # type: ignore[call-overload]
        self._check_length(len(tokens))
        # All at once, since a loop in Python over a long prompt would hold up every stream.
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < vocabulary.size:
            return tokens
        return [self._token("prompt", token) for token in tokens]

    def _check_length(self, length: int) -> None:
        if length > self.context:
            problem = f"has {length:,} tokens and the context holds {self.context:,}."
            raise ContextLengthError("prompt", problem, context=self.context, prompt_tokens=length)

    def _adapter(self, name: str | None) -> int:
        if name is not None and name not in self.adapters:
            served = f"The adapters are {', '.join(self.adapters)}." if self.adapters else "Serve one with --lora."
            raise RequestError("adapter", f"there is no adapter named {name!r:.80}. {served}")
        return self.adapters[name] if name else self._default_adapter

    def _token(self, param: str, token: object) -> int:
        if type(token) is not int or not 0 <= token < self.vocabulary.size:
            shown = f"{token!r:.40}" if isinstance(token, str) or (type(token) is int and abs(token) < 2**64) else "one"
            raise RequestError(
                param, f"token ids run from 0 to {self.vocabulary.size - 1:,}, and {shown} is not such an id."
            )
        return token

    def _budget(self, request: Request, prompt_length: int) -> int:
        room, least = self.context - prompt_length, request.min_tokens or 1
        if request.max_length is None and room >= least:
            return min(room, max(request.default_max_length or room, least))
        if request.max_length is None or request.max_length > room:
            wanted = request.max_length or request.min_tokens
            raise ContextLengthError(
                "max_length" if request.max_length else "min_tokens" if room else "prompt",
                f"the prompt has {prompt_length:,} tokens and the context holds {self.context:,}, "
                f"so at most {room:,} can be added" + (f", not {wanted:,}." if wanted else "."),
                context=self.context,
                prompt_tokens=prompt_length,
                max_tokens=wanted or 1,
            )
        return request.max_length

    def _end_tokens(self, request: Request) -> frozenset[int]:
        if request.end_tokens is None:
            return self.vocabulary.end_tokens
        ends = frozenset(self._token("eos", self._named(e) if isinstance(e, str) else e) for e in request.end_tokens)
        # A token with no text is never part of a match, and a guide allows it only once the match is whole.
        textual = [token for token in ends - self.vocabulary.end_tokens if self.vocabulary.pieces[token]]
        if textual and (constraint := request.constraint):
            problem = f"token {min(textual):,} is text and could cut a match short, so it cannot be combined with "
            raise RequestError("eos", problem, FieldName(constraint.kind), ". Use stop, which waits for one.")
        return ends

    def _named(self, text: str) -> int:
        """The token with this text. The table comes first, as some tokenizers would put a space before it."""
        pieces, piece = self.vocabulary.pieces, text.encode(errors="replace")
        tokens = self.vocabulary.encode(piece.decode(), start=False)
        exact = len(tokens) == 1 and (tokens[0] >= len(pieces) or pieces[tokens[0]] in (piece, b""))
        if piece and not exact and piece in pieces:
            return len(pieces) - 1 - pieces[::-1].index(piece)  # the last, since byte tokens come before words
        if len(tokens) != 1:
            raise RequestError("eos", f"{text!r:.40} is {len(tokens):,} tokens, not one. For longer text, use stop.")
        return tokens[0]

    def _sampler(self, request: Request) -> Sampler:
        cuts = [request.top_k or 0]
        if request.filter_thres is not None:
            cuts.append(best_share(request.filter_thres, self.vocabulary.width))
        bias = {}
        for key, value in (request.logit_bias or {}).items():
            is_number = isinstance(key, str) and key.isdecimal() and len(key) < 20
            bias[self._token("logit_bias", int(key) if is_number else key)] = value
        return Sampler(
            seed=random_seed() if request.seed is None else request.seed,
            temperature=(request.temperature or 1.0) if request.sampled else 0.0,
            top_k=min((cut for cut in cuts if 0 < cut < self.vocabulary.size), default=0),
            top_p=1.0 if request.top_p is None else request.top_p,
            min_p=request.min_p or 0.0,
            repetition_penalty=request.repetition_penalty or 1.0,
            presence_penalty=request.presence_penalty or 0.0,
            frequency_penalty=request.frequency_penalty or 0.0,
            penalty_window=request.penalty_window,
            logit_bias=bias | self._suppressed,
            logprobs=request.top_logprobs if request.logprobs or request.prompt_logprobs else -1,
        )
