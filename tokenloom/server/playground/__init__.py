"""The playground at /, and the API's reference at /docs. Neither page loads anything from elsewhere."""

import base64
import hashlib
from importlib.resources import files
from typing import Literal

from fastapi import APIRouter
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse

router = APIRouter(include_in_schema=False)


def _read(*names: str) -> str:
    return "\n".join(files(__name__).joinpath(name).read_text(encoding="utf-8") for name in names)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_STYLE = _read("page.css")
_SCRIPT = '"use strict";\n' + _read("examples.js", "client.js", "output.js", "form.js")
_PAGE = _read("page.html").replace("<style>", f"<style>{_STYLE}").replace("<script>", f"<script>{_SCRIPT}")
# The page holds an API key and shows a model's text, so it may run only its own code and call only this server.
_POLICY = (
    f"default-src 'none'; script-src {_digest(_SCRIPT)}; style-src {_digest(_STYLE)}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'"
)


@router.api_route("/", methods=["GET", "HEAD"])
async def playground() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"})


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
