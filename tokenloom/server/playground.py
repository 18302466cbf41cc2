"""The playground: one static page."""

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

router = APIRouter()

_PAGE = files("tokenloom.server").joinpath("playground.html").read_text(encoding="utf-8")


def _digest(tag: str) -> str:
    [source] = re.findall(f"<{tag}>(.*?)</{tag}>", _PAGE, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


# The page holds an API key and shows a model's text, so it may run only its own code and call only this server.
_POLICY = (
    f"default-src 'none'; script-src {_digest('script')}; style-src {_digest('style')}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'"
)


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def playground() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"})
