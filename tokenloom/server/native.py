"""tokenloom's own routes."""

from typing import Any

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tokenloom.server.events import DONE, event
from tokenloom.server.job import current_ticket
from tokenloom.server.responses import EventResponse, WholeResponse
from tokenloom.server.routing import Router
from tokenloom.server.schemas import GenerateAnswer, GenerateBody
from tokenloom.server.service import TheService

router = Router()


@router.post("/generate", responses={200: {"model": GenerateAnswer, "content": {"text/event-stream": {}}}})
async def generate(body: GenerateBody, service: TheService) -> Response:
    """Continue a prompt."""
    request = body.to_request(service.tenant, service.adapter_for(body.model))
    current_ticket.get().adapter = request.adapter
    async with service.admitted(1, body.timeout):
        job = await service.submit([request])
    if body.stream:
        return EventResponse(job, lambda _, output: event(output.as_json()), lambda: DONE)
    return WholeResponse(job, lambda answers: answers[0].as_json())


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(service: TheService) -> dict[str, str]:
    """The worker is alive and has not stalled, or has yet to start."""
    service.check_health()
    return {"status": "ok"}


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(service: TheService) -> dict[str, str]:
    """The server takes requests."""
    service.check_ready()
    return {"status": "ready"}


@router.get("/info")
async def info(request: Request, service: TheService, model: str | None = None) -> dict[str, Any]:
    """A model, how it runs, and the limits. Asking loads nothing."""
    about, config = service.find(model).info(service.spelt(model)), service.config
    limits = about["limits"] | {"max_body_bytes": config.max_body_bytes, "request_timeout": config.request_timeout}
    limits["max_picture_bytes"] = config.max_picture_bytes
    return about | {"limits": limits, "models": list(service.registry.offers), "version": request.app.version}


@router.get("/metrics", response_class=Response)
async def metrics(service: TheService) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
