"""Settings. Each field is also a flag and a TOKENLOOM_* variable, so this module imports nothing heavy."""

from dataclasses import dataclass, field, fields
from typing import Any

from tokenloom.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def setting(
    default: Any, help: str, *, choices: tuple[str, ...] = (), within: tuple[float, float] | None = None
) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices, "within": within})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of `setting` fields, checked against their choices and bounds."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value, choices, within = getattr(self, each.name), each.metadata["choices"], each.metadata["within"]
            if value is None:
                continue
            if choices and value not in choices:
                raise StartupError(f"{flag(each.name)} must be one of {', '.join(choices)}, not {value!r}.")
            if within and not within[0] <= value <= within[1]:
                raise StartupError(f"{flag(each.name)} must be from {within[0]:,} to {within[1]:,}, not {value:,}.")


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    """What to load and how to run it."""

    model: str = setting(DEFAULT_MODEL, "a Hub name or a folder")
    revision: str | None = setting(None, "the Hub branch, tag or commit")
    trust_remote_code: bool = setting(False, "run Python code that ships with the model")
    attention: str = setting(
        "auto",
        "prefix reads the prompt in both directions; auto asks the checkpoint",
        choices=("auto", "causal", "prefix"),
    )
    chat_template: str | None = setting(None, "a Jinja file to use in place of the model's chat template")
    context_length: int | None = setting(
        None, "most tokens in a prompt and its answer (default: the model's)", within=(2, 2**30)
    )
    device: str = setting("auto", "where to compute", choices=("auto", "cpu", "cuda"))
    dtype: str = setting(
        "auto", "weight precision; auto keeps the checkpoint's", choices=("auto", "float32", "bfloat16", "float16")
    )
    quantize: str | None = setting(None, "quantize the weights at load", choices=("int8",))
    kernels: str = setting(
        "auto", "which kernels run the model", choices=("auto", "avx512", "avx2", "neon", "triton", "reference")
    )
    threads: int | None = setting(None, "CPU threads (default: the cores this process may use)", within=(1, 256))
    deterministic: bool = setting(False, "insist on answers that are bit-equal under any load")
    gpu_memory_fraction: float = setting(0.9, "share of the GPU's memory to use", within=(0.01, 1))
    cache_tokens: int | None = setting(None, "size of the cache (default: from free memory)", within=(16, 2**30))
    max_running: int | None = setting(None, "most requests in a step (default: 64, on a GPU 256)", within=(1, 4096))
    max_waiting: int = setting(1024, "most requests queued beyond those running", within=(0, 2**20))
    step_tokens: int | None = setting(
        None, "most tokens in a step; fewer keeps streams smoother (default: 256, on a GPU 4,096)", within=(1, 2**16)
    )
    prefix_cache: bool = setting(True, "reuse the cache between requests that start alike")
    speculation: bool = setting(True, "draft tokens from a request's own text")


@dataclass(frozen=True, kw_only=True)
class ServerConfig(Settings):
    """How to answer over HTTP."""

    host: str = setting("127.0.0.1", "the address to listen on")
    port: int = setting(8000, "the port to listen on; 0 picks a free one", within=(0, 65535))
    served_model_name: str | None = setting(None, "the model's name in the API (default: MODEL)")
