"""A loaded model with its intake and its worker: all that a front end needs."""

import logging
from typing import Any

from tokenloom.chat import Chat
from tokenloom.config import EngineConfig
from tokenloom.engine.engine import Engine
from tokenloom.engine.intake import Intake
from tokenloom.engine.scheduler import Policy
from tokenloom.engine.worker import Worker
from tokenloom.errors import RequestError, StartupError
from tokenloom.kernels.step import BLOCK
from tokenloom.models.loading import LoadedModel, load_model
from tokenloom.models.model import Model
from tokenloom.sampling.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# max_running, step_tokens, and the rows up to which a step is bound by reading weights, so that drafts are nearly free
_DEFAULTS = {"cpu": (64, 256, 12), "cuda": (256, 4096, 32)}

# What a model of each kind does, what another kind cannot do, and where to ask for it.
_TASKS = {
    "generate": ("generates text", "generate text", "/generate, /v1/completions or /v1/chat/completions"),
    "embed": ("makes embeddings", "make embeddings", "/v1/embeddings (in Python, embed)"),
    "rerank": ("reranks documents", "rerank documents", "/v1/rerank (in Python, rerank)"),
}


class Runtime:
    def __init__(self, config: EngineConfig, loaded: LoadedModel | None = None) -> None:
        loaded = loaded or load_model(config)
        self.config = config
        self.model = model = loaded.model
        self.task: str = getattr(model, "task", "generate")
        self.vocabulary = Vocabulary(loaded.tokenizer, model.width, loaded.end_tokens)
        self.policy = _policy(model, config)
        self.context = min(model.context, self.policy.blocks * BLOCK)
        if self.context < model.context:
            notice = f"The cache holds {self.context:,} tokens, fewer than the context's {model.context:,}"
            if config.context_length:
                raise StartupError(f"{notice}. Lower --context-length, or raise --cache-tokens.")
            logger.warning("%s, so that is the limit for a request.", notice)
        self.intake = Intake(
            self.vocabulary,
            self.context,
            model.bidirectional,
            adapters=getattr(loaded, "adapters", None),
            default_adapter=getattr(loaded, "default_adapter", 0),
            defaults=getattr(loaded, "sampling_defaults", None) if config.model_defaults else None,
        )
        self.chat = Chat(self.vocabulary, self.intake.compiler, self.context, config.chat_template, config.chat_format)
        self.worker = Worker(Engine(model, self.vocabulary.size, self.policy), config.max_waiting)

    def require(self, task: str) -> None:
        """Refuse what this kind of model cannot do, and say what it can."""
        if task != self.task:
            (does, _, routes), wanted = _TASKS[self.task], _TASKS[task][1]
            raise RequestError("model", f"{self.config.model} {does}, and cannot {wanted}. Use {routes}.")

    def info(self) -> dict[str, Any]:
        kernels = self.model.kernels
        return {
            "model": self.config.model,
            "task": self.task,
            "backend": "decoder" if self.model.paged else "fallback",
            "device": kernels.device.type,
            "dtype": str(kernels.dtype).removeprefix("torch."),
            "quantize": self.config.quantize,
            "attention": "prefix" if self.model.bidirectional else "causal",
            "kernels": kernels.name,
            "repeatable": kernels.repeatable,
            "prefix_cache": self.policy.prefix_cache,
            "speculation": self.policy.draft_rows > 0,
            "draft_model": self.config.draft_model,
            "adapters": list(self.intake.adapters),
            "chat_template": self.chat.template is not None,
            "chat_format": self.chat.format_name,
            "vocabulary_size": self.vocabulary.size,
            "cache_bytes_per_token": self.model.token_bytes,
            "limits": {
                "context_length": self.context,
                "cache_tokens": self.policy.blocks * BLOCK,
                "max_running": self.policy.max_running,
                "max_waiting": self.config.max_waiting,
                "step_tokens": self.policy.step_tokens,
            },
        }

    def close(self) -> None:
        self.worker.close()


def _policy(model: Model, config: EngineConfig) -> Policy:
    max_running, step_tokens, draft_rows = _DEFAULTS.get(model.kernels.device.type, _DEFAULTS["cpu"])
    max_running, step_tokens = config.max_running or max_running, config.step_tokens or step_tokens
    if config.cache_tokens:
        tokens = config.cache_tokens
        if (needed := tokens * model.token_bytes) > (free := model.kernels.free_memory()):
            raise StartupError(
                f"--cache-tokens {tokens:,} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free."
            )
    else:
        # Scoring a prompt wants logits for every row, so that is the largest step.
        rows = max(step_tokens, max_running) + (0 if model.chunkable else model.context)
        tokens = min(model.cache_room(rows, step_tokens) // model.token_bytes, max_running * (model.context + BLOCK))
        if tokens < BLOCK:
            raise StartupError("The weights leave no memory for a cache. Try a narrower --dtype, or a smaller model.")
    return Policy(
        blocks=-(-tokens // BLOCK),
        max_running=max_running,
        step_tokens=step_tokens,
        draft_rows=min(draft_rows, step_tokens) if config.speculation and model.paged else 0,
        prefix_cache=config.prefix_cache and model.paged,
        chunkable=model.chunkable,
    )
