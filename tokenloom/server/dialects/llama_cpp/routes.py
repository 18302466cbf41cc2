"""Filling in the middle."""

from fastapi import Response

from tokenloom.server.dialects.llama_cpp.answers import Writer
from tokenloom.server.dialects.llama_cpp.bodies import InfillBody
from tokenloom.server.dialects.translation import MAY_STREAM, Translation
from tokenloom.server.routing import Router
from tokenloom.server.service import TheService

router = Router()


@router.post("/infill", responses=MAY_STREAM)
async def infill(body: InfillBody, service: TheService) -> Response:
    """Write the text between a prefix and a suffix, as llama.cpp's server does."""
    count, count_name = body.either("n_cmpl", "n")
    names = {"prompt": "input_prefix", "n": count_name}
    translation, context = Translation(body, service, count or 1, names), service.runtime.context
    infill = translation.infill(body.input_suffix, "input_suffix", bool(body.ignore_eos))
    limit, limit_name = body.limit
    # Editors ask for no tokens to have a prompt cached, and the engine reads a prompt only to write from it.
    translation.limit(1 if limit == 0 else limit, limit_name)
    translation.set("line_limits", body.line_limits, "n_indent" if body.n_indent else "t_max_predict_ms")
    translation.fields["default_max_length"] = None
    room = context - max(body.min_tokens or 1, min(limit or context, context // 4))
    prefix, start = body.input_prefix + (body.prompt or ""), body.add_special_tokens is not False
    async with translation.admitted():
        prompt = await service.offload(lambda: infill.within(prefix, body.input_suffix, body.files, room, start))
        job = await translation.complete([prompt.tokens])
    end_tokens = frozenset() if body.ignore_eos else infill.end_tokens
    return Writer(job, body, translation.model, end_tokens, prompt.truncated).respond()
