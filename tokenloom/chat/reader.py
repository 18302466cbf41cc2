"""An answer's outputs as typed events. What is read does not depend on how the answer is cut into outputs."""

from tokenloom.chat.calls import CallReader
from tokenloom.chat.detokenizer import Detokenizer
from tokenloom.chat.events import End, Event, Reasoning, Text
from tokenloom.chat.guide import Rules
from tokenloom.chat.scanner import Phase, Scanner
from tokenloom.engine.output import Output


class Reader:
    """Reads one answer that can only be text."""

    def __init__(self, detokenizer: Detokenizer | None = None, drop_first_space: bool = False) -> None:
        self._detokenizer, self._drop_space = detokenizer, drop_first_space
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
        text = output.text
        if self._detokenizer:
            text = self._detokenizer.push(output)
        elif self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        return [Text(text)] if text else []


class TurnReader(Reader):
    """Reads one answer that may also hold reasoning or calls."""

    def __init__(self, rules: Rules, calls: CallReader | None, skip_special_tokens: bool) -> None:
        super().__init__()
        self._rules, self._calls = rules, calls
        self._shown = rules.tokens.skipped if skip_special_tokens else rules.tokens.spelled
        self._scanner = Scanner.start(rules.markers)
        # Outputs do not say which token wrote what, so the reasoning is followed a second time, by its tokens.
        self._counter = Scanner.start(rules.markers)
        self._tokens_in_reasoning = 0

    def _events(self, output: Output) -> list[Event]:
        self._count_reasoning(output.token_ids)
        parts = self._scanner.push(output.text.encode())
        events: list[Event] = []
        for phase, data in parts + self._scanner.flush() if output.finish else parts:
            if phase is Phase.CALLS and self._calls:
                calls = self._calls.push(self._rules.tokens.spelled(data).decode())
                events += calls
                self._called = self._called or bool(calls)
            elif phase is Phase.REASONING:
                events.append(Reasoning(self._rules.tokens.spelled(data).decode()))
            elif text := self._shown(data).decode():
                events.append(Text(text))
        return events

    def _count_reasoning(self, tokens: list[int]) -> None:
        """The tokens between the markers, without whitespace before the closing one."""
        counter = self._counter
        for token in tokens:
            if counter.phase is not Phase.REASONING and (counter.entered or counter.phase is not Phase.OPENING):
                return
            self._tokens_in_reasoning += counter.phase is Phase.REASONING
            if any(phase is Phase.REASONING for phase, _ in counter.push(self._rules.token_bytes[token])):
                self._reasoning_tokens = self._tokens_in_reasoning
