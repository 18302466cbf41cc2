"""The router of the API. FastAPI finds a route and documents it, and a POST route's body is parsed here."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, get_type_hints

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from tokenloom.server.body import parse_body, read_body
from tokenloom.server.job import current_ticket
from tokenloom.server.responses import json_response
from tokenloom.server.service import Service

_SMALL_BODY = 16_384  # bytes that are quicker to check than to hand to a thread


class _Route(APIRoute):
    """A POST route takes its `body` and the service, and returns a Response or a value to send as JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if self.methods != {"POST"}:
            return super().get_route_handler()
        model = get_type_hints(self.endpoint)["body"]

        # FastAPI's own handler would read a body of any size, and parse it on the event loop.
        async def handle(request: Request) -> Response:
            service: Service = request.app.state.service
            ticket = current_ticket.get()
            if ticket.key:
                ticket.held.enter_context(ticket.key.request())
            hold = partial(service.picture_memory.hold, ticket) if model.TAKES_PICTURES else None
            data = await read_body(request, service.config, hold)
            ticket.body_bytes = len(data)
            model.model_rebuild()  # only the first time, and here, since some versions cannot on two threads at once
            body = await service.offload(partial(parse_body, data, model, service.config.ignore_field), _SMALL_BODY)
            if body.BORROWS:
                await service.borrow(body.wanted_model(service.names), body.TASK, getattr(body, "timeout", None))
            answer = await self.endpoint(body, service)
            return answer if isinstance(answer, Response) else json_response(answer)

        return handle


class Router(APIRouter):
    def __init__(self, **options: Any) -> None:
        super().__init__(route_class=_Route, **options)
