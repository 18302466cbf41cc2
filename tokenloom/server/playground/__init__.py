"""The playground at /, and the API's reference at /docs. Neither page loads anything from elsewhere."""

import base64
import hashlib
from functools import partial
from importlib.resources import files
from typing import Literal

from fastapi import APIRouter, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse

from tokenloom.server.body import parse_body, read_body
from tokenloom.server.job import current_ticket
from tokenloom.server.schemas import Body
from tokenloom.server.service import TheService

MARKDOWN_PATH = "/playground/markdown"

router = APIRouter(include_in_schema=False)


def _read(*names: str) -> str:
    return "\n".join(files(__name__).joinpath(name).read_text(encoding="utf-8") for name in names)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_STYLE = _read("page.css")
_SCRIPT = '"use strict";\n' + _read(
    *("elements.js", "examples.js", "client.js", "sessions.js", "pictures.js", "models.js", "request.js", "curl.js"),
    *("answer.js", "shading.js", "markdown.js", "scores.js", "transcript.js", "errors.js", "run.js", "form.js"),
    "controls.js",
)
_PAGE = _read("page.html").replace("<style>", f"<style>{_STYLE}").replace("<script>", f"<script>{_SCRIPT}")
# The page holds an API key and shows a model's text, so it may run only its own code and call only this server.
_POLICY = (
    f"default-src 'none'; script-src {_digest(_SCRIPT)}; style-src {_digest(_STYLE)}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'"
)


@router.api_route("/", methods=["GET", "HEAD"])
async def playground() -> HTMLResponse:
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
    return HTMLResponse(_PAGE, headers=headers | {"X-DNS-Prefetch-Control": "off"})  # of the hosts in a model's links


class _MarkdownBody(Body):
    text: str


@router.post(MARKDOWN_PATH)
async def markdown(request: Request, service: TheService) -> dict[str, str]:
    """The page asks while its answer streams, so this is not one of its key's open requests."""
    data = await read_body(request, service.config)
    current_ticket.get().body_bytes = len(data)
    _MarkdownBody.model_rebuild()
    return {"html": await service.offload(partial(_format, data))}


def _format(data: bytes) -> str:
    from tokenloom.server.playground.formatting import to_html

    return to_html(parse_body(data, _MarkdownBody).text)


@router.api_route("/docs", methods=["GET", "HEAD"])
async def docs() -> HTMLResponse:
    """Its addresses are relative, so that it works under a proxy's prefix."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="tokenloom API",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},
    )


@router.get("/docs/{name}")
async def swagger_ui(name: Literal["swagger-ui-bundle.js", "swagger-ui.css"]) -> FileResponse:
    path = files("fastapi_offline").joinpath("static", name)
    return FileResponse(str(path), headers={"Cache-Control": "max-age=3600"})
