"""Pairs tools' results with their calls. Most templates write no ids, so a model pairs them by position."""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import RequestError

Message = dict[str, Any]


class UnpairedError(RequestError):
    """Clients mend their history on these errors, and know them by each protocol's wording, so the ids are data."""

    def __init__(self, param: str, *parts: str, call_ids: tuple[str, ...] = ()) -> None:
        super().__init__(param, *parts)
        self.call_ids = call_ids


class UnknownCallError(UnpairedError):
    """A result answers no earlier call, or one that has its result already."""


class MissingResultError(UnpairedError):
    """The conversation goes on past calls that have no result."""


@dataclass
class _Call:
    call: Message
    result: Message | None = None


class _Waiting:
    """The calls that have no result yet, by what a result may know of its call."""

    def __init__(self) -> None:
        self._calls: defaultdict[tuple[str, str], deque[_Call]] = defaultdict(deque)

    def add(self, calls: list[_Call]) -> None:
        """The newest message's calls come first, as some clients number their calls anew in each turn."""
        for each in reversed(calls):
            for key in ("id", _id(each.call, "id")), ("name", each.call["function"]["name"]), ("any", ""):
                self._calls[key].appendleft(each)

    def answer(self, result: Message) -> bool:
        """Histories in transformers' style have no ids, and then a result goes by its name or by its place."""
        if call_id := _id(result, "tool_call_id"):
            keys = [("id", call_id), ("id", "")]
        else:
            keys = [("name", _id(result, "name")), ("any", "")]
        for key in keys:
            calls = self._calls[key]
            while calls:
                if (each := calls.popleft()).result is None:
                    each.result = result
                    return True
        return False


def pair_results(messages: list[Message], last_may_wait: bool) -> list[Message]:
    """Checked messages, with each message's calls followed by their results, in the order of the calls."""
    turns: list[tuple[int, Message, list[_Call]]] = []
    waiting = _Waiting()
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            turns.append((index, message, calls := list(map(_Call, message.get("tool_calls", ())))))
            waiting.add(calls)
        elif not waiting.answer(message):
            call_id = _id(message, "tool_call_id")
            named = f" with the id {call_id!r:.80}" if call_id else ""
            problem = f"message {index} is a tool's result, but no earlier call{named} waits for one."
            raise UnknownCallError("messages", problem, call_ids=(call_id,))

    paired: list[Message] = []
    for index, message, calls in turns:
        missing = tuple(_id(each.call, "id") or each.call["function"]["name"] for each in calls if not each.result)
        if missing and not (last_may_wait and index == len(messages) - 1):
            problem = f"each call in message {index} needs a tool's result, and these have none: "
            raise MissingResultError("messages", f"{problem}{', '.join(missing):.400}.", call_ids=missing)
        paired += _with_results(message, calls, len(paired))
    return paired


def _with_results(message: Message, calls: list[_Call], position: int) -> list[Message]:
    """Templates that do look a result's call up need ids that tell the calls apart."""
    if not calls:
        return [message]
    ids = [_id(each.call, "id") for each in calls]
    if not all(ids) or len(set(ids)) < len(ids):
        ids = [f"call{position + offset:05}" for offset in range(len(calls))]
    pairs = list(zip(ids, calls, strict=True))
    results = [each.result | {"tool_call_id": call_id} for call_id, each in pairs if each.result]
    return [message | {"tool_calls": [each.call | {"id": call_id} for call_id, each in pairs]}, *results]


def _id(fields: Message, name: str) -> str:
    return str(fields.get(name, ""))
