"""An answer's tokens as text that is safe to show: whole characters, and never part of a stop string."""

import codecs
from collections.abc import Mapping, Sequence

from tokenloom.sampling.lines import LineCutter, LineLimits
from tokenloom.sampling.stops import Piece, StopStrings, Written
from tokenloom.tokenizer.decoding import Decoding, Window


class Detokenizer:
    """Decodes one answer, once. Besides its text it gives one piece for each token, from which a chat is read.

    A special token that has `token_bytes` is markup. Its piece is its id, so no text can pass for it.
    """

    def __init__(
        self,
        token_bytes: Sequence[bytes],
        special_names: Mapping[int, bytes] | None = None,
        *,
        show_special: bool = False,
        stops: StopStrings | None = None,
        line_limits: LineLimits | None = None,
        skip: int = 0,
        decoding: Decoding | None = None,
    ) -> None:
        self.stops, self.stopped = stops, False
        self._token_bytes, self._special_names, self._show_special = token_bytes, special_names or {}, show_special
        self._lines = LineCutter(line_limits) if line_limits else None
        self._skip = skip  # leading bytes that belong to the prompt, after token healing
        self._window = Window(decoding) if decoding else None
        self._plain = not (stops or line_limits or decoding)  # as most answers are
        self._pushed = 0
        self._partial = b""  # the start of a character
        self._text = ""
        self._pieces: list[Piece] = []

    def push(self, token: int) -> None:
        if token in self._special_names:
            self._push_special(token)
            return
        data = self._token_bytes[token]
        self._pushed += len(data)
        if self._skip:
            data, self._skip = data[self._skip :], max(0, self._skip - len(data))
        data = self._partial + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        if self._plain:
            self._text += text
            self._pieces.append(text)
        elif self._window:
            for settled in self._window.push(token, text):
                self._write(settled)
        elif self._lines and (end := self._lines.end_in(text)) is not None and not (self.stops and self.stops.ignored):
            self._partial = b""
            self._write(text[:end])
            self.finish()
            self.stopped = True
        else:
            self._write(text)

    def finish(self) -> None:
        """Settle whatever was held back for a stop string or a character that never came."""
        if self.stopped:
            return
        for text in self._window.finish() if self._window else ():
            self._write(text)
        self._settle(self.stops.finish() if self.stops else [])
        if self._partial and not self._window:
            rest, self._partial = self._partial.decode(errors="replace"), b""
            self._text += rest
            if self._pieces and isinstance(last := self._pieces[-1], str):
                self._pieces[-1] = last + rest
            else:
                self._pieces.append(rest)

    def take(self) -> tuple[str, list[Piece]]:
        """The text that has been settled since the last call, and the same as pieces."""
        taken = self._text, self._pieces
        self._text, self._pieces = "", []
        return taken

    def _push_special(self, token: int) -> None:
        """A stop string may name one, even if it is not shown."""
        name, markup = self._special_names[token].decode(), self._token_bytes[token]
        text = name if self._show_special else ""
        searched = name if markup or (self.stops and self.stops.names(name)) else text
        if searched and self._partial:
            cut_off, self._partial = self._partial.decode(errors="replace"), b""
            self._write(cut_off)
        written = Written(token if markup else text, text, searched, self._pushed, special=True)
        self._pushed += len(markup)
        if not self.stopped:
            self._settle(self.stops.push(written) if self.stops else [written])

    def _write(self, text: str) -> None:
        if self.stops is None or self.stops.cannot_matter(text):
            self._text += text
            self._pieces.append(text)
        else:
            self._settle(self.stops.push(Written(text, text, text, self._pushed - len(self._partial))))

    def _settle(self, settled: list[Written]) -> None:
        for written in settled:
            self._text += written.text
            self._pieces.append(written.piece)
        self.stopped = self.stops is not None and self.stops.found is not None
