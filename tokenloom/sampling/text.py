"""Token bytes to text that is safe to show: whole characters, and never part of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = (), skip: int = 0) -> None:
        self.stopped = False
        self._stops = dict.fromkeys(stops, 0)  # each with the first place in the held text where it may still begin
        self._skip = skip  # leading bytes that belong to the prompt, after token healing
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, piece: bytes) -> str:
        """The text that this token's bytes settle."""
        piece, self._skip = piece[self._skip :], max(0, self._skip - len(piece))
        text = self._held + self._decoder.decode(piece)
        # The stop that is completed first wins, so the cut does not depend on where tokens end.
        found = [(at + len(stop), at) for stop, start in self._stops.items() if (at := text.find(stop, start)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        starts = {stop: _unfinished(text, stop, start) for stop, start in self._stops.items()}
        cut = min(starts.values(), default=len(text))
        self._stops = {stop: start - cut for stop, start in starts.items()}
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """Whatever was held back for a stop string or a character that never came."""
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)


def _unfinished(text: str, stop: str, start: int) -> int:
    """Where the longest end of `text` that could still grow into `stop` begins."""
    at = text.find(stop[0], max(start, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
