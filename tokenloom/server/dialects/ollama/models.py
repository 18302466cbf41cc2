"""The lists of models. Asking loads nothing, and no request changes what is on offer."""

import hashlib
import time
from functools import partial
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request

from tokenloom.errors import LoadError
from tokenloom.runtime.offer import Offer
from tokenloom.server.dialects.ollama.answers import timestamp
from tokenloom.server.dialects.ollama.bodies import ShowBody
from tokenloom.server.dialects.ollama.routes import ERRORS
from tokenloom.server.errors import HttpError
from tokenloom.server.events import Json
from tokenloom.server.routing import Router
from tokenloom.server.service import Service, TheService

if TYPE_CHECKING:
    from tokenloom.runtime.abilities import Abilities

VERSION = "0.32.0"  # of Ollama, whose API this is. Applications switch features on and off by it.
_STARTED = time.time()
_CENTURY = 100 * 365 * 86_400  # clients need a time even for a model that stays
_PRECISIONS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_TASKS = {"generate": "completion", "embed": "embedding", "rerank": "rerank"}

router = Router(prefix="/api", responses=ERRORS)
refusals = APIRouter(prefix="/api", include_in_schema=False)


@router.get("/version")
@router.head("/version", include_in_schema=False)
async def version(request: Request) -> Json:
    """The version of Ollama whose API this is, and the server's own."""
    return {"version": VERSION, "tokenloom": request.app.version}


@router.get("/tags")
@router.head("/tags", include_in_schema=False)
async def tags(service: TheService) -> Json:
    """The models on offer, each with its adapters after it."""
    return {"models": [_entry(name, service.find(name)) for name in service.names]}


@router.get("/ps")
async def ps(service: TheService) -> Json:
    """The models that are loaded."""
    offers = [service.find(name) for name in service.registry.offers]
    return {"models": [_entry(each.name, each) | _residence(each, service) for each in offers if each.runtime]}


@router.post("/show")
async def show(body: ShowBody, service: TheService) -> Json:
    """What a model is, and what it can do."""
    name = service.spelt(body.model or body.name)
    offer = service.find(name)
    if not offer.task:
        raise LoadError(offer.name, offer.fault)
    adapter = name if name in offer.adapters else None
    abilities, entry = await service.offload(partial(offer.abilities, adapter)), _entry(adapter or offer.name, offer)
    summary, family = offer.summary, entry["details"]["family"]
    facts: Json = {"general.architecture": family, "general.basename": offer.name}
    facts[f"{family}.context_length"] = offer.context
    if summary:
        facts |= {"general.parameter_count": summary.parameters, f"{family}.embedding_length": summary.width}
    return {
        "modelfile": f"FROM {entry['model']}\n",
        "parameters": f"num_ctx {offer.context}",  # where applications look for the context that a request really has
        "template": abilities.template or "{{ .Prompt }}",
        "details": entry["details"],
        "model_info": facts,
        "capabilities": _capabilities(offer.task, abilities, bool(offer.info()["pictures"])),
        "modified_at": entry["modified_at"],
    }


@refusals.post("/pull")
@refusals.post("/push")
@refusals.post("/create")
@refusals.post("/copy")
@refusals.delete("/delete")
@refusals.api_route("/blobs/{digest}", methods=["HEAD", "POST"])
async def change_models(request: Request) -> None:
    problem = "is not supported: a request cannot download, upload, make or delete a model"
    way_out = "The operator offers models, with tokenloom serve MODEL ..., and /api/tags lists them."
    raise HttpError(400, "invalid_request", f"{request.scope['route'].path} {problem}. {way_out}")


def _entry(name: str, offer: Offer) -> Json:
    """Clients add the tag :latest to a name that has none, and then look for it in the list."""
    summary, tagged = offer.summary, name if ":" in name.rpartition("/")[2] else f"{name}:latest"
    family, precision = (summary.family, summary.precision) if summary else ("unknown", "unknown")
    details = {
        "parent_model": offer.name if name in offer.adapters else "",
        "format": summary.format if summary else "unknown",
        "family": family,
        "families": [family],
        "parameter_size": _rounded(summary.parameters) if summary else "unknown",
        "quantization_level": offer.config.quantize or _PRECISIONS.get(precision, precision),
    }
    return {
        "name": tagged,
        "model": tagged,
        "modified_at": timestamp(summary.modified if summary else _STARTED),
        "size": summary.file_bytes if summary else 0,
        "digest": hashlib.sha256(f"{name} {summary and summary.digest}".encode()).hexdigest(),
        "details": details,
    }


def _residence(offer: Offer, service: Service) -> Json:
    left = service.registry.idle_left(offer)
    size = offer.footprint or (offer.summary.file_bytes if offer.summary else 0)
    return {
        "size": size,
        "size_vram": size if offer.about["device"] == "cuda" else 0,
        "expires_at": timestamp(time.time() + (_CENTURY if left is None else left)),
        "context_length": offer.context,
    }


def _capabilities(task: str, abilities: "Abilities", sees: bool) -> list[str]:
    has = {"tools": abilities.tools, "thinking": abilities.reasoning, "insert": abilities.infill, "vision": sees}
    return [_TASKS[task], *(name for name in has if has[name] and task == "generate")]


def _rounded(count: int) -> str:
    unit, letter = next((each for each in ((1e9, "B"), (1e6, "M")) if count >= each[0]), (1e3, "K"))
    return f"{count / unit:.1f}{letter}"
