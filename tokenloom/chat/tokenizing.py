"""Tokenizes a rendered conversation, so that only the template's own markers are markers."""

import re
import secrets
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from itertools import count, groupby
from os.path import commonprefix
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenloom.errors import RequestError
from tokenloom.tokenizer.long_text import Encoder, encoder_of
from tokenloom.tokenizer.vocabulary import TooManyTokens, Vocabulary

MAX_NESTING = 100
MAX_VALUES = 200_000
_ID_DIGITS = 9
_NOTHING, _PLACEHOLDER = 10**_ID_DIGITS - 1, 10**_ID_DIGITS - 2  # in place of a token's id
_CACHED_HEADS = 32
_HEAD_LENGTHS = (2048, 2**18)  # the fewest and the most characters of a prompt's cached start
_TAG = re.compile(r"[<\[\]｜].+[>\[\]｜]")  # as in <think>, [INST] and DeepSeek's and MiniMax's markers


class PromptTokenizer:
    """Markers in the caller's text cross the template as digits, which no filter or JSON writer alters.

    A marker is a special token, or an added token that is a tag in `markup`, the text of the template and its format.
    So are the tokens that stand for a picture, and its `placeholder`, whatever they look like.
    """

    def __init__(
        self, vocabulary: Vocabulary, markup: str, placeholder: str = "", picture_markers: Collection[str] = ()
    ) -> None:
        self._vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer
        added, self._of_pictures = self._tokenizer.added, {placeholder, *picture_markers}
        self._markers = {
            token.content: index
            for index, token in added.items()
            if index in vocabulary.special
            or token.content in self._of_pictures
            or (_TAG.fullmatch(token.content) and token.content in markup)
        }
        # Byte-level BPE tokenizes the text before such a token without a look at the rest.
        flags = ("lstrip", "single_word", "normalized")
        borders = (name for name, index in self._markers.items() if not any(getattr(added[index], f) for f in flags))
        self._border = re.compile(any_of(borders if vocabulary.byte_level else ()))
        if placeholder:
            self._markers.setdefault(placeholder, _PLACEHOLDER)
        self._names = {index: name for name, index in self._markers.items()} | {_NOTHING: ""}
        self._any_marker = re.compile(any_of(self._markers))
        self._head_tokens = lru_cache(_CACHED_HEADS)(
            lambda head, limit, _scope: array("i", vocabulary.encode(head, start=False, limit=limit))
        )

    @staticmethod
    def new_mark() -> str:
        return str(10**24 + secrets.randbelow(10**24))

    def disguise(self, text: str, mark: str) -> str:
        return self._any_marker.sub(lambda found: f"{mark}{self._markers[found[0]]:0{_ID_DIGITS}}", text)

    def keep_apart(self, texts: list[str], mark: str) -> list[str]:
        """Disguised texts that a template may join, trimmed or not. No marker can be put together from their ends."""
        if not any(self._any_marker.search("".join(each)) for each in (texts, map(str.strip, texts))):
            return texts
        return [f"{text.rstrip()}{mark}{_NOTHING}{text[len(text.rstrip()) :]}" for text in texts]

    def reveal_markers(self, text: str, mark: str, within: str | None) -> str:
        """Undo `disguise` for the markers that are no special tokens: those `within` a text, or all."""

        def chosen(token: int) -> bool:
            name = self._names[token]
            reserved = not name or name in self._of_pictures or token in self._vocabulary.special
            return not reserved and (within is None or name in within)

        return self._restore(text, mark, chosen)

    def encode(self, text: str, mark: str, limit: float, scope: str) -> list[int]:
        """Raises TooManyTokens for a text that is far over the limit.

        An agent sends the same instructions and tools in every turn, so the tokens of a long start are kept. They are
        kept apart for each scope, as prefixes are, since a quick answer would give away another's prompt.
        """
        border = self._border.search(text, *_HEAD_LENGTHS)
        if not border or mark in text[: border.start()]:
            return self._encode(text, mark, limit)
        head = self._head_tokens(text[: border.start()], limit, scope)
        try:
            return [*head, *self._encode(text[border.start() :], mark, limit)]
        except TooManyTokens as error:
            raise TooManyTokens(len(head) + error.at_least) from None

    def _encode(self, text: str, mark: str, limit: float) -> list[int]:
        if mark not in text:
            return self._vocabulary.encode(text, start=False, limit=limit)
        # The text is not cut at the markers, so that spaces and merges fall as they would in a clean conversation.
        encoder, alias, ids = self._aliased
        text = self._restore(self._any_marker.sub(lambda found: alias + found[0], text), mark)
        tokens = self._vocabulary.encode(text, start=False, limit=limit, encoder=encoder)
        # Some vocabularies also list a marker among their ordinary pieces.
        for token in self._names.keys() & set(tokens) - ids.keys() - {self._tokenizer.role("unk_token")}:
            if len(name := self._names[token]) > 1:
                raise RequestError("messages", f"this model's tokenizer cannot write {name} as plain text.")
        return [ids.get(token, token) for token in tokens]

    def _restore(self, text: str, mark: str, chosen: Callable[[int], bool] = lambda token: True) -> str:
        def name(found: re.Match[str]) -> str:
            return self._names[token] if chosen(token := int(found[1])) else found[0]

        return re.sub(rf"{mark}(\d{{{_ID_DIGITS}}})", name, text) if mark in text else text

    @cached_property
    def _aliased(self) -> tuple[Encoder, str, dict[Any, int]]:
        """An encoder that knows markers only behind a secret prefix; the prefix; and a map to real ids."""
        if self._tokenizer.is_python:
            raise RequestError("messages", "holds a special token's text, which this tokenizer cannot keep as text.")
        backend = self._tokenizer.backend
        plain, alias = Tokenizer(backend.model), secrets.token_hex(12)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = {
            index: AddedToken(
                alias + token.content if token.content in self._markers else token.content,
                **{flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")},
            )
            for index, token in self._tokenizer.added.items()
        }
        plain.add_tokens(list(added.values()))
        return encoder_of(plain), alias, {plain.token_to_id(token.content): index for index, token in added.items()}


def any_of(texts: Iterable[str]) -> str:
    """A regex for the longest of the texts. It is a trie, since `re` would try a thousand names at each "<"."""
    branches = []
    for _, group in groupby(sorted(set(texts), reverse=True), key=lambda text: text[:1]):
        alike = list(group)
        head = commonprefix(alike)  # noqa: RUF071 (these are not paths)
        branches.append(re.escape(head) + (any_of(text[len(head) :] for text in alike) if len(alike) > 1 else ""))
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"


def map_text(value: Any, change: Callable[[str], str], field: str) -> Any:
    """A copy of JSON data with every string changed. Its size is bounded, since a template may indent all of it."""
    return _map_text(value, change, field, 0, count(1))


def _map_text(value: Any, change: Callable[[str], str], field: str, depth: int, seen: Iterator[int]) -> Any:
    if next(seen) > MAX_VALUES:
        raise RequestError(field, f"holds more than {MAX_VALUES:,} values.")
    if isinstance(value, str):
        return change(value)
    if depth > MAX_NESTING:
        raise RequestError(field, f"is nested too deeply: more than {MAX_NESTING} levels.")
    inner = partial(_map_text, change=change, field=field, depth=depth + 1, seen=seen)
    if isinstance(value, Mapping):
        return {inner(key, depth=depth): inner(item) for key, item in value.items()}
    return list(map(inner, value)) if isinstance(value, list | tuple) else value
