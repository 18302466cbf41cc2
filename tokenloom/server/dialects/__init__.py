"""Other makers' protocols. A dialect turns a body into a request and events into the wire's shapes, and no more."""

from collections.abc import Mapping

from tokenloom.server.dialects import embeddings
from tokenloom.server.dialects.anthropic import routes as anthropic
from tokenloom.server.dialects.anthropic.answers import AnthropicErrors
from tokenloom.server.dialects.llama_cpp import routes as llama_cpp
from tokenloom.server.dialects.ollama import models as ollama_models
from tokenloom.server.dialects.ollama import routes as ollama
from tokenloom.server.dialects.ollama.answers import OllamaErrors
from tokenloom.server.dialects.openai import routes as openai
from tokenloom.server.dialects.openai import tokenizer
from tokenloom.server.dialects.openai.answers import ChatErrors
from tokenloom.server.dialects.responses import routes as responses
from tokenloom.server.dialects.responses.answers import ResponsesErrors
from tokenloom.server.errors import ErrorFormat

ROUTERS = (
    *(openai.router, tokenizer.router, responses.router, anthropic.router, llama_cpp.router, embeddings.router),
    *(ollama.router, ollama_models.router, ollama_models.refusals),
)


def error_format(path: str, headers: Mapping[str, str], request_id: str | None = None) -> ErrorFormat:
    """The errors that this request's client expects. Anthropic's SDKs also call /v1/models, and say who they are."""
    if path.startswith("/v1/messages") or (path.startswith("/v1/models") and "anthropic-version" in headers):
        return AnthropicErrors(request_id)
    if path.startswith("/api/"):
        return OllamaErrors(request_id)
    if path == "/v1/chat/completions":
        return ChatErrors(request_id)
    return ResponsesErrors(request_id) if path.startswith("/v1/responses") else ErrorFormat(request_id)
