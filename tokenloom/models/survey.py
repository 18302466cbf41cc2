"""What can be known of a model without loading it."""

from dataclasses import dataclass

from tokenloom.models.model import Task


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Of a model with its settings, since they change its size and its context."""

    task: Task
    backend: str  # "decoder" or "fallback"
    device: str
    context: int
    weight_bytes: int  # in memory, with a draft model's
    token_bytes: int  # an estimate of the KV cache for one position, with a draft model's
    family: str  # the config's model_type
    parameters: int
    precision: str  # of most weights in the files, such as "bfloat16" or "4.5 bits"
    file_bytes: int
    modified: float  # when the newest file of weights was written, in seconds since 1970
    digest: str
    chat_template: bool
