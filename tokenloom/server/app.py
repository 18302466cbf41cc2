"""The ASGI application."""

import warnings
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from tokenloom.server import dialects, native, playground
from tokenloom.server.errors import translate
from tokenloom.server.gate import Gate
from tokenloom.server.schemas import ErrorAnswer
from tokenloom.server.service import Service
from tokenloom.server.sites import cors_origins


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The gate checks keys. Declaring them gives /docs its Authorize button."""
        with warnings.catch_warnings():  # FastAPI silences this where it expects a body's validator to be built
            warnings.filterwarnings("ignore", "The 'alias' attribute")
            document = super().openapi()
        if self.state.service.keys:
            document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"key": []}]
        return document


def create_app(service: Service) -> FastAPI:
    errors = {"model": ErrorAnswer}
    app = _App(
        title="tokenloom",
        version=version("tokenloom"),
        docs_url=None,  # the playground serves it, with its scripts
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": errors, "5XX": errors},
        exception_handlers={HTTPException: translate},
    )
    app.state.service = service
    for router in (native.router, *dialects.ROUTERS, playground.router):
        app.include_router(router)
    app.add_middleware(Gate, service=service)
    if origins := cors_origins(service.config):
        app.add_middleware(  # outside the gate: a preflight has no key, and a page must be able to read its errors
            CORSMiddleware,
            allow_origins=sorted(origins),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Request-Id", "Retry-After", "X-Should-Retry"],
        )
    return app
