"""Which of a format's markers count in one turn, given its tools, its output format and the end of its prompt."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from tokenloom.chat.markup import CallFormat, ChatFormat, ReasoningFormat, written
from tokenloom.chat.output.scanner import WHITESPACE, Markers, Phase
from tokenloom.chat.tools import ToolUse

if TYPE_CHECKING:
    from tokenloom.constraints import Grammar


def markers_of(
    chat_format: ChatFormat,
    in_answer: Callable[[str], bytes],
    use: ToolUse,
    content: "Grammar | None",
    tail: str,
    *,
    opens_a_turn: bool,
    drop_first_space: bool,
) -> Markers:
    """`in_answer` gives a marker as the answer has it, and `tail` is the end of the prompt."""
    calls, headers = chat_format.calls, chat_format.headers
    bare = calls is not None and not calls.starts
    free = content is None and not use.forced
    # Under a mask, a model that was never taught to reason could be led into it.
    reasoning = chat_format.reasoning or (chat_format.unnamed_reasoning if free else None)

    # Under tool_choice none a free turn still knows the markers of a call, in order to ban them.
    watched = calls if use.mode != "none" or (free and not headers) else None
    starts, first_only = _call_starts(watched, use) if watched else ([], [])
    opening = dict.fromkeys([*starts, *first_only], Phase.CALLS)
    if not use.forced:
        opening |= dict.fromkeys(chat_format.text_starts, Phase.TEXT)
    in_text = dict.fromkeys(chat_format.text_ends, Phase.OPENING)
    if not headers:
        in_text = dict.fromkeys(chat_format.strays, Phase.TEXT) | in_text | dict.fromkeys(starts, Phase.CALLS)
        in_text |= {reasoning.start: Phase.REASONING} if reasoning and reasoning.interrupts else {}
    if free and (watched or not headers):
        opening |= dict.fromkeys(chat_format.strays, Phase.OPENING)
    inside = {Phase.TEXT: in_text if free else {}}

    first, after_marker, reasons_again = Phase.OPENING, False, free and not headers
    if reasoning:
        inside[Phase.REASONING] = {reasoning.end: Phase.OPENING}
        # Some templates open the reasoning in the prompt, and some close it there.
        after_marker = not headers and tail.rstrip().endswith(reasoning.end)
        if tail.rstrip().endswith(reasoning.start) if opens_a_turn else _left_open(reasoning, tail, headers):
            first = Phase.REASONING
        if reasons_again:  # whatever the prompt says, a model without a mask may open it, or close it once more
            opening |= {reasoning.start: Phase.REASONING, reasoning.end: Phase.OPENING}
        elif opens_a_turn and first is Phase.OPENING and not after_marker:
            opening[reasoning.start] = Phase.REASONING
    unmarked = Phase.CALLS if bare else Phase.TEXT
    if first is Phase.OPENING and ((free and not opens_a_turn) or not (opening or drop_first_space or after_marker)):
        first = unmarked

    may_lead, must_lead = _leading_whitespace(content)
    return Markers(
        first=first,
        opening={in_answer(marker): phase for marker, phase in opening.items()},
        inside={of: {in_answer(marker): phase for marker, phase in each.items()} for of, each in inside.items()},
        unmarked=unmarked,
        drop_first_space=drop_first_space,
        trim_first=first is not unmarked
        and not must_lead
        and (after_marker or headers or bool(opening and not free and not may_lead)),
        trim_later=not must_lead,
        reasons_again=reasons_again,
        calls_in_reasoning=tuple(start.encode() for start in calls.starts if start) if calls and not headers else (),
        call_end=written(calls.after_arguments[0]).rpartition("\n")[2].encode() if calls else b"",
    )


@lru_cache(32)
def begins_with_brace(content: "Grammar") -> bool:
    """Whether every match does, after any whitespace."""
    return not any(content.allows(bytes([byte])) for byte in range(256) if byte not in WHITESPACE + b"{")


def _call_starts(calls: CallFormat, use: ToolUse) -> tuple[list[str], list[str]]:
    """What opens a call anywhere in text, and what does so only at the start of a part.

    A call that has no marker has opened once it names a tool. Until then it could be code, or an answer in JSON.
    """
    marked = [start for start in calls.starts if start]
    if "" not in calls.starts or (use.forced and calls.starts[0]):
        return marked, []
    heads = [written(calls.open + before).lstrip() for before in calls.before_name]
    heads += [head.replace(" ", "") for head in heads]
    unmarked = [head + tool.name + calls.after_name[0][0] for head in heads for tool in use.tools]
    # JSON in the middle of text is more likely to be an example.
    return (marked, unmarked) if calls.arguments == "json" else (marked + unmarked, [])


def _left_open(reasoning: ReasoningFormat, message: str, headers: bool) -> bool:
    """Whether a message that is to be continued ends in the middle of its reasoning."""
    before, start, _ = message.rpartition(reasoning.end)[2].partition(reasoning.start)
    return bool(start) and (headers or reasoning.interrupts or not before.strip())


def _leading_whitespace(content: "Grammar | None") -> tuple[bool, bool]:
    """Whether the content's own format lets it begin with whitespace, and whether it has to."""
    if content is None or not any(content.allows(bytes([byte])) for byte in WHITESPACE):
        return False, False
    others = (bytes([byte]) for byte in (*b'{["', *range(256)) if byte not in WHITESPACE)
    return True, not any(map(content.allows, others))
