"""Refusing what a kind of model cannot do."""

from tokenloom.errors import RequestError

# What a model of each kind does, what another kind cannot do, and where to ask for it.
_TASKS = {
    "generate": ("generates text", "generate text", "/generate, /v1/completions or /v1/chat/completions"),
    "embed": ("makes embeddings", "make embeddings", "/v1/embeddings (in Python, embed)"),
    "rerank": ("reranks documents", "rerank documents", "/v1/rerank (in Python, rerank)"),
}


def wrong_task(model: str, has: str, wanted: str, able: str | None = None) -> RequestError:
    """`able` is another model on offer that could do it."""
    (does, _, routes), cannot = _TASKS[has], _TASKS[wanted][1]
    way_out = f"Ask for {able!r}, or use" if able else "Use"
    return RequestError("model", f"{model} {does}, and cannot {cannot}. {way_out} {routes}.")
