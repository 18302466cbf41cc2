"""Bytes to tokens, for text that no model chose: forced runs, endings and healed prompts."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from tokenloom.sampling.guide import Mask
from tokenloom.tokenizer.vocabulary import Vocabulary
from tokenloom.weak import weakly

_MAX_CACHED_TEXT = 1024
_MAX_SEARCHED_TEXT = 2048
_MAX_UNCUT_TEXT = 256
_BEFORE_A_QUOTE_OR_TAG = re.compile(rb'(?<=[a-zA-Z0-9])(?=["<])|(?<=\n)(?=<)')  # where tokenizers end a word


class Spelling:
    """A vocabulary as llguidance is given it.

    Ids from `width` on are ours, and never reach the model: an end token, so that masks need not know the model's
    own, and a token for each byte that the vocabulary lacks, so that any text can be fed to a matcher.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.width = vocabulary.width
        self.missing = bytes(sorted(set(range(256)) - {piece[0] for piece in vocabulary.pieces if len(piece) == 1}))
        self.pieces = (
            vocabulary.pieces + [b""] * (self.width + 1 - vocabulary.size) + [bytes([b]) for b in self.missing]
        )
        self._ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self._sorted = sorted(range(vocabulary.size), key=self.pieces.__getitem__)
        self._sorted_pieces = [self.pieces[token] for token in self._sorted]
        self._longest = max(map(len, self.pieces))
        self.byte_tokens = [self._ids[bytes([byte])] for byte in range(256)]
        self._byte_ids = np.array(self.byte_tokens)
        self.tokenize, self.fewest = _cached(weakly(self._tokenize)), _cached(weakly(self._fewest))
        self.cached_mask = lru_cache(16)(weakly(self.mask))
        # Padding takes fewest tokens in the character with the longest run.
        runs = {chr(piece[0]): len(piece) for piece in sorted(self._ids, key=len) if not piece.strip(piece[:1])}
        self.fillers = "".join(sorted(map(chr, range(128)), key=lambda c: (not c.isprintable(), -runs[c])))
        # To llguidance a leading 0xFF marks a special token. No UTF-8 text holds that byte.
        table = [b"" if piece.startswith(b"\xff") else piece for piece in self.pieces]
        table[self.width] = b"\xff<end>"
        wrapper = TokenizerWrapper(_Callable(self.tokenize, tokens=table, eos_token_id=self.width, bos_token_id=None))
        self.tokenizer = LLTokenizer(wrapper)

    def _tokenize(self, data: bytes) -> tuple[int, ...]:
        """Tokens that spell exactly these bytes in mid-text: the tokenizer's own where those do."""
        text = data.decode(errors="replace")
        # A tokenizer may put a space before a text. After a newline it will not.
        for lead in ("", "\n"):
            tokens, size = self._vocabulary.encode(lead + text, start=False), 0
            if max(tokens, default=0) >= self._vocabulary.size:
                break
            start = len(tokens)
            while start and size < len(data):
                start -= 1
                size += len(self.pieces[tokens[start]])
            pieces = [self.pieces[token] for token in tokens[start:]]
            if all(pieces) and b"".join(pieces) == data:
                return tuple(tokens[start:])
        return tuple(self._greedy(data))

    def _greedy(self, data: bytes) -> Iterator[int]:
        """For what a tokenizer would alter: part of a character, a special token's name, text that it normalizes."""
        start = 0
        while start < len(data):
            end = min(len(data), start + self._longest)
            while data[start:end] not in self._ids:
                end -= 1
            yield self._ids[data[start:end]]
            start = end

    def _fewest(self, data: bytes) -> tuple[int, ...]:
        """The fewest tokens that spell these bytes, which a model may find where the tokenizer does not."""
        if len(data) > _MAX_SEARCHED_TEXT:
            return self.tokenize(data)
        best = [(0, 0)] * (len(data) + 1)  # for each start, how many tokens are left, and where the first one ends
        for start in reversed(range(len(data))):
            best[start] = min((best[end][0] + 1, end) for end in self._token_ends(data, start))
        tokens, start = [], 0
        while start < len(data):
            tokens.append(self._ids[data[start : best[start][1]]])
            start = best[start][1]
        return tuple(tokens)

    def _token_ends(self, data: bytes, start: int) -> Iterator[int]:
        for end in range(start + 1, len(data) + 1):
            if data[start:end] in self._ids:
                yield end
            elif not self.begins_a_token(data[start:end]):
                return

    def within(self, data: bytes) -> list[int]:
        """The tokens that these bytes start with."""
        return [self._ids[data[:end]] for end in self._token_ends(data, 0)]

    def begins_a_token(self, prefix: bytes) -> bool:
        at = bisect_left(self._sorted_pieces, prefix)
        return at < len(self._sorted_pieces) and self._sorted_pieces[at].startswith(prefix)

    def starting_with(self, prefix: bytes) -> list[int]:
        first = bisect_left(self._sorted_pieces, prefix)
        end = bisect_left(self._sorted_pieces, prefix + b"\0", first, key=lambda piece: piece[: len(prefix)])
        return self._sorted[first:end]

    def bytes_in(self, mask: Mask) -> bytes:
        """The single bytes that a mask over all of `pieces` allows."""
        return np.flatnonzero(mask[self._byte_ids >> 5] >> (self._byte_ids & 31) & 1).astype(np.uint8).tobytes()

    def mask(self, tokens: Iterable[int]) -> Mask:
        bits = np.zeros(-(-self.width // 32) * 32, dtype=bool)
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)


def _cached(spell: Callable[[bytes], tuple[int, ...]]) -> Callable[[bytes], tuple[int, ...]]:
    """A long object is spelled a key at a time, since an answer's ending is spelled again at every step."""
    remembered = lru_cache(4096)(spell)

    def in_parts(data: bytes) -> tuple[int, ...]:
        if len(data) <= _MAX_UNCUT_TEXT:
            return remembered(data)
        parts = _BEFORE_A_QUOTE_OR_TAG.split(data)
        return tuple(t for part in parts for t in (remembered if len(part) <= _MAX_CACHED_TEXT else spell)(part))

    return in_parts


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)


def tokens_in(mask: Mask) -> list[int]:
    return list(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())


class _Callable(SimpleNamespace):
    """llguidance holds it where the collector cannot look, so it must not keep the Spelling alive."""

    def __init__(self, spell: Callable[[bytes], tuple[int, ...]], **fields: object) -> None:
        super().__init__(spell=spell, **fields)

    def __call__(self, data: bytes) -> list[int]:
        return list(self.spell(data))
