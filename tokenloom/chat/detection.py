"""Finds a model's format from its template, and never from its name, so that fine-tunes and later versions work.

A template that is given an earlier call writes what the model would have written. Its format is the one whose reader
gets that call back.
"""

import re
from dataclasses import dataclass, replace

from tokenloom.chat.formats import FORMATS, OTHER_THINKING, THINK, CallFormat, ChatFormat, pattern
from tokenloom.chat.messages import check_messages
from tokenloom.chat.output.calls import CallReader
from tokenloom.chat.template import PROBE_MESSAGE, Template

_FUNCTION = {"name": "probe_call", "arguments": {"probe_key": "probe_value"}}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [{"id": "probe0000", "function": _FUNCTION}]}
_REASONED = {"role": "assistant", "content": "probe_answer", "reasoning_content": "probe_reasoning"}


@dataclass(frozen=True)
class Detected:
    format: ChatFormat
    shows_tools: bool
    space_before_reasoning_end: str  # as the template writes it, so that reasoning that we close is cached as history


def detect(template: Template, override: ChatFormat | None) -> Detected:
    prompt = template.probe([PROBE_MESSAGE], add_generation_prompt=True)
    called = template.probe(check_messages([PROBE_MESSAGE, _CALLED]))
    reasoned = template.probe(check_messages([PROBE_MESSAGE, _REASONED]))
    space = re.search(r"probe_reasoning(\s*)", reasoned)
    # Some templates put their markers together from pieces, so that only what they write has them whole.
    found = override or _with_own_reasoning(_by_calls(prompt, called), f"{template.source}{prompt}{reasoned}")
    return Detected(found, "probe_tool" in prompt + called, space[1] if space else "")


def _by_calls(prompt: str, called: str) -> ChatFormat:
    for each in FORMATS.values():
        if calls := each.calls:
            hinted = calls.hint is not None and calls.hint in prompt and "probe_tool" in prompt
            if _reads_back(calls, prompt, called) if "probe_call" in called else hinted:
                return each
    # JSON in these tags is Hermes, even if a template writes its keys in another order.
    return FORMATS["hermes" if re.search(r"<tool_call>\s*\{[^<]*probe_call", called) else "plain"]


def _reads_back(calls: CallFormat, prompt: str, called: str) -> bool:
    head = pattern(calls.open) + pattern(*calls.before_name) + "probe_call"
    found = re.search(pattern(*filter(None, calls.starts)) + head, called)
    # A call without a marker must be all that the turn holds.
    answer = called[found.start() :] if found else called.removeprefix(prompt)
    read = CallReader(calls, ()).push(answer)
    ending = r"probe_value(\W|</\w+>)*?" + pattern(*calls.after_arguments) + pattern(calls.close)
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
