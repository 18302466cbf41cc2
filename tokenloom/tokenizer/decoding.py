"""Where a tokenizer's text is not just each token's bytes in turn, as byte-level BPE's is.

Other decoders look at neighbours: they drop the first space, replace a whole run of byte tokens if one is invalid, or
close up the spaces around punctuation.
"""

import re
from collections.abc import Sequence

from tokenloom.tokenizer import Tokenizer, clean_spaces

_SAFE_CUT = re.compile(r".*[^ ]{4}", re.S)  # the clean-up looks at no more than three characters after a space


class Decoding:
    """What one tokenizer does when it decodes."""

    def __init__(self, tokenizer: Tokenizer, pieces: Sequence[bytes]) -> None:
        self.decode = tokenizer.decode
        self.byte_tokens = {token for token, name in tokenizer.names().items() if re.fullmatch("<0x..>", name)}
        self.byte_tokens |= {
            token for token, piece in enumerate(pieces) if piece.decode(errors="ignore").encode() != piece
        }
        spaced = next((token for token, piece in enumerate(pieces) if re.fullmatch(rb" [a-z]+", piece)), None)
        self.drops_first_space = spaced is not None and not self.decode([spaced]).startswith(" ")
        self.cleans_spaces = tokenizer.cleans_spaces


class Window:
    """The last tokens of one answer, which the tokenizer must see together to have the last word on their text."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self._context: list[int] = []  # the last token that has been decoded
        self._waiting: list[int] = []  # a run of byte tokens, whose text is not known until it ends
        self._texts: list[str] = []  # of each of those by itself
        self._uncleaned = ""

    def push(self, token: int, text: str) -> list[str]:
        """Takes a token and its text by itself, and gives the text of each token that this settles."""
        self._waiting.append(token)
        self._texts.append(text)
        return [] if token in self._decoding.byte_tokens else self._settle(last=False)

    def finish(self) -> list[str]:
        return self._settle(last=True) if self._waiting or self._uncleaned else []

    def _settle(self, last: bool) -> list[str]:
        decoding, window, texts = self._decoding, self._context + self._waiting, self._texts
        text = decoding.decode(window)[len(decoding.decode(self._context)) :]
        self._context, self._waiting, self._texts = window[-1:], [], []
        if decoding.cleans_spaces:
            text = self._uncleaned + text
            cut = len(text) if last else found.end() if (found := _SAFE_CUT.match(text)) else 0
            text, self._uncleaned = clean_spaces(text[:cut]), text[cut:]
        return texts if "".join(texts) == text else [""] * (len(texts) - 1) + [text]
