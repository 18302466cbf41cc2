"""A model's tokenizer, seen as a table from token ids to bytes."""

import copy
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tokenloom.tokenizer import Tokenizer
from tokenloom.tokenizer.decoding import Decoding
from tokenloom.tokenizer.long_text import Encoder, token_runs

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TooManyTokens(Exception):
    """A text is far over its limit. It has `at_least` tokens, and the rest of it was not read."""

    def __init__(self, at_least: int) -> None:
        super().__init__(at_least)
        self.at_least = at_least


@dataclass(frozen=True)
class PieceTable:
    """The bytes of all of a tokenizer's tokens, end to end. It is slow to work out, and quick to read once saved."""

    data: NDArray[np.uint8]
    starts: NDArray[np.int64]  # of each token, and the end of the last
    longest: int  # of the tokens' names, in characters

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        names = tokenizer.names()
        pieces = _pieces(tokenizer, [names.get(i, "") for i in range(max(names) + 1)])
        starts = np.cumsum([0, *map(len, pieces)])
        return cls(np.frombuffer(b"".join(pieces), np.uint8), starts, max(map(len, names.values())))

    def pieces(self, most: int) -> list[bytes]:
        data = self.data.tobytes()
        return [data[start:end] for start, end in pairwise(self.starts[: most + 1].tolist())]


class Vocabulary:
    """The text of every token that a model may produce.

    `width` is the model's logit width and `size` the count of ids that have text; the rest is padding.
    `pieces[i]` is what token i adds to an answer. That is nothing for a special token, whose name is in `special_text`.
    """

    def __init__(
        self, tokenizer: Tokenizer, width: int, end_tokens: Iterable[int] = (), table: PieceTable | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.width = width
        table = table or PieceTable.of(tokenizer)
        self.pieces = table.pieces(width)
        self.size = len(self.pieces)
        self.special = tokenizer.special
        self.end_tokens = self._ends(end_tokens)
        self.special_text = {
            token: (tokenizer.name(token) or "").encode() for token in self.special if token < self.size
        }
        for token in self.special_text:
            self.pieces[token] = b""
        self.byte_level = "ByteLevel" in _decoder_kinds(tokenizer)
        self.longest = table.longest
        plain, marked = self.encode("a", start=False), tokenizer.encode("a")
        self.start_tokens: list[int] = marked[: marked.index(plain[0])] if plain and plain[0] in marked else []

    def adapted(self, templates: Mapping[str, str], roles: Mapping[str, str], end_tokens: Iterable[int]) -> Self:
        """The same table, for an adapter that was trained with other templates or end tokens."""
        view = copy.copy(self)
        view.tokenizer = replace(self.tokenizer, templates=templates, roles=roles)
        view.end_tokens = view._ends(end_tokens)
        return view

    def _ends(self, stated: Iterable[int]) -> frozenset[int]:
        ends = {*stated, self.tokenizer.role("eos_token")}
        return frozenset(token for token in ends if token is not None and token < self.size)

    def encode(
        self, text: str, *, start: bool = True, limit: float = math.inf, encoder: Encoder | None = None
    ) -> list[int]:
        """Tokenize a raw prompt, with the tokenizer's start token once if it has one.

        A text that is far over `limit` tokens raises TooManyTokens, at a cost that depends on the limit and not on the
        length of the text. One that is just over is returned. `encoder` stands in for the model's own tokenizer.
        """
        if not encoder and len(text) > limit * self.longest:
            raise TooManyTokens(-(-len(text) // self.longest))
        tokens: list[int] = []
        for run in token_runs(encoder, text) if encoder else self.tokenizer.runs(text):
            if len(tokens) > limit:
                raise TooManyTokens(len(tokens) + len(run))
            tokens += run
        if start and tokens[: len(self.start_tokens)] != self.start_tokens:
            return self.start_tokens + tokens
        return tokens

    @cached_property
    def decoding(self) -> Decoding:
        return Decoding(self.tokenizer, self.pieces)

    def showing(self, tokens: Iterable[int]) -> Self:
        """A copy in which these special tokens have their names as text, so that a grammar can hold them."""
        shown = copy.copy(self)
        shown.pieces = list(self.pieces)
        for token in tokens:
            shown.pieces[token] = self.special_text[token]
        return shown

    def decode(self, tokens: list[int]) -> str:
        """The text of a whole prompt, special tokens included."""
        return self.tokenizer.decode(tokens)


def _decoder_kinds(tokenizer: Tokenizer) -> set[str]:
    decoder = tokenizer.backend.decoder
    described = json.loads(decoder.__getstate__()) if decoder else {}
    return {step.get("type") for step in described.get("decoders", [described])}


def _pieces(tokenizer: Tokenizer, names: list[str]) -> list[bytes]:
    kinds = _decoder_kinds(tokenizer)
    if "ByteLevel" in kinds:
        table, alphabet = _byte_level_table()
        return [
            name.translate(table).encode("latin-1") if alphabet.issuperset(name) else name.encode() for name in names
        ]
    if kinds & {"Metaspace", "ByteFallback"}:
        return [_named_byte(name) or name.replace("▁", " ").encode() for name in names]
    # Any other scheme: what a token adds when it follows another, so that joining spaces count.
    anchor = tokenizer.encode("a", framed=False)[:1]
    skip = len(tokenizer.decode(anchor))
    texts = (tokenizer.decode([*anchor, i]) for i in range(len(names)))
    return [_named_byte(name) or _alone(name, text[skip:]) for name, text in zip(names, texts, strict=True)]


def _named_byte(name: str) -> bytes | None:
    byte = _BYTE_PIECE.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else None


def _alone(name: str, text: str) -> bytes:
    """ByT5 and its like name a byte by its Latin-1 character, and cannot decode part of a character."""
    is_byte = len(name) == 1 and "\x80" <= name <= "\xff" and text in ("", "\ufffd")
    return name.encode("latin-1") if is_byte else text.encode()


def _byte_level_table() -> tuple[dict[int, int], set[str]]:
    """Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 0x20]
    table = {0x100 + i: byte for i, byte in enumerate(hidden)}
    return table, {chr(code) for code in (*table, *range(256)) if code not in hidden}
