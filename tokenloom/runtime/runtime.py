"""A loaded model with its intake and its worker: all that a front end needs."""

import copy
import logging
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from tokenloom.chat import Chat
from tokenloom.chat.infill import Infill
from tokenloom.config import EngineConfig
from tokenloom.engine.defaults import ModelDefaults
from tokenloom.engine.engine import Engine
from tokenloom.engine.intake import Intake
from tokenloom.engine.policy import CacheRoom, PictureNeeds
from tokenloom.engine.proposers.draft_model import DraftModel
from tokenloom.engine.worker import Worker
from tokenloom.errors import StartupError
from tokenloom.host import return_freed_memory
from tokenloom.models.model import EngineModel, LoadedModel, Manners
from tokenloom.models.prepared import open_model
from tokenloom.models.vision.sight import sight_of
from tokenloom.runtime.memory import BUDGET
from tokenloom.runtime.tasks import wrong_task
from tokenloom.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenloom.models.pooling.model import PooledModel
    from tokenloom.models.pooling.pipeline import Pipeline

logger = logging.getLogger(__name__)


class Runtime:
    def __init__(self, config: EngineConfig, loaded: LoadedModel | None = None, room: CacheRoom | None = None) -> None:
        loaded = loaded or open_model(config)
        self.config = config
        model = loaded.model
        self.task, self.summary = model.task, loaded.summary
        self.vocabulary = Vocabulary(loaded.tokenizer, model.width, loaded.end_tokens, loaded.piece_table)
        self.vision = sight_of(loaded, config)
        draft = _load_draft(config, loaded) if config.draft_model else None
        self._start(loaded, draft, room)

    def _start(self, loaded: LoadedModel, draft: LoadedModel | None, room: CacheRoom | None) -> None:
        config, model, pictures = self.config, loaded.model, self._picture_needs(loaded.model)
        self.policy, *draft_policy = BUDGET.policies(config, model, draft.model if draft else None, pictures, room)
        models = [each.model for each in (loaded, draft) if each]
        sized_for = [each.kernels.name for each in models]
        self.context = min(model.context, self.policy.cache_tokens)
        notice = f"The cache holds {self.context:,} tokens, fewer than the context's {model.context:,}"
        if self.context < model.context and config.context_length:
            raise StartupError(f"{notice}. Lower --context-length, or raise --cache-tokens.")
        self._predicts = loaded.predicts and config.drafts_with_head
        self._speak(loaded, loaded.sampling_defaults)
        views = {name: self._view(loaded, manners) for name, manners in loaded.manners.items()}
        drafter = None
        if draft:
            weights = draft.identities[draft.default_adapter]
            drafter = DraftModel(draft.model, draft_policy[0], self.vocabulary.size, weights)
        engine = Engine(model, self.vocabulary.size, self.policy, drafter, self._predicts)
        if [each.kernels.name for each in models] != sized_for and not config.cache_tokens:
            del engine, drafter  # a GPU's kernels gave way to the reference, which leaves less room for a cache
            self._start(loaded, draft, room)
            return
        if self.context < model.context:
            logger.warning("%s, so that is the limit for a request.", notice)
        if config.prefix_cache_dir:
            from tokenloom.runtime.prefixes import disk_settings  # which reads all of the package's code

            if settings := disk_settings(config, loaded):
                engine.keep_on_disk(settings)
        self.worker = Worker(engine, config.max_waiting)
        BUDGET.count(self.worker)
        for view in views.values():
            view.worker, view._views = self.worker, {}
        self._views: dict[str, Runtime] = views

    def _picture_needs(self, model: EngineModel) -> PictureNeeds:
        """On a CPU the cache gets only a share of the memory, and the encoder is not loaded yet."""
        if not self.vision:
            return PictureNeeds()
        unsplit = self.vision.processor.most_tile_tokens * self.vision.processor.two_way
        if model.kernels.device_type == "cpu":
            return PictureNeeds(unsplit)
        return PictureNeeds(unsplit, self.vision.encoder().held_bytes, self.vision.encoder().working_bytes)

    def _speak(self, loaded: LoadedModel, sampling: dict[str, Any], base: Intake | None = None) -> None:
        """Make the parts that depend on the vocabulary's templates and end tokens, and on the sampling settings."""
        config = self.config
        stated = sampling if self.task == "generate" and config.model_defaults is not False else {}
        self.defaults = ModelDefaults(stated, everywhere=bool(config.model_defaults))
        self.intake = Intake(
            self.vocabulary,
            self.context,
            loaded.model.bidirectional,
            adapters=loaded.adapters,
            default_adapter=loaded.default_adapter,
            identities=loaded.identities,
            defaults=self.defaults,
            base=base,
        )
        self.chat = Chat(
            self.vocabulary,
            self.intake.compiler,
            self.context,
            config.chat_template,
            config.chat_format,
            vision=self.vision,
            media_hosts=config.media_host,
        )

    def _view(self, loaded: LoadedModel, manners: Manners) -> "Runtime":
        view = copy.copy(self)
        view.vocabulary = self.vocabulary.adapted(manners.templates, manners.roles, manners.end_tokens)
        view._speak(loaded, manners.sampling_defaults, self.intake)
        return view

    def adapted(self, adapter: object) -> "Runtime":
        """As requests for this adapter see it: the same worker, with the adapter's own template and settings."""
        return self._views.get(adapter, self) if isinstance(adapter, str) else self

    @cached_property
    def infill(self) -> Infill | None:
        return Infill.of(self.vocabulary)

    @property
    def model(self) -> EngineModel:
        """The worker alone holds it, so that `unload` can let go."""
        return self.worker.engine.model

    @property
    def pipeline(self) -> "Pipeline":
        """Of a model that embeds or reranks."""
        return cast("PooledModel", self.model).pipeline

    def require(self, task: str) -> None:
        """Refuse what this kind of model cannot do, and say what it can."""
        if task != self.task:
            raise wrong_task(self.config.model, self.task, task)

    def info(self) -> dict[str, Any]:
        kernels = self.model.kernels
        return {
            "model": self.config.model,
            "task": self.task,
            "backend": "decoder" if self.model.paged else "fallback",
            "device": kernels.device_type,
            "dtype": kernels.precision.name,
            "quantize": self.config.quantize,
            "kv_dtype": "int8" if self.config.kv_dtype == "int8" else kernels.precision.name,
            "attention": "prefix" if self.model.bidirectional else "causal",
            "kernels": kernels.name,
            "repeatable": kernels.repeatable,
            "prefix_cache": self.policy.prefix_cache,
            "prefix_cache_on_disk": self.worker.engine.scheduler.disk is not None,
            "speculation": self.policy.draft_rows > 0,
            "draft_model": self.config.draft_model,
            "prediction_head": self._predicts,
            "adapters": list(self.intake.adapters),
            "chat_template": self.chat.template is not None,
            "chat_format": self.chat.format_name,
            "pictures": self.chat.sees,
            "model_defaults": self.defaults.settings,
            "infill_format": self.infill and self.infill.name,
            "vocabulary_size": self.vocabulary.size,
            "cache_bytes_per_token": self.model.token_bytes,
            "limits": {
                "context_length": self.context,
                "cache_tokens": self.policy.cache_tokens,
                "max_running": self.policy.max_running,
                "max_waiting": self.config.max_waiting,
                "step_tokens": self.policy.step_tokens,
            },
        }

    def close(self) -> None:
        self.worker.close()

    def unload(self) -> None:
        """Close, and give back the weights and the cache even if a stream or a traceback still holds this runtime."""
        on_gpu = self.model.kernels.device_type == "cuda"
        self.close()
        self.worker.drop_engine()
        if self.vision:
            self.vision.unload()
        return_freed_memory()
        if on_gpu:
            import torch

            torch.cuda.empty_cache()


def _load_draft(config: EngineConfig, target: LoadedModel) -> LoadedModel:
    """The draft model, once it is known that it can draft for the target."""
    name = config.draft_model or ""
    if not target.model.paged or target.model.task != "generate":
        raise StartupError("--draft-model needs a model that generates text on the decoder, and not on the fallback.")
    draft = open_model(config.of_draft())
    ours, theirs = target.tokenizer.names(), draft.tokenizer.names()
    if ours != theirs or draft.model.width < min(target.model.width, max(ours) + 1):
        differing = min(ours.items() ^ theirs.items(), default=None)
        example = f", first at token {differing[0]:,} ({differing[1]!r})" if differing else ""
        raise StartupError(f"--draft-model {name} has another vocabulary than {config.model}{example}.")
    if not draft.model.paged or draft.model.bidirectional or draft.model.task != "generate":
        raise StartupError(f"--draft-model {name} must be a causal model that runs on the decoder.")
    return draft
