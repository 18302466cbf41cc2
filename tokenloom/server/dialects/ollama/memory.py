"""The `context` of /api/generate: a conversation as a list of integers, which the client sends back.

It holds messages and not tokens, so the next prompt is written by the model's template as a chat's is. Each message is
its role's mark and then its code points. A client may cut the list's start to bound it.
"""

import sys
from collections.abc import Iterable
from itertools import pairwise

from tokenloom.errors import RequestError
from tokenloom.server.events import Json

_ROLES = dict(enumerate(("system", "user", "assistant"), sys.maxunicode + 1))
_MARKS = {role: mark for mark, role in _ROLES.items()}


def to_context(messages: Iterable[Json]) -> list[int]:
    context: list[int] = []
    for message in messages:
        context += [_MARKS[message["role"]], *map(ord, message["content"])]
    return context


def from_context(context: list[int]) -> list[Json]:
    starts = [at for at, number in enumerate(context) if number in _ROLES]
    if context and not (starts and min(context) >= 0 and max(context) <= max(_ROLES)):
        raise RequestError("context", "must be the context of an earlier answer of this server. Leave it out.")
    messages = [
        {"role": _ROLES[context[start]], "content": "".join(map(chr, context[start + 1 : end]))}
        for start, end in pairwise([*starts, len(context)])
    ]
    return messages[1:] if messages and messages[0]["role"] == "assistant" else messages  # its question was cut
