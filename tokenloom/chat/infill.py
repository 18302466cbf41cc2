"""The prompt with which a model fills in the text between a prefix and a suffix."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.chat.infill_formats import GAP_ENDS, INFILL_FORMATS, MARKER
from tokenloom.chat.tokenizing import PromptTokenizer
from tokenloom.errors import ContextLengthError
from tokenloom.sampling.params import MAX_STOP_LENGTH
from tokenloom.tokenizer.vocabulary import TooManyTokens, Vocabulary

_LEAD = "☺"  # no token joins it to what follows
_STEPS = 8  # a prefix is cut by an eighth of the room at a time, so that its start stays in the cache while one types

# A first line that has a word in it, or else all up to the end of the next line that is not blank. Closing brackets
# alone count only with their line break, as a line such as "} else {" goes on from them.
_SUFFIX_START = re.compile(r".*\w.*\n|.*\n\s*(?:.*\w.*|\S.*\n)")


@dataclass(frozen=True)
class File:
    name: str
    text: str


@dataclass(frozen=True)
class InfillPrompt:
    tokens: list[int]
    truncated: bool


class Infill:
    """Thread-safe. The callers' text never becomes a marker."""

    def __init__(self, vocabulary: Vocabulary, name: str) -> None:
        self.name, self._format = name, INFILL_FORMATS[name]
        self._vocabulary, self._ids = vocabulary, _ids(vocabulary, [*self._format.markers, *GAP_ENDS])
        self._tokenizer = PromptTokenizer(vocabulary, " ".join(self._ids))
        self.end_tokens = vocabulary.end_tokens | set(self._ids.values())
        # SentencePiece puts a space before a text. Models were trained with it before the prefix, and not the suffix.
        adds_space = vocabulary.pieces[self._encode("a")[0]].startswith(b" ")
        self._lead = _LEAD if adds_space else ""

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "Infill | None":
        """None if the vocabulary has no markers for it."""
        for name, each in INFILL_FORMATS.items():
            has_markers = _ids(vocabulary, each.markers).keys() == set(each.markers)
            if has_markers and (vocabulary.tokenizer.templates or not each.for_chat):
                return cls(vocabulary, name)
        return None

    def whole(self, prefix: str | Sequence[int], suffix: str, context: int, start: bool) -> list[int]:
        """A gap that is far over the context is refused without being read to its end."""
        try:
            before = self._encode(prefix, context) if isinstance(prefix, str) else list(prefix)
            return self._start(start) + self._gap(before, self._suffix(suffix, context))
        except TooManyTokens as error:
            problem = f"has at least {error.at_least:,} tokens with its suffix, and the context holds {context:,}."
            raise ContextLengthError("prompt", problem, context=context, prompt_tokens=error.at_least) from None

    def within(self, prefix: str, suffix: str, files: Sequence[File], room: int, start: bool) -> InfillPrompt:
        """At most `room` tokens. The first files are left out first, and then the text farthest from the gap."""
        head, form = self._start(start), self._format
        before, after = self._encode(prefix), self._suffix(suffix)
        room = max(0, room - len(head) - len(self._gap([], [])))
        if len(before) + len(after) > room:
            after = after[: max(room // 4, room - len(before))]
            step, excess = max(1, room // _STEPS), len(before) + len(after) - room
            return InfillPrompt(head + self._gap(before[-(-excess // step) * step :], after), truncated=True)
        opening, closing = self._fill(form.opening), self._fill(form.closing)
        room -= len(before) + len(after) + len(opening) + len(closing)
        kept = []
        for file in reversed(files):
            tokens = self._fill(form.file, filename=file.name, text=file.text)
            if (room := room - len(tokens)) < 0:
                break
            kept.append(tokens)
        if kept:
            head += [*opening, *(token for tokens in reversed(kept) for token in tokens), *closing]
        return InfillPrompt(head + self._gap(before, after), truncated=len(kept) < len(files))

    def _start(self, wanted: bool) -> list[int]:
        return list(self._vocabulary.start_tokens) if wanted else []

    def _gap(self, prefix: list[int], suffix: list[int]) -> list[int]:
        sides, tokens = {"{prefix}": prefix, "{suffix}": suffix}, []
        for part in MARKER.split(self._format.gap):
            tokens += sides[part] if part in sides else self._fill(part)
        return tokens

    def _fill(self, template: str, **texts: str) -> list[int]:
        tokens = []
        for part in filter(None, MARKER.split(template)):
            tokens += [self._ids[part]] if part in self._ids else self._encode(part.format(**texts))
        return tokens

    def _suffix(self, text: str, limit: float = math.inf) -> list[int]:
        return self._encode(self._lead + text, limit)[len(self._encode(self._lead)) :]

    def _encode(self, text: str, limit: float = math.inf) -> list[int]:
        mark = self._tokenizer.new_mark()
        # It needs no cache scope, since only the text before a marker is ever kept.
        return self._tokenizer.encode(self._tokenizer.disguise(text, mark), mark, limit, scope="")


def overrun_stops(suffix: str) -> list[str]:
    """Stop strings for a model that writes past the gap into the suffix, maybe with fewer blank lines before it."""
    if not (found := _SUFFIX_START.match(suffix[:MAX_STOP_LENGTH])):
        return []
    start = found[0]
    breaks = [at for at in range(len(start) - len(start.lstrip())) if start[at] == "\n"]
    return list(dict.fromkeys([start, *(start[at:] for at in breaks[-2:])]))


def _ids(vocabulary: Vocabulary, names: list[str]) -> dict[str, int]:
    """Of those that the vocabulary has."""
    found = {name: vocabulary.tokenizer.find(name) for name in names}
    return {name: token for name, token in found.items() if token is not None and token < vocabulary.size}
