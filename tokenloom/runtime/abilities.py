"""What a model can do besides plain text, which is known without loading it."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from tokenloom.chat import Chat
from tokenloom.chat.infill import Infill
from tokenloom.config import EngineConfig
from tokenloom.constraints import Compiler
from tokenloom.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Abilities:
    template: str | None
    tools: bool
    reasoning: bool
    infill: bool

    @classmethod
    def of(cls, vocabulary: Vocabulary, config: EngineConfig) -> Self:
        chat = Chat(
            vocabulary,
            partial(Compiler, vocabulary),
            format_name=config.chat_format,
            template_file=config.chat_template,
        )
        return cls(chat.template, chat.calls_tools, chat.reasons, Infill.of(vocabulary) is not None)
