"""The makers' sampling settings, from a checkpoint's generation config, for what a request leaves out."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenloom.engine.request import Request
from tokenloom.errors import RequestError, StartupError

logger = logging.getLogger(__name__)

_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# Settings that the sampler lacks, each with the value at which it does nothing. The last three are llama.cpp's.
_UNAPPLIED = {
    **dict.fromkeys(("typical_p", "num_beams"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "penalty_alpha", "min_new_tokens"), 0),
    **{name: [] for name in ("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings")},
    "mirostat": 0,
    "xtc_probability": 0,
    "penalty_last_n": -1,
}


class ModelDefaults:
    """They reach the requests that sample by default, which are those of other protocols, or else all requests."""

    def __init__(self, generation_config: Mapping[str, Any], everywhere: bool = False) -> None:
        stated = {name: _whole(value) for name, value in generation_config.items() if value is not None}
        self._everywhere = everywhere
        self._filters = {name: stated[name] for name in _FILTERS if name in stated}
        self._penalties = {name: stated[name] for name in _PENALTIES if name in stated}
        self._do_sample = stated.get("do_sample")
        # Makers write it for a demo. A client that sets no limit expects the whole answer.
        self._max_length = stated.get("max_new_tokens") if everywhere else None
        self.suppressed: list[int] = stated.get("suppress_tokens", [])  # for every request, greedy or not
        try:
            self._check()
        except RequestError as error:
            problem = error.renamed({"max_length": "max_new_tokens"})
            raise StartupError(
                f"The sampling settings of generation_config.json or the GGUF file cannot be used, for {problem} "
                "To do without them, give --no-model-defaults."
            ) from None
        if unapplied := [name for name, neutral in _UNAPPLIED.items() if stated.get(name, neutral) != neutral]:
            logger.warning("The checkpoint sets %s, which the sampler does not implement.", ", ".join(unapplied))

    @property
    def settings(self) -> dict[str, Any]:
        """What a chat with no sampling fields gets, where that is the checkpoint's doing."""
        greedy = self._do_sample is not None and not self._do_sample
        return ({"temperature": 0} if greedy else self._filters) | self._penalties

    def fill(self, request: Request) -> Request:
        """A request that asks to be greedy stays so. One that does not say samples if the checkpoint does."""
        if not (self._everywhere or request.default_do_sample):
            return request
        if self._do_sample is not None:
            request = replace(request, default_do_sample=bool(self._do_sample))
        defaults = self._penalties | (self._filters if request.sampled else {})
        missing = {name: value for name, value in defaults.items() if getattr(request, name) is None}
        if self._max_length:
            missing["default_max_length"] = self._max_length
        return replace(request, **missing) if missing else request

    def _check(self) -> None:
        Request(prompt="", max_length=self._max_length, **self._filters, **self._penalties)
        if self._do_sample not in (None, True, False):
            raise RequestError("do_sample", "must be true or false.")
        if not isinstance(self.suppressed, list) or not all(type(token) is int for token in self.suppressed):
            raise RequestError("suppress_tokens", "must be a list of token ids.")


def _whole(value: Any) -> Any:
    """Some tools write a top_k of 50 as 50.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
