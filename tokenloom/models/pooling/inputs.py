"""From texts, or a query and documents, to the tokens that sentence-transformers would give the model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers

from tokenloom.errors import ContextLengthError
from tokenloom.tokenizer import Tokenizer
from tokenloom.tokenizer.long_text import encoder_of, token_runs


class Tokenized(NamedTuple):
    tokens: list[int]  # cut to the limit
    length: int  # before the cut
    whole: bool = True  # the text was read to its end; otherwise `length` is a lower bound


class _Reading:
    """A text that is tokenized until it is known to pass a limit. It keeps no more tokens than that."""

    def __init__(self, runs: Iterator[list[int]], limit: int, keeps_end: bool = False) -> None:
        self._runs, self._limit, self._keeps_end = runs, limit, keeps_end
        self._kept: list[int] = []
        self.length = 0
        self.whole = False
        self.read_on()  # a short text is one run, and the next step finds its end
        self.read_on()
        while not self.whole and (keeps_end or self.length <= limit):
            self.read_on()

    def read_on(self) -> None:
        run = next(self._runs, None)
        self.whole = run is None
        self.length += len(run or ())
        self._kept += run or ()
        self._kept = self.cut(self._limit)

    def cut(self, count: int) -> list[int]:
        return self._kept[max(0, len(self._kept) - count) :] if self._keeps_end else self._kept[:count]


@dataclass(eq=False)
class PlainInputs:
    """Texts between the tokenizer's special tokens. Thread-safe, as the backend's own truncation is not.

    A token of type 1, as in the second text of BERT's pairs, is given as its id plus `type_stride`.
    """

    tokenizer: Tokenizer
    lower_case: bool
    type_stride: int

    def __post_init__(self) -> None:
        self._backend = _backend(self.tokenizer, self.lower_case)
        self._encode = encoder_of(self._backend)
        self._frames = {count: self._frame(count) for count in (1, 2)}
        values, at = [value for _, value in self._frames[1]], self._frames[1].index((0, 0))
        self.opening, self.ending = values[:at], values[at + 1 :]  # the tokens around every single text

    def encode(
        self, texts: Sequence[str], prompt: str, limit: int, query: str | None = None, text_limit: int | None = None
    ) -> Iterator[Tokenized]:
        """Each text, alone or after the query. The prompt goes before whichever is first.

        A text is first cut to `text_limit` tokens of its own.
        """
        first = [] if query is None else [self._read(prompt + query, limit)]
        for text in texts:
            yield self._join([*first, self._read(text if first else prompt + text, limit, text_limit)], limit)

    def prompt_length(self, prompt: str) -> int:
        """The positions that a prompt takes at the start of a text."""
        tokens = next(self.encode([""], prompt, 2**31)).tokens if prompt else []
        return len(tokens) - (bool(tokens) and tokens[-1] in self.tokenizer.special)

    def _read(self, text: str, limit: int, text_limit: int | None = None) -> _Reading:
        return _Reading(_up_to(text_limit, token_runs(self._encode, text)), limit, self.tokenizer.truncates_left)

    def _frame(self, count: int) -> list[tuple[int | None, int]]:
        """What the tokenizer makes of one text or two: (None, a special token), or (which text, its ids' offset)."""
        probe = self._backend.encode(*["a"] * count)
        frame: list[tuple[int | None, int]] = []
        for text, token, kind in zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True):
            part = (text, kind * self.type_stride + (token if text is None else 0))
            if text is None or part not in frame:
                frame.append(part)
        return frame

    def _join(self, texts: list[_Reading], limit: int) -> Tokenized:
        # Which of two is the longer decides where an odd token goes.
        while len(texts) > 1 and not (shorter := min(texts, key=lambda text: (text.length, text.whole))).whole:
            shorter.read_on()
        frame, lengths = self._frames[len(texts)], [text.length for text in texts]
        specials = len(frame) - len(texts)
        kept = _longest_first(lengths, max(0, limit - specials))
        tokens: list[int] = []
        for which, value in frame:
            tokens += [value] if which is None else [token + value for token in texts[which].cut(kept[which])]
        return Tokenized(tokens, specials + sum(lengths), all(text.whole for text in texts))


@dataclass(eq=False)
class TemplatedInputs:
    """Texts as messages of the chat template, for a checkpoint that asks for it. A prompt is the system message."""

    tokenizer: Tokenizer
    lower_case: bool
    in_parts: bool
    variables: dict[str, Any]

    def __post_init__(self) -> None:
        self._backend = _backend(self.tokenizer, self.lower_case)
        self._encode = encoder_of(self._backend)

    @property
    def opening(self) -> list[int]:
        return []  # it varies with the prompt

    @property
    def ending(self) -> list[int]:
        return self._ending("", None)

    def encode(
        self, texts: Sequence[str], prompt: str, limit: int, query: str | None = None, text_limit: int | None = None
    ) -> Iterator[Tokenized]:
        """A cut spares the template's ending, whose last position is the one that is pooled."""
        ending = self._ending(prompt, query)[-limit:]
        if query and (alone := _Reading(self._runs(prompt, query, ""), limit)).length > limit:
            counted = f"{'' if alone.whole else 'at least '}{alone.length:,}"
            problem = f"takes {counted} tokens, and the limit for a query and a document is {limit:,}."
            raise ContextLengthError("query", problem, context=limit, prompt_tokens=alone.length)
        for text in texts:
            read = _Reading(self._runs(prompt, query, self._start_of(text, text_limit)), limit)
            tokens = read.cut(limit) if read.length <= limit else read.cut(limit - len(ending)) + ending
            yield Tokenized(tokens, read.length, read.whole)

    def prompt_length(self, prompt: str) -> int:
        return 0

    def _start_of(self, text: str, count: int | None) -> str:
        if count is None:
            return text
        read = _Reading(token_runs(self._encode, text), count)
        return text if read.length <= count else self._backend.decode(read.cut(count), skip_special_tokens=False)

    def _ending(self, prompt: str, query: str | None) -> list[int]:
        short, long = (list(chain(*self._runs(prompt, query and filler, filler))) for filler in ("0", "1 2 3 4"))
        shared = sum(1 for _ in takewhile(bool, map(int.__eq__, reversed(short), reversed(long))))
        return short[len(short) - shared :]

    def _runs(self, prompt: str, query: str | None, text: str) -> Iterator[list[int]]:
        contents = {"system": prompt} if prompt else {}
        contents |= {"user": text} if query is None else {"query": query, "document": text}
        messages = [
            {"role": role, "content": [{"type": "text", "text": content}] if self.in_parts else content}
            for role, content in contents.items()
        ]
        return token_runs(self._encode, self.tokenizer.render(messages, **self.variables))


def _up_to(count: int | None, runs: Iterable[list[int]]) -> Iterator[list[int]]:
    for run in runs:
        yield run[:count]
        if count is not None and (count := count - len(run)) <= 0:
            return


def _backend(tokenizer: Tokenizer, lower_case: bool) -> Any:
    if not lower_case:
        return tokenizer.backend
    copy = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    copy.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [copy.normalizer])])
    return copy


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """How much of each text to keep. Of two, the shorter keeps up to half of the room, as in transformers."""
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
