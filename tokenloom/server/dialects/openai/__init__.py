"""OpenAI's API and vLLM's tokenizer routes, as a translation onto the engine's requests."""

from fastapi import APIRouter

from tokenloom.server.dialects.openai import routes, tokenizer

router = APIRouter()
router.include_router(routes.router)
router.include_router(tokenizer.router)
