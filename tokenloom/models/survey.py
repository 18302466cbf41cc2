"""What can be known of a model without loading it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.models.model import Summary, Task


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Of a model with its settings, since they change its size and its context."""

    task: Task
    backend: str  # "decoder" or "fallback"
    device: str
    kernels: str
    context: int
    weight_bytes: int  # in memory, with a draft model's
    token_bytes: int  # of KV cache for a position, in the layers that keep them all, with a draft model's
    sequence_bytes: int  # that all layers keep for one sequence of the full context, with a draft model's
    summary: Summary
    adapter_digests: dict[str, str]  # by the names of --lora
    vocabulary: str  # a digest of the tokens' names
    chat_template: bool
    pictures: bool
    has_own_code: bool


def with_draft(config: EngineConfig, found: Survey, survey: Callable[[EngineConfig], Survey]) -> Survey:
    """Add to a model's own survey that of its draft model, if it has one."""
    if not config.draft_model:
        return found
    if (found.task, found.backend) != ("generate", "decoder"):
        raise StartupError("--draft-model needs a model that generates text on the decoder, and not on the fallback.")
    try:
        draft = survey(config.of_draft())
    except StartupError as error:
        raise StartupError(f"The model of --draft-model does not load. {error}") from error
    if found.vocabulary != draft.vocabulary:
        raise StartupError(f"--draft-model {config.draft_model} has another vocabulary than {config.model}.")
    sizes = ("weight_bytes", "token_bytes", "sequence_bytes")
    return replace(found, **{name: getattr(found, name) + getattr(draft, name) for name in sizes})
