"""Which of a format's markers count in one turn, given its tools, its output format and the end of its prompt."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from tokenloom.chat.formats import CallFormat, ChatFormat, written
from tokenloom.chat.scanner import WHITESPACE, Markers, Phase
from tokenloom.chat.tools import ToolUse

if TYPE_CHECKING:
    from tokenloom.sampling.constraints import Grammar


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
    calls, reasoning = chat_format.calls, chat_format.reasoning
    bare = calls is not None and not calls.starts
    free = content is None and not use.forced

    # Under tool_choice none a free turn still knows the markers of a call, in order to ban them.
    watched = calls and (use.mode != "none" or (free and not chat_format.headers))
    starts = [start for start in calls.starts if start] if calls and watched else []
    opening = dict.fromkeys([*starts, *(_unmarked_starts(calls, use) if calls and watched else ())], Phase.CALLS)
    if not use.forced:
        opening |= dict.fromkeys(chat_format.text_starts, Phase.TEXT)
    in_text = dict.fromkeys(chat_format.text_ends, Phase.OPENING)
    in_text |= {} if chat_format.headers else dict.fromkeys(starts, Phase.CALLS)
    inside = {Phase.TEXT: in_text if free else {}}

    first, after_marker = Phase.OPENING, False
    if reasoning:
        inside[Phase.REASONING] = {reasoning.end: Phase.OPENING}
        # Some templates open the reasoning in the prompt, and some close it there.
        ended = not chat_format.headers and tail.rstrip().endswith(reasoning.end)
        if (
            tail.rstrip().endswith(reasoning.start)
            if opens_a_turn
            else tail.rfind(reasoning.start) > tail.rfind(reasoning.end)
        ):
            first = Phase.REASONING
        elif opens_a_turn and not ended:
            opening[reasoning.start] = Phase.REASONING
        after_marker = ended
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
        and (after_marker or chat_format.headers or bool(opening and not free and not may_lead)),
        trim_later=not must_lead,
    )


@lru_cache(32)
def begins_with_brace(content: "Grammar") -> bool:
    """Whether every match does, after any whitespace."""
    return not any(content.allows(bytes([byte])) for byte in range(256) if byte not in WHITESPACE + b"{")


def _unmarked_starts(calls: CallFormat, use: ToolUse) -> list[str]:
    """A call that has no marker has opened once it names a tool. Until then it could be an answer in JSON."""
    if "" not in calls.starts:
        return []
    heads = [written(before) for before in calls.before_name]
    heads += [head.replace(" ", "") for head in heads]
    return [head + tool.name + calls.after_name[0][0] for head in heads for tool in use.tools]


def _leading_whitespace(content: "Grammar | None") -> tuple[bool, bool]:
    """Whether the content's own format lets it begin with whitespace, and whether it has to."""
    if content is None or not any(content.allows(bytes([byte])) for byte in WHITESPACE):
        return False, False
    others = (bytes([byte]) for byte in (*b'{["', *range(256)) if byte not in WHITESPACE)
    return True, not any(map(content.allows, others))
