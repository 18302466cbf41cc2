"""Text to tokens and back, and chat templates, for every kind of checkpoint. It needs no torch or transformers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tokenizers

from tokenloom.tokenizer import jinja
from tokenloom.tokenizer.long_text import WINDOW, encoder_of, token_runs

_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Thread-safe. Every field is JSON data, and `backend` is the text of a tokenizer.json once parsed.

    The backend neither pads nor truncates. For a tokenizer that exists only as Python code it is a `PythonBackend`.
    """

    backend: Any
    roles: Mapping[str, str] = field(default_factory=dict)  # tokens by the names that templates use, as "bos_token"
    also_special: Sequence[str] = ()  # tokens that have no role and that the backend may not flag
    templates: Mapping[str, str] = field(default_factory=dict)  # by use, such as "default" and "tool_use"
    max_length: int | None = None  # of a text that the model was trained on
    truncates_left: bool = False
    has_token_types: bool = False  # the model is told which text of a pair a token is in
    cleans_spaces: bool = False  # decoded text needs `clean_spaces`
    class_name: str = "TokenizersBackend"  # transformers' name for it, which clients ask for

    @property
    def is_python(self) -> bool:
        """If so, it has no offsets, and no rules that could be copied."""
        return not isinstance(self.backend, tokenizers.Tokenizer)

    @cached_property
    def size(self) -> int:
        return int(self.backend.get_vocab_size())

    @cached_property
    def added(self) -> dict[int, tokenizers.AddedToken]:
        """The tokens that are found in a text before it is cut into words."""
        return dict(self.backend.get_added_tokens_decoder())

    @cached_property
    def special(self) -> frozenset[int]:
        named = (self.find(name) for name in (*self.roles.values(), *self.also_special))
        flagged = (index for index, token in self.added.items() if token.special)
        return frozenset(token for token in (*named, *flagged) if token is not None)

    def role(self, name: str) -> int | None:
        """The token with a role, such as "eos_token"."""
        return self.find(self.roles[name]) if name in self.roles else None

    def find(self, name: str) -> int | None:
        token: int | None = self.backend.token_to_id(name)
        return token

    def name(self, token: int) -> str | None:
        """As the vocabulary spells it, such as "Ġthe"."""
        name: str | None = self.backend.id_to_token(token)
        return name

    def names(self) -> dict[int, str]:
        return {token: name for name, token in self.backend.get_vocab().items()}

    def encode(self, text: str, *, framed: bool = True) -> list[int]:
        """`framed` puts the tokenizer's own tokens around the text, such as a start token."""
        # Unlike `encode`, this lets go of the GIL.
        tokens: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids
        return tokens

    def runs(self, text: str) -> Iterator[list[int]]:
        """The ids of a text with no frame, a run at a time and in bounded memory."""
        if len(text) <= WINDOW or self.is_python:
            return iter([self.encode(text, framed=False)])
        return token_runs(encoder_of(self.backend), text)

    def decode(self, tokens: list[int]) -> str:
        """Special tokens are written too."""
        text: str = self.backend.decode(tokens, skip_special_tokens=False)
        return text

    def render(self, messages: Sequence[Any], tools: Any = None, /, **options: Any) -> str:
        """A conversation's text. The options are those of transformers' apply_chat_template, and so is the result."""
        use = "tool_use" if tools is not None and "tool_use" in self.templates else "default"
        source = self.templates[use] if (given := options.pop("chat_template", None)) is None else given
        return jinja.render(self.templates.get(source, source), messages, tools, {**self.roles, **options})


def clean_spaces(text: str) -> str:
    """Close up the spaces that WordPiece and its like leave around punctuation."""
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
