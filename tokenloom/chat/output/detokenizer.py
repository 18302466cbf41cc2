"""An answer's text exactly as transformers decodes it, a token at a time.

The engine joins each token's bytes, which is exact for byte-level BPE. Other decoders look at neighbours: they drop
the first space, replace a whole run of byte tokens if one is invalid, or close up the spaces around punctuation.
"""

import re

from tokenloom.engine.output import Output
from tokenloom.tokenizer import clean_spaces
from tokenloom.tokenizer.vocabulary import Vocabulary

_SAFE_CUT = re.compile(r".*[^ ]{4}", re.S)  # the clean-up looks at no more than three characters after a space


class Decoding:
    """What one tokenizer does when it decodes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        tokenizer, pieces = vocabulary.tokenizer, vocabulary.pieces
        self.skipped = vocabulary.special | vocabulary.end_tokens
        self.decode = tokenizer.decode
        self.byte_tokens = {token for token, name in tokenizer.names().items() if re.fullmatch("<0x..>", name)}
        self.byte_tokens |= {
            token for token, piece in enumerate(pieces) if piece.decode(errors="ignore").encode() != piece
        }
        spaced = next((token for token, piece in enumerate(pieces) if re.fullmatch(rb" [a-z]+", piece)), None)
        self.drops_first_space = spaced is not None and not self.decode([spaced]).startswith(" ")
        self.cleans_spaces = tokenizer.cleans_spaces


class Detokenizer:
    """Decodes one answer."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self._context: list[int] = []  # the last token that has been decoded
        self._waiting: list[int] = []  # a run of byte tokens, whose text is not known until it ends
        self._uncleaned = ""

    def push(self, output: Output) -> str:
        decoding, last = self._decoding, output.last
        self._waiting += [token for token in output.token_ids if token not in decoding.skipped]
        settled = len(self._waiting)
        while settled and not last and self._waiting[settled - 1] in decoding.byte_tokens:
            settled -= 1
        window, self._waiting = self._context + self._waiting[:settled], self._waiting[settled:]
        text = decoding.decode(window)[len(decoding.decode(self._context)) :]
        self._context = window[-1:]
        if not decoding.cleans_spaces:
            return text
        text = self._uncleaned + text
        cut = len(text) if last else found.end() if (found := _SAFE_CUT.match(text)) else 0
        self._uncleaned = text[cut:]
        return clean_spaces(text[:cut])
