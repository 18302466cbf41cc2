"""Finds a model's format from its template, and never from its name, so that fine-tunes and later versions work.

A template that is given an earlier call writes what the model would have written. Its format is the one whose reader
gets that call back.
"""

import re
from dataclasses import dataclass, replace

from tokenloom.chat.formats import FORMATS, HERMES, OTHER_THINKING, THINK
from tokenloom.chat.markup import CallFormat, ChatFormat, Elements, Tags, pattern
from tokenloom.chat.messages import check_messages
from tokenloom.chat.output.calls import CallReader
from tokenloom.chat.prompt.history import arguments_as_text, with_own_ids
from tokenloom.chat.template import PROBE_MESSAGE, Template

_FUNCTION = {"name": "probe_call", "arguments": {"probe_key": "probe_value"}}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [{"id": "probe0000", "function": _FUNCTION}]}
_REASONED = {"role": "assistant", "content": "probe_answer", "reasoning_content": "probe_reasoning"}


@dataclass(frozen=True)
class Detected:
    format: ChatFormat
    template_shows_tools: bool
    space_before_reasoning_end: str  # as the template writes it, so that reasoning that we close is cached as history

    @property
    def shows_tools(self) -> bool:
        """Whether the model gets to see them, from its template or from us."""
        return self.template_shows_tools or (self.format.calls is not None and self.format.calls.explained)


def detect(template: Template, override: ChatFormat | None) -> Detected:
    prompt = template.probe([PROBE_MESSAGE], add_generation_prompt=True)
    reasoned = template.probe(check_messages([PROBE_MESSAGE, _REASONED]))
    space = re.search(r"probe_reasoning(\s*)", reasoned)
    # Some templates put their markers together from pieces, so that only what they write has them whole.
    found = override or _with_own_reasoning(_by_calls(template, prompt), f"{template.source}{prompt}{reasoned}")
    return Detected(found, "probe_tool" in prompt + _called(template, HERMES), space[1] if space else "")


def _called(template: Template, calls: CallFormat) -> str:
    messages = with_own_ids(check_messages([PROBE_MESSAGE, _CALLED]), calls)
    return template.probe(messages) or template.probe(arguments_as_text(messages))


def _by_calls(template: Template, prompt: str) -> ChatFormat:
    usual = _called(template, HERMES)
    for each in FORMATS.values():
        if calls := each.calls:
            called = _called(template, calls) if calls.ids else usual
            shown = (template.source or "") if calls.explained else prompt if "probe_tool" in prompt else ""
            hinted = calls.hint is not None and calls.hint in shown
            if _reads_back(calls, prompt, called) if "probe_call" in called else hinted:
                return each
    # JSON in these tags is Hermes, even if a template writes its keys in another order.
    return FORMATS["hermes" if re.search(r"<tool_call>\s*\{[^<]*probe_call", usual) else "plain"]


def _reads_back(calls: CallFormat, prompt: str, called: str) -> bool:
    head = pattern(calls.open) + pattern(*calls.before_name) + "probe_call"
    found = re.search(pattern(*filter(None, calls.starts)) + head, called)
    # A call without a marker must be all that the turn holds.
    answer = called[found.start() :] if found else called.removeprefix(prompt)
    read = CallReader(calls, ()).push(answer)
    value_end = rf"\s*{re.escape(calls.arguments.end)}" if isinstance(calls.arguments, Tags) else r"\W*?"
    value_end = r"\S*?</probe_key>" if isinstance(calls.arguments, Elements) else value_end
    ending = r"probe_value" + value_end + pattern(*calls.after_arguments) + pattern(*calls.close)
    expected = [("probe_call", '{"probe_key":"probe_value"}')]
    return [(call.name, "".join(call.arguments.split())) for call in read] == expected and bool(
        re.search(ending, answer)
    )


def _with_own_reasoning(found: ChatFormat, source: str) -> ChatFormat:
    """Models of one format differ in whether they reason. Most that do have a template that knows the marker."""
    for reasoning in filter(None, [found.reasoning, THINK]):
        if reasoning.start in source or reasoning.end in source:
            return FORMATS["think"] if found.name == "plain" else replace(found, reasoning=reasoning)
    if found.headers:
        return found
    for other in OTHER_THINKING:
        if other.reasoning and other.reasoning.is_named_in(source):
            return other if found.name == "plain" else replace(found, reasoning=other.reasoning)
    return replace(found, reasoning=None, unnamed_reasoning=found.reasoning or THINK, text_starts=(), text_ends=())
