"""Token bytes to text that is safe to show: whole characters, and never part of a stop string."""

import codecs
from collections.abc import Callable, Sequence

from tokenloom.sampling.lines import LineCutter, LineLimits

_FIRST_MARK, _MARKS = 0xD800, 2048  # lone surrogates, which neither a stop string nor decoded text can hold


class TextStream:
    """`may_stop` is asked whether a stop string counts, given how many bytes were pushed before it begins."""

    def __init__(
        self,
        stops: Sequence[str] = (),
        skip: int = 0,
        *,
        keep_stop: bool = False,
        may_stop: Callable[[int], bool] | None = None,
        line_limits: LineLimits | None = None,
    ) -> None:
        self.stopped = False
        self.stop_string: str | None = None
        self.may_stop = may_stop
        self.ignore_stops = False  # while set, a stop string that is completed is ordinary text
        self._stops = dict.fromkeys(stops, 0)  # each with the first place in the held text where it may still begin
        self._marked = {stop: stop for stop in stops}  # each with marks in place of the special tokens that it names
        self._marks: dict[str, str] = {}  # by a special token's name
        self._shown: dict[int, str] = {}  # what each mark is in the text
        self._keep_stop = keep_stop
        self._lines = LineCutter(line_limits) if line_limits else None
        self._skip = skip  # leading bytes that belong to the prompt, after token healing
        self._pushed = 0
        self._partial = b""  # the start of a character
        self._held = ""

    def push(self, piece: bytes) -> str:
        """The text that this token's bytes settle."""
        self._pushed += len(piece)
        if self._skip:
            piece, self._skip = piece[self._skip :], max(0, self._skip - len(piece))
        piece = self._partial + piece
        text, used = codecs.utf_8_decode(piece, "replace", False)
        self._partial = piece[used:]
        if self._lines and (end := self._lines.end_in(text)) is not None and not self.ignore_stops:
            self._partial = b""
            text = self._release(text[:end]) + self.finish()
            self.stopped = True
            return text
        return self._release(text) if self._stops else text

    def push_special(self, name: str, shown: bool = False) -> str:
        """A special token, which a stop string may name even if it is not shown."""
        if name not in self._marks and len(self._marks) < _MARKS and any(name in stop for stop in self._marked):
            mark = self._marks[name] = chr(_FIRST_MARK + len(self._marks))
            self._shown[ord(mark)] = name if shown else ""
            self._marked = {stop: form.replace(name, mark) for stop, form in self._marked.items()}
            self._stops = {form: self._stops.get(form, 0) for form in (*self._marked, *self._marked.values())}
        text = self._marks.get(name, name if shown else "")
        if text:
            text, self._partial = self._partial.decode(errors="replace") + text, b""
        return self._release(text)

    def finish(self) -> str:
        """Whatever was held back for a stop string or a character that never came."""
        return "" if self.stopped else self._held.translate(self._shown) + self._partial.decode(errors="replace")

    def _release(self, new: str) -> str:
        text = self._held + new
        # The stop that is completed first wins, so the cut does not depend on where tokens end.
        places = ((self._find(text, stop, start), stop) for stop, start in self._stops.items())
        if found := [(at + len(stop), at, stop) for at, stop in places if at >= 0]:
            _, cut, form = min(found)
            self.stopped = True
            self.stop_string = next(stop for stop, marked in self._marked.items() if form in (stop, marked))
            return text[:cut].translate(self._shown) + (self.stop_string if self._keep_stop else "")
        starts = {stop: _unfinished(text, stop, start) for stop, start in self._stops.items()}
        cut = min(starts.values(), default=len(text))
        self._stops = {stop: start - cut for stop, start in starts.items()}
        self._held = text[cut:]
        return text[:cut].translate(self._shown)

    def _find(self, text: str, stop: str, start: int) -> int:
        at = -1 if self.ignore_stops else text.find(stop, start)
        while at >= 0 and self.may_stop:
            if self.may_stop(self._pushed - len(self._partial) - len(text[at:].encode(errors="ignore"))):
                break
            at = text.find(stop, at + 1)
        return at


def _unfinished(text: str, stop: str, start: int) -> int:
    """Where the longest end of `text` that could still grow into `stop` begins."""
    at = text.find(stop[0], max(start, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
