"""A format's markers in one vocabulary, where each may be plain text, a special token or a mix of the two.

The scanner reads bytes, and a special token that is part of a marker stands there as its name behind the byte 0xFF,
which is in no UTF-8 text and is taken from the tokens that have it. So a model that spells out a special token, in
any way, has not written that marker. An answer's text never holds these bytes: the detokenizer passes on the id.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from tokenloom.chat.markup import ChatFormat
from tokenloom.chat.output.scanner import WHITESPACE
from tokenloom.chat.tokenizing import any_of
from tokenloom.sampling.guide import Mask
from tokenloom.tokenizer.vocabulary import Vocabulary
from tokenloom.weak import weakly

SPECIAL = b"\xff"
_ALSO_INVALID = b"\xfe"  # it decodes as 0xFF does, to one replacement character


class MarkerTokens:
    def __init__(self, vocabulary: Vocabulary, chat_format: ChatFormat) -> None:
        self._vocabulary = vocabulary
        text = "\0".join(chat_format.pieces).encode()
        self.special = {name: token for token, name in vocabulary.special_text.items() if name and name in text}
        names = any_of(name.decode() for name in self.special).encode()
        self._name = re.compile(names)
        self._marked = re.compile(SPECIAL + b"(" + names + b")")
        ends = (vocabulary.encode(name, start=False) for name in chat_format.end_tokens)
        self.end_tokens = frozenset(tokens[0] for tokens in ends if len(tokens) == 1 and tokens[0] < vocabulary.size)
        self.token_bytes = lru_cache(2)(weakly(self._token_bytes))
        self.continuing = lru_cache(256)(weakly(self._continuing))
        self.without_completing = lru_cache(256)(weakly(self._without_completing))

    def marker(self, text: str) -> bytes:
        """A marker as it appears in an answer."""
        return self._name.sub(lambda found: SPECIAL + found[0], text.encode())

    def spelled(self, data: bytes) -> bytes:
        """With the markers' special tokens as their plain names."""
        return self._marked.sub(rb"\1", data) if SPECIAL in data else data

    def skipped(self, data: bytes) -> bytes:
        """Without the markers' special tokens."""
        return self._marked.sub(b"", data) if SPECIAL in data else data

    def tokenize(self, data: bytes, tokenize_text: Callable[[bytes], Sequence[int]]) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(self._marked.split(data)):
            if part:
                tokens += [self.special[part]] if index % 2 else tokenize_text(part)
        return tokens

    def mask(self, tokens: Iterable[int]) -> Mask:
        bits = np.zeros(-(-self._vocabulary.width // 32) * 32, dtype=bool)
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def spaces(self, longest: int) -> Mask:
        """The tokens of whitespace alone, up to this length."""
        pieces = self._vocabulary.pieces
        return self.mask(token for token in self._by_text.get(b"", ()) if 0 < len(pieces[token]) <= longest)

    def after_spaces(self, mask: Mask) -> Mask:
        """The tokens that begin with whitespace and go on as a token of this mask does."""
        spaced, stand_ins = self._stand_ins
        bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
        result = np.zeros_like(bits)
        result[spaced] = bits[stand_ins]
        return np.packbits(result, bitorder="little").view(np.int32)

    def _token_bytes(self, skip_special_tokens: bool) -> list[bytes]:
        pieces = [piece.replace(SPECIAL, _ALSO_INVALID) for piece in self._vocabulary.pieces]
        for token, name in {} if skip_special_tokens else self._vocabulary.special_text.items():
            pieces[token] = name
        for name, token in self.special.items():
            pieces[token] = SPECIAL + name
        return pieces

    def _continuing(self, markers: tuple[bytes, ...], written: bytes) -> Mask:
        """The tokens that go on with, or complete, a marker of which `written` is the start."""
        rests = [marker[len(written) :] for marker in markers if marker.startswith(written)]
        texts = {rest[:end] for rest in rests for end in range(1, len(rest))}
        return self.mask(self._tokens_of([*texts, *self._texts_starting(rests)], written))

    def _without_completing(self, markers: tuple[bytes, ...], written: bytes) -> Mask | None:
        """Every token but those that complete such a marker. None if no token would."""
        rests = [marker[len(written) :] for marker in markers if marker.startswith(written)]
        banned = set(self._tokens_of(self._texts_starting(rests), written))
        banned.update(self._tokens_of(self._texts_starting(markers), b""))
        return self._everything & ~self.mask(banned) if banned else None

    def _tokens_of(self, texts: Iterable[bytes], written: bytes) -> Iterator[int]:
        """The tokens with these texts. Whitespace may come first where no marker has begun."""
        pieces = self.token_bytes(True)
        for text in texts:
            yield from (t for t in self._by_text.get(text.lstrip(WHITESPACE), ()) if pieces[t] == text or not written)

    def _texts_starting(self, prefixes: Iterable[bytes]) -> Iterator[bytes]:
        for prefix in prefixes:
            start = bisect_left(self._sorted, prefix)
            following = (self._sorted[index] for index in range(start, len(self._sorted)))
            yield from takewhile(lambda text: text.startswith(prefix), following)  # noqa: B023 (used up at once)

    @cached_property
    def _everything(self) -> Mask:
        return self.mask(range(self._vocabulary.size))

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted({*self.token_bytes(True), *self._by_text})

    @cached_property
    def _by_text(self) -> dict[bytes, list[int]]:
        """Tokens by their text without its leading whitespace."""
        tokens: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.token_bytes(True)):
            tokens.setdefault(piece.lstrip(WHITESPACE), []).append(token)
        return tokens

    @cached_property
    def _stand_ins(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Each token of whitespace and then text, and the longest token with which that text begins."""
        ids = {piece: token for token, piece in enumerate(self._vocabulary.pieces)}
        pairs = {}
        for token, piece in enumerate(self._vocabulary.pieces):
            text = piece.lstrip(WHITESPACE)
            end = len(text) if text != piece else 0
            while end and text[:end] not in ids:
                end -= 1
            if end:
                pairs[token] = ids[text[:end]]
        return np.fromiter(pairs, np.intp), np.fromiter(pairs.values(), np.intp)
