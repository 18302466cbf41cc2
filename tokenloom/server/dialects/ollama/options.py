"""A request's `options`: sampling settings, and settings of Ollama's runner."""

from typing import Any

from pydantic import ConfigDict, Field

from tokenloom.errors import RequestError
from tokenloom.server.dialects import peers
from tokenloom.server.dialects.parts import Part
from tokenloom.server.errors import PASS_OVER, UNKNOWN_FIELD

_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed", "stop")
_USUAL_WINDOW = 64  # Ollama's repeat_last_n
_UNSUPPORTED = peers.UNSUPPORTED | {"penalize_newline": (True,)}


class Options(Part):
    model_config = ConfigDict(extra="allow")  # `check_extras` sorts them

    # They say how Ollama loads a model. Here the operator does.
    IGNORED = peers.HINTS | {
        *("numa", "num_batch", "num_gpu", "main_gpu", "low_vram", "f16_kv", "logits_all", "vocab_only", "use_mmap"),
        *("use_mlock", "embedding_only", "num_thread", "num_keep", "draft_num_predict"),
    }

    num_predict: int | None = Field(None, description="Most new tokens. Below 0, or left out: what the context holds.")
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int | None = Field(None, ge=-1, description="Tokens that the penalties count: 64, or -1 for all.")
    seed: int | None = Field(None, description="-1 is a random one.")
    stop: str | list[str] | None = None

    def check_extras(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in _UNSUPPORTED:
                raise RequestError(f"options.{name:.80}", UNKNOWN_FIELD)
            if value not in _UNSUPPORTED[name] and (name != "penalize_newline" or self._penalizes):
                raise RequestError(f"options.{name}", f"is not supported by this server; leave it out. {PASS_OVER}")

    @property
    def limit(self) -> int | None:
        return None if self.num_predict is None or self.num_predict < 0 else self.num_predict

    def settings(self, context: int) -> dict[str, tuple[Any, str]]:
        """For each field of the engine's Request that they fill: its value, and the option's name."""
        window = _USUAL_WINDOW if self.repeat_last_n is None and self._penalizes else self.repeat_last_n
        given = {name: (getattr(self, name), name) for name in _SAME_NAME} | {
            "seed": (None if self.seed == -1 else self.seed, "seed"),
            "stop": (self.stop or None, "stop"),
            "repetition_penalty": (self.repeat_penalty, "repeat_penalty"),
            "penalty_window": (context if window == -1 else window, "repeat_last_n"),
        }
        return {field: (value, f"options.{name}") for field, (value, name) in given.items() if value is not None}

    @property
    def _penalizes(self) -> bool:
        return bool(self.repeat_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty)
