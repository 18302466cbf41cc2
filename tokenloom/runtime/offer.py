"""A model that the operator offers, whether or not it is loaded."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenloom.config import EngineConfig
from tokenloom.models.checkpoints.source import Source, remembering

if TYPE_CHECKING:  # the server opens its port before it imports the engine
    from tokenloom.engine.policy import CacheRoom
    from tokenloom.models.model import LoadedModel, Summary
    from tokenloom.models.survey import Survey
    from tokenloom.runtime.abilities import Abilities
    from tokenloom.runtime.runtime import Runtime


@dataclass(eq=False)
class Offer:
    """Anyone may read it. Once it is in a registry, only that writes to it."""

    name: str
    config: EngineConfig
    make: "Callable[[], Runtime] | None" = None  # in place of a load from the config's files

    surveyed: "Survey | None" = None
    summary: "Summary | None" = None  # from its survey or its latest load
    room: "CacheRoom | None" = None  # for its cache, if it shares the memory with other models
    footprint: int = 0  # bytes of its weights and its full cache: an estimate, until it has been loaded once
    crowded_by: int | None = None  # the footprints of others, if these proved too much in its latest load

    runtime: "Runtime | None" = None
    about: dict[str, Any] = field(default_factory=dict)  # the `info` of its latest runtime
    about_adapters: dict[str, dict[str, Any]] = field(default_factory=dict)  # and as each adapter sees that
    borrowers: int = 0
    waiters: "list[Future[Runtime]]" = field(default_factory=list)
    leaving: bool = False  # it is lent to nobody new, so that it comes to be idle and can make room
    dismissed: bool = False  # it is unloaded as soon as it is idle, unless it is lent again first
    last_used: float = 0.0  # like the next two, by time.monotonic
    stays_until: float = 0.0
    failed_at: float | None = None
    fault: str = ""  # why its latest load failed
    counts: Counter[str] = field(default_factory=Counter)  # of loads, and what its earlier engines had counted
    load_seconds: float = 0.0
    _repositories: dict[tuple[str, str | None], Source] = field(default_factory=dict, init=False)
    _abilities: "dict[str | None, Abilities]" = field(default_factory=dict, init=False)
    _ahead: "Future[LoadedModel | None] | None" = field(default=None, init=False)

    @property
    def task(self) -> str | None:
        """None while its files have not been read, or if they cannot be."""
        return self.about.get("task") or (self.surveyed.task if self.surveyed else None)

    @property
    def adapters(self) -> list[str]:
        return [each.partition("=")[0].strip() for each in self.config.lora]

    @property
    def context(self) -> int | None:
        if self.about:
            return int(self.about["limits"]["context_length"])
        if not (self.surveyed and self.room):
            return None
        return min(self.surveyed.context, self.config.cache_tokens or self.room.alone // self.surveyed.token_bytes)

    def info(self, adapter: str | None = None) -> dict[str, Any]:
        """As `Runtime.info`. Of a model that has never been loaded, the part that is known."""
        name = adapter if adapter in self.adapters else self.name
        known = self.about_adapters.get(adapter or "", self.about) or {
            "task": self.task,
            "backend": self.surveyed and self.surveyed.backend,
            "device": self.surveyed and self.surveyed.device,
            "quantize": self.config.quantize,
            "draft_model": self.config.draft_model,
            "adapters": self.adapters,
            "chat_template": self.surveyed and self.surveyed.chat_template,
            "pictures": self.surveyed and self.surveyed.pictures,
            "limits": {"context_length": self.context, "max_waiting": self.config.max_waiting},
        }
        return {"model": name} | known | {"model": name, "loaded": self.runtime is not None}

    def survey(self) -> "Survey | None":
        """The first call reads files, and is slow. None for a network that has no files."""
        if not (self.surveyed or self.make):
            from tokenloom.models.prepared import open_survey
            from tokenloom.models.survey import with_draft

            with remembering(self._repositories):
                self.surveyed = with_draft(self.config, open_survey(self.config), open_survey)
            self.summary = self.surveyed.summary
        return self.surveyed

    def abilities(self, adapter: str | None = None) -> "Abilities":
        """The first call reads the tokenizer's files, unless the model is loaded."""
        from tokenloom.runtime.abilities import Abilities

        if adapter not in self._abilities:
            if runtime := self.runtime:
                vocabulary = runtime.adapted(adapter).vocabulary
            else:
                from tokenloom.models.surveying import read_vocabulary

                with remembering(self._repositories):
                    vocabulary = read_vocabulary(self.config, adapter)
            self._abilities[adapter] = Abilities.of(vocabulary, self.config)
        return self._abilities[adapter]

    def fetch_ahead(self) -> None:
        """Begin to read its prepared weights, if it has any, for the next `load`."""
        from tokenloom.models.prepared import fetch_ahead

        with remembering(self._repositories):
            self._ahead = fetch_ahead(self.config)

    def load(self) -> "Runtime":
        if self.make:
            return self.make()
        from tokenloom.runtime.runtime import Runtime

        ahead, self._ahead = self._ahead, None
        with remembering(self._repositories):
            return Runtime(self.config, ahead.result() if ahead else None, self.room)
