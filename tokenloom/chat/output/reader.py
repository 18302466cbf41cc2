"""An answer's outputs as typed events. What is read does not depend on how the answer is cut into outputs."""

from dataclasses import replace

from tokenloom.chat.output.calls import CallReader
from tokenloom.chat.output.detokenizer import Detokenizer
from tokenloom.chat.output.events import End, Event, Reasoning, Text
from tokenloom.chat.output.rules import Rules
from tokenloom.chat.output.scanner import Phase, Scanner
from tokenloom.chat.output.splitter import Splitter
from tokenloom.engine.output import Output


class AnswerReader:
    """Reads one answer that can only be text."""

    def __init__(self, detokenizer: Detokenizer | None = None) -> None:
        self._detokenizer = detokenizer
        self._called, self._reasoning_tokens = False, 0

    def read(self, output: Output) -> list[Event]:
        """Give it each output in turn, or all of them joined."""
        events = self._events(output)
        if finish := output.finish:
            called = self._called and finish.finish_reason == "stop"
            reason = "tool_calls" if called else finish.finish_reason
            events.append(End(reason, finish.stop_string, self._reasoning_tokens))
        return events

    def _events(self, output: Output) -> list[Event]:
        return [Text(text)] if (text := self._text(output)) else []

    def _text(self, output: Output) -> str:
        return self._detokenizer.push(output) if self._detokenizer else output.text


class TurnReader(AnswerReader):
    """Reads one answer that may also hold reasoning or calls."""

    def __init__(
        self, rules: Rules, calls: CallReader | None, skip_special_tokens: bool, detokenizer: Detokenizer | None = None
    ) -> None:
        super().__init__(detokenizer)
        self._rules, self._calls = rules, calls
        self._shown = rules.tokens.skipped if skip_special_tokens else rules.tokens.spelled
        markers = replace(rules.markers, drop_first_space=False) if detokenizer else rules.markers
        self._splitter = Splitter(markers, rules.calls, rules.tokens.spelled)
        self._only_text = False  # from here on
        # Outputs do not say which token wrote what, so the reasoning is followed a second time, by its tokens.
        self._counter = Scanner.start(rules.markers)
        self._interruptible = Phase.REASONING in markers.inside.get(Phase.TEXT, {}).values()
        self._unsettled = 0  # tokens of it since the last that added a byte

    def _events(self, output: Output) -> list[Event]:
        if self._only_text:
            return super()._events(output)
        splitter, tokens = self._splitter, self._rules.tokens
        self._count_reasoning(output.token_ids)
        parts = splitter.push(self._text(output).encode())
        if finish := output.finish:
            parts += splitter.flush(ended=finish.finish_reason == "stop" and finish.stop_string is None)
        events: list[Event] = []
        for phase, data in parts:
            if phase is Phase.CALLS and self._calls:
                calls = self._calls.push(tokens.spelled(data).decode())
                events += calls
                self._called = self._called or bool(calls)
            elif phase is Phase.REASONING:
                events.append(Reasoning(tokens.spelled(data).decode()))
            elif text := self._shown(data).decode():
                events.append(Text(text))
        scanner = splitter.scanner
        self._only_text = scanner.phase is Phase.TEXT and not scanner.expected and not tokens.special
        return events

    def _count_reasoning(self, tokens: list[int]) -> None:
        """The tokens between the markers, without whitespace before the closing one."""
        counter = self._counter
        for token in tokens:
            if counter.phase is Phase.CALLS or (counter.phase is Phase.TEXT and not self._interruptible):
                return
            self._unsettled = self._unsettled + 1 if counter.phase is Phase.REASONING else 0
            if any(phase is Phase.REASONING for phase, _ in counter.push(self._rules.token_bytes[token])):
                self._reasoning_tokens += self._unsettled
                self._unsettled = 0
