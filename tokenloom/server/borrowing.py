"""Which model a request means, and the bound on those that wait for one to load."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tokenloom.engine.policy import usual_max_running
from tokenloom.errors import OverloadedError
from tokenloom.runtime.offer import Offer
from tokenloom.runtime.tasks import wrong_task
from tokenloom.server.access import Key
from tokenloom.server.errors import NotFoundError
from tokenloom.server.job import Ticket

_NO_NAME = (None, "", "dummy")  # huggingface_hub, given only a URL, asks for "dummy"
_MOST_LISTED = 20


def find_offer(offers: Mapping[str, Offer], model: str | None, task: str | None) -> Offer:
    """A request's name is only ever compared with the operator's, so it opens no path and starts no download."""
    named = offers.get(model or "") or next((each for each in offers.values() if model in each.adapters), None)
    able = next((each for each in offers.values() if each.task and task in (None, each.task)), None)
    if able and not named and model not in _NO_NAME:
        raise NotFoundError("model", f"{model!r:.200} is not served here; {_served(offers)}.", code="model_not_found")
    offer = named or able or next(each for each in offers.values() if each.task)
    if task and offer.task not in (None, task):
        raise wrong_task(offer.name, offer.task, task, able.name if able else None)
    return offer


def _served(offers: Mapping[str, Offer]) -> str:
    names, adapters = list(offers), [name for offer in offers.values() for name in offer.adapters]
    if len(names) == 1:
        return f"the model's name is {names[0]!r}" + (f", and its adapters are {_listed(adapters)}" if adapters else "")
    return f"the models are {_listed(names + adapters)}"


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_MOST_LISTED])) + (" and more" if len(names) > _MOST_LISTED else "")


class WaitingRoom:
    """Holds as many requests for a model as its queue will. Only the event loop touches it."""

    def __init__(self) -> None:
        self._places: dict[Offer, Counter[Key | None]] = {}
        self._tickets: dict[int, Ticket] = {}  # of the open requests that have waited

    @property
    def unadmitted(self) -> int:
        """Requests that wait, or have waited and are on their way to the model's queue."""
        return sum(not ticket.admission for ticket in self._tickets.values())

    @contextmanager
    def place(self, offer: Offer, ticket: Ticket) -> Iterator[None]:
        """As in the queue, a key that holds less than an equal part gets in even when it is full."""
        places, key = self._places.setdefault(offer, Counter()), ticket.key
        device = offer.surveyed.device if offer.surveyed else "cpu"
        capacity = (offer.config.max_running or usual_max_running(device)) + offer.config.max_waiting
        within_share = places[key] < capacity // len((+places).keys() | {key}) and places.total() < 2 * capacity
        if places.total() >= capacity and not within_share:
            raise OverloadedError(f"{capacity:,} requests are waiting for the model to load. Try again shortly.")
        ticket.waited, self._tickets[id(ticket)] = True, ticket
        ticket.held.callback(self._tickets.pop, id(ticket))
        places[key] += 1
        try:
            yield
        finally:
            places[key] -= 1
