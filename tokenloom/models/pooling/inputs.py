"""From texts, or a query and documents, to the tokens that sentence-transformers would give the model."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from tokenizers import Tokenizer, normalizers

from tokenloom.errors import ContextLengthError


class Tokenized(NamedTuple):
    tokens: list[int]  # cut to the limit
    length: int  # before the cut


class PlainInputs:
    """Texts between the tokenizer's special tokens. Thread-safe, as the tokenizer's own truncation is not.

    A token of type 1, as in the second text of BERT's pairs, is given as its id plus `type_stride`.
    """

    def __init__(self, tokenizer: Any, *, lower_case: bool, type_stride: int) -> None:
        self._tokenizer = _private_copy(tokenizer, lower_case)
        self._special = set(tokenizer.all_special_ids)
        self._keeps_end = tokenizer.truncation_side == "left"
        self._type_stride = type_stride
        self._frames = {count: self._frame(count) for count in (1, 2)}

    def encode(self, texts: Sequence[str], prompt: str, limit: int, query: str | None = None) -> Iterator[Tokenized]:
        """Each text, alone or after the query. The prompt goes before whichever is first."""
        if query is None:
            return (self._join([text], limit) for text in self._ids([prompt + text for text in texts]))
        first, *documents = self._ids([prompt + query, *texts])
        return (self._join([first, document], limit) for document in documents)

    def prompt_length(self, prompt: str) -> int:
        """The positions that a prompt takes at the start of a text."""
        tokens = next(self.encode([""], prompt, 2**31)).tokens if prompt else []
        return len(tokens) - (bool(tokens) and tokens[-1] in self._special)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _frame(self, count: int) -> list[tuple[int | None, int]]:
        """What the tokenizer makes of one text or two: (None, a special token), or (which text, its ids' offset)."""
        probe = self._tokenizer.encode(*["a"] * count)
        frame: list[tuple[int | None, int]] = []
        for text, token, kind in zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True):
            part = (text, kind * self._type_stride + (token if text is None else 0))
            if text is None or part not in frame:
                frame.append(part)
        return frame

    def _join(self, texts: list[list[int]], limit: int) -> Tokenized:
        frame, lengths = self._frames[len(texts)], [len(text) for text in texts]
        specials = len(frame) - len(texts)
        kept = _longest_first(lengths, max(0, limit - specials))
        tokens: list[int] = []
        for which, value in frame:
            if which is None:
                tokens.append(value)
                continue
            start = lengths[which] - kept[which] if self._keeps_end else 0
            text = texts[which][start : start + kept[which]]
            tokens += [token + value for token in text] if value else text
        return Tokenized(tokens, specials + sum(lengths))


class TemplatedInputs:
    """Texts as messages of the chat template, for a checkpoint that asks for it. A prompt is the system message."""

    def __init__(self, tokenizer: Any, *, lower_case: bool, in_parts: bool, variables: dict[str, Any]) -> None:
        self._tokenizer = _private_copy(tokenizer, lower_case)
        self._render = tokenizer.apply_chat_template
        self._in_parts = in_parts
        self._variables = variables

    def encode(self, texts: Sequence[str], prompt: str, limit: int, query: str | None = None) -> Iterator[Tokenized]:
        """A cut spares the template's ending, whose last position is the one that is pooled."""
        short, long = (self._ids(prompt, query and filler, filler) for filler in ("0", "1 2 3 4"))
        shared = sum(1 for _ in takewhile(bool, map(int.__eq__, reversed(short), reversed(long))))
        ending = short[len(short) - min(shared, limit) :]
        if query and (length := len(self._ids(prompt, query, ""))) > limit:
            problem = f"takes {length:,} tokens, and the limit for a query and a document is {limit:,}."
            raise ContextLengthError("query", problem, context=limit, prompt_tokens=length)
        for text in texts:
            tokens = self._ids(prompt, query, text)
            yield Tokenized(tokens if len(tokens) <= limit else tokens[: limit - len(ending)] + ending, len(tokens))

    def prompt_length(self, prompt: str) -> int:
        return 0

    def _ids(self, prompt: str, query: str | None, text: str) -> list[int]:
        contents = {"system": prompt} if prompt else {}
        contents |= {"user": text} if query is None else {"query": query, "document": text}
        messages = [
            {"role": role, "content": [{"type": "text", "text": content}] if self._in_parts else content}
            for role, content in contents.items()
        ]
        rendered = self._render(messages, **self._variables | {"tokenize": False})
        ids: list[int] = self._tokenizer.encode_batch_fast([rendered], add_special_tokens=False)[0].ids
        return ids


def _private_copy(tokenizer: Any, lower_case: bool) -> Any:
    copy = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.no_padding()
    copy.no_truncation()
    if lower_case:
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
