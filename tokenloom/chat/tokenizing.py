"""Tokenizes a rendered conversation, so that only the template's own special tokens are special."""

import re
import secrets
from array import array
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import groupby
from os.path import commonprefix
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenloom.errors import RequestError
from tokenloom.sampling.vocabulary import Vocabulary

MAX_NESTING = 100
MAX_VALUES = 200_000
_ID_DIGITS = 9
_CACHED_HEADS = 32
_HEAD_LENGTHS = (2048, 2**18)  # the fewest and the most characters of a prompt's cached start


class PromptTokenizer:
    """The caller's special tokens cross the template as digits, which no filter or JSON writer alters."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer
        added = self._tokenizer.added_tokens_decoder
        self._special = {token.content: index for index, token in added.items() if index in vocabulary.special}
        self._names = {index: name for name, index in self._special.items()}
        self._any_special = re.compile(any_of(self._special))
        # Byte-level BPE tokenizes the text before such a token without a look at the rest.
        flags = ("lstrip", "single_word", "normalized")
        borders = (name for name, index in self._special.items() if not any(getattr(added[index], f) for f in flags))
        self._border = re.compile(any_of(borders if vocabulary.byte_level else ()))
        self._head_tokens = lru_cache(_CACHED_HEADS)(
            lambda head, _salt: array("i", vocabulary.encode(head, start=False))
        )

    @staticmethod
    def new_mark() -> str:
        return str(10**24 + secrets.randbelow(10**24))

    def disguise(self, text: str, mark: str) -> str:
        return self._any_special.sub(lambda found: f"{mark}{self._special[found[0]]:0{_ID_DIGITS}}", text)

    def encode(self, text: str, mark: str, limit: float, salt: str | None) -> list[int]:
        """Raises TooManyTokens for a text that is far over the limit."""
        if mark not in text:
            return self._encode_clean(text, limit, salt)
        # The whole text is tokenized at once, so that spaces and merges fall as they would in a clean conversation.
        plain, alias, ids = self._aliased

        def restore(marked: str) -> str:
            return re.sub(rf"{mark}(\d{{{_ID_DIGITS}}})", lambda found: self._names[int(found[1])], marked)

        def encode(part: str) -> list[int]:
            tokens: list[int] = plain.encode_batch_fast([part])[0].ids  # unlike `encode`, it lets go of the GIL
            return tokens

        # The aliases are left out of the count, as each would pass for many characters.
        self._vocabulary.refuse_far_over(limit, restore(self._any_special.sub("", text)), encode)
        tokens = encode(restore(self._any_special.sub(lambda found: alias + found[0], text)))
        # Some vocabularies also list a special token among their ordinary pieces.
        for token in self._names.keys() & set(tokens) - ids.keys() - {self._tokenizer.unk_token_id}:
            if len(name := self._names[token]) > 1:
                raise RequestError("messages", f"this model's tokenizer cannot write {name} as plain text.")
        return [ids.get(token, token) for token in tokens]

    def _encode_clean(self, text: str, limit: float, salt: str | None) -> list[int]:
        """An agent sends the same instructions and tools in every turn, so the tokens of a long start are kept.

        They are kept apart for each salt, as prefixes are, since a quick answer would give away another's prompt.
        """
        self._vocabulary.refuse_far_over(limit, text)
        if not (border := self._border.search(text, *_HEAD_LENGTHS)):
            return self._vocabulary.encode(text, start=False)
        head, rest = text[: border.start()], text[border.start() :]
        return [*self._head_tokens(head, salt), *self._vocabulary.encode(rest, start=False)]

    @cached_property
    def _aliased(self) -> tuple[Any, str, dict[Any, int]]:
        """A tokenizer that knows special tokens only behind a secret prefix; the prefix; and a map to real ids."""
        if (backend := getattr(self._tokenizer, "backend_tokenizer", None)) is None:
            raise RequestError("messages", "holds a special token's text, which this tokenizer cannot keep as text.")
        plain, alias = Tokenizer(backend.model), secrets.token_hex(12)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = {
            index: AddedToken(
                alias + token.content if token.content in self._special else token.content,
                **{flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")},
            )
            for index, token in self._tokenizer.added_tokens_decoder.items()
        }
        plain.add_tokens(list(added.values()))
        return plain, alias, {plain.token_to_id(token.content): index for index, token in added.items()}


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
    left = MAX_VALUES

    def copy(value: Any, depth: int) -> Any:
        nonlocal left
        if (left := left - 1) < 0:
            raise RequestError(field, f"holds more than {MAX_VALUES:,} values.")
        if isinstance(value, str):
            return change(value)
        if depth > MAX_NESTING:
            raise RequestError(field, f"is nested too deeply: more than {MAX_NESTING} levels.")
        if isinstance(value, Mapping):
            return {copy(key, depth): copy(item, depth + 1) for key, item in value.items()}
        return [copy(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value

    return copy(value, 0)
