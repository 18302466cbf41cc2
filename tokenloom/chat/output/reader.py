"""An answer's outputs as typed events. What is read does not depend on how the answer is cut into outputs."""

from dataclasses import replace

from tokenloom.chat.output.calls import CallReader
from tokenloom.chat.output.early_calls import EarlyCalls
from tokenloom.chat.output.events import End, Event, Reasoning, Text
from tokenloom.chat.output.rules import Rules
from tokenloom.chat.output.scanner import Part, Phase, Scanner
from tokenloom.engine.output import Output
from tokenloom.engine.request import Request


class AnswerReader:
    """Reads one answer that can only be text."""

    def __init__(self) -> None:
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
        return [Text(output.text)] if output.text else []


class TurnReader(AnswerReader):
    """Reads one answer that may also hold reasoning or calls."""

    def __init__(self, request: Request, rules: Rules, calls: CallReader | None) -> None:
        super().__init__()
        self._rules, self._calls = rules, calls
        self._shown = rules.tokens.spelled if request.skip_special_tokens is False else rules.tokens.skipped
        # The tokenizer has dropped the first space of a text that stands alone.
        markers = replace(rules.markers, drop_first_space=False) if request.stands_alone else rules.markers
        self._scanner = Scanner.start(markers)
        self._early_calls = EarlyCalls(markers, rules.calls, rules.tokens.spelled)
        self._only_text = False  # from here on
        self._unsettled = 0  # tokens of reasoning since the last that added to it

    def _events(self, output: Output) -> list[Event]:
        if self._only_text:
            return super()._events(output)
        scanner, tokens = self._scanner, self._rules.tokens
        parts = self._early_calls.push(self._scan(output))
        if finish := output.finish:
            ended = finish.finish_reason == "stop" and finish.stop_string is None
            parts += self._early_calls.finish(scanner.flush(), ended)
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
        self._only_text = scanner.phase is Phase.TEXT and not scanner.expected
        return events

    def _scan(self, output: Output) -> list[Part]:
        """A token at a time, to count those between the reasoning's markers, less whitespace before the closing one."""
        scanner, runs = self._scanner, list[tuple[Phase, list[bytes]]]()
        for piece in output.pieces:
            self._unsettled = self._unsettled + 1 if scanner.phase is Phase.REASONING else 0
            written = piece.encode() if isinstance(piece, str) else self._rules.token_bytes[piece]
            for phase, data in scanner.push(written):
                if phase is Phase.REASONING:
                    self._reasoning_tokens, self._unsettled = self._reasoning_tokens + self._unsettled, 0
                if runs and runs[-1][0] is phase:
                    runs[-1][1].append(data)
                else:
                    runs.append((phase, [data]))
        return [(phase, b"".join(run)) for phase, run in runs]
