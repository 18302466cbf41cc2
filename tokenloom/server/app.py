"""The ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI

from tokenloom.server import native, openai, playground
from tokenloom.server.errors import install_error_handlers
from tokenloom.server.schemas import ErrorAnswer
from tokenloom.server.service import Service


def create_app(service: Service) -> FastAPI:
    errors = {"model": ErrorAnswer}
    app = FastAPI(
        title="tokenloom", version=version("tokenloom"), redoc_url=None, responses={"4XX": errors, "5XX": errors}
    )
    app.state.service = service
    install_error_handlers(app)
    for routes in (native, openai, playground):
        app.include_router(routes.router)
    return app
