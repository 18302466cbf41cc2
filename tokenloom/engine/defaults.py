"""--model-defaults: what a request leaves out comes from the checkpoint's generation_config.json."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenloom.engine.request import Request
from tokenloom.errors import RequestError, StartupError

_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class ModelDefaults:
    def __init__(self, generation_config: Mapping[str, Any]) -> None:
        stated = {name: value for name, value in generation_config.items() if value is not None}
        self._filters = {name: stated[name] for name in _FILTERS if name in stated}
        self._penalties = {name: stated[name] for name in _PENALTIES if name in stated}
        self._do_sample = stated.get("do_sample")
        self._max_length = stated.get("max_new_tokens")
        try:
            Request(prompt="", max_length=self._max_length, **self._filters, **self._penalties)
        except RequestError as error:
            problem = error.renamed({"max_length": "max_new_tokens"})
            raise StartupError(f"--model-defaults cannot use generation_config.json, for its {problem}") from None

    def fill(self, request: Request) -> Request:
        """A request that asks to be greedy stays so. One that does not say samples if the checkpoint does."""
        if self._do_sample is not None:
            request = replace(request, default_do_sample=bool(self._do_sample))
        defaults = self._penalties | (self._filters if request.sampled else {})
        missing = {name: value for name, value in defaults.items() if getattr(request, name) is None}
        if self._max_length:
            missing["default_max_length"] = self._max_length
        return replace(request, **missing)
