"""Settings. Each field is also a flag and a TOKENLOOM_* variable, so this module imports nothing heavy."""

import os
import re
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Self, get_args

from tokenloom.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_PICTURE_BYTES = 64 * 2**20
_SECONDS = (0.1, 10**6)
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def setting(
    default: Any,
    help: str,
    *,
    choices: tuple[str, ...] = (),
    within: tuple[float, float] | None = None,
    secret: bool = False,
) -> Any:
    """A default of () makes a setting that takes several values, in a list or between commas."""
    return field(default=default, repr=not secret, metadata={"help": help, "choices": choices, "within": within})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def host_and_port(name: str) -> tuple[str, int | None]:
    """Of a value of --media-host, with the host as a URL has it on the wire."""
    host = r"(?P<name>[\w-]{1,63}(?:\.[\w-]{1,63})*)|\[(?P<address>[\da-f:.]+)]"
    found = re.fullmatch(rf"(?:{host})(?::(?P<port>\d+))?", name.lower())
    if not found:
        raise StartupError(f"--media-host must look like example.com, example.com:8080 or [::1], not {name!r}.")
    return found["address"] or found["name"].encode("idna").decode(), int(found["port"]) if found["port"] else None


def value_type(setting: Field[Any]) -> Any:
    return (get_args(setting.type) or (setting.type,))[0]


def public_names(setting: Field[Any]) -> dict[str, bool]:
    """Its names as a flag or a variable, each with whether it turns a switch off.

    A switch that is on by default is named for turning it off, and one with no default has both names.
    """
    on, off = {setting.name: False}, {f"no_{setting.name}": True}
    if value_type(setting) is not bool or setting.default is False:
        return on
    return off if setting.default else on | off


def _from_variables(setting: Field[Any]) -> Any:
    kind, found = value_type(setting), {}
    for name, negated in public_names(setting).items():
        if text := os.environ.get(variable := f"TOKENLOOM_{name.upper()}", "").strip():
            try:
                value = _TRUTH[text.lower()] != negated if kind is bool else kind(text)
            except (KeyError, ValueError):
                wanted = {bool: "true or false", int: "an integer"}.get(kind, "a number")
                raise StartupError(f"{variable} must be {wanted}, not {text!r}.") from None
            if not (negated and value):  # to decline turning a switch off is not to turn it on
                found[variable] = value
    if len({*found.values()}) > 1:
        raise StartupError(f"{' and '.join(found)} contradict each other.")
    return next(iter(found.values()), None)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of `setting` fields, checked against their choices and bounds."""

    @classmethod
    def from_environment(cls, **given: Any) -> Self:
        """What is not given, or given as None, comes from its variable. An empty variable counts as unset."""
        values = {name: value for name, value in given.items() if value is not None}
        for each in fields(cls):
            if each.name not in values and (value := _from_variables(each)) is not None:
                values[each.name] = value
        return cls(**values)

    def __post_init__(self) -> None:
        for each in fields(self):
            value, choices, within = getattr(self, each.name), each.metadata["choices"], each.metadata["within"]
            if value is None:
                continue
            if each.default == () and value not in ((), []):
                joined = value if isinstance(value, str) else ",".join(value)
                object.__setattr__(self, each.name, tuple(part.strip() for part in joined.split(",")))
            if choices and value not in choices:
                raise StartupError(f"{flag(each.name)} must be one of {', '.join(choices)}, not {value!r}.")
            if within and not within[0] <= value <= within[1]:
                raise StartupError(f"{flag(each.name)} must be from {within[0]:,} to {within[1]:,}, not {value:,}.")


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    """What to load and how to run it."""

    model: str = setting(DEFAULT_MODEL, "a Hub name, a folder, a .gguf file, OWNER/REPO:Q4_K_M or a PEFT adapter")
    revision: str | None = setting(None, "the Hub branch, tag or commit")
    trust_remote_code: bool = setting(False, "run Python code that ships with the model")
    attention: str = setting(
        "auto",
        "prefix reads the prompt in both directions; auto asks the checkpoint",
        choices=("auto", "causal", "prefix"),
    )
    chat_template: str | None = setting(None, "a Jinja file to use in place of the model's chat template")
    chat_format: str | None = setting(None, "how the model writes tool calls and reasoning (default: detected)")
    model_defaults: bool | None = setting(
        None, "use the checkpoint's sampling settings on every route, or on none (default: on other protocols' routes)"
    )
    mmproj: str | None = setting(None, "a GGUF model's encoder of pictures (default: the file beside it), or none")
    picture_tokens: int | None = setting(
        None, "shrink pictures to about this many tokens (default: as the model's processor says)", within=(1, 2**20)
    )
    truncate_inputs: bool = setting(False, "cut texts to embed or rerank to fit, unless a request says otherwise")
    media_host: tuple[str, ...] = setting(
        (), "a host, or HOST:PORT, from which pictures may be fetched; repeatable (default: none is fetched)"
    )
    lora: tuple[str, ...] = setting((), "an adapter to serve beside the model, as NAME=PATH; repeatable")
    context_length: int | None = setting(
        None, "most tokens in a prompt and its answer (default: the model's)", within=(2, 2**30)
    )
    device: str = setting("auto", "where to compute", choices=("auto", "cpu", "cuda"))
    dtype: str = setting(
        "auto", "weight precision; auto keeps the checkpoint's", choices=("auto", "float32", "bfloat16", "float16")
    )
    quantize: str | None = setting(None, "quantize the weights at load", choices=("int8", "int4"))
    kv_dtype: str = setting(
        "auto", "the KV cache's width; auto is --dtype's, and int8 takes about half", choices=("auto", "int8")
    )
    kernels: str = setting(
        "auto",
        "which kernels run the model",
        choices=("auto", "avx512", "avx512f", "avx2", "neon", "triton", "reference"),
    )
    threads: int | None = setting(None, "CPU threads (default: the cores this process may use)", within=(1, 256))
    pin_threads: bool | None = setting(
        None, "keep each CPU thread on one core (default: if they fill a cpuset, or several NUMA nodes)"
    )
    deterministic: bool | None = setting(
        None, "insist on answers that are bit-equal under any load, or on a GPU trade them for speed (default: try)"
    )
    gpu_memory_fraction: float = setting(0.9, "share of the GPU's memory to use", within=(0.01, 1))
    cache_tokens: int | None = setting(None, "size of the cache (default: from free memory)", within=(16, 2**30))
    max_running: int | None = setting(None, "most requests in a step (default: 64, on a GPU 256)", within=(1, 4096))
    max_waiting: int = setting(1024, "most requests queued beyond those running", within=(0, 2**20))
    step_tokens: int | None = setting(
        None,
        "most tokens in a step; fewer keeps streams smoother "
        "(default: 16 a thread, from 256 to 2,048, and up to 512 for a lone prompt with experts; on a GPU 4,096)",
        within=(1, 2**16),
    )
    prefix_cache: bool = setting(True, "reuse the cache between requests that start alike")
    prefix_cache_dir: str | None = setting(
        None, "keep cached prefixes in this folder too, across restarts (default: only in memory)"
    )
    prefix_cache_gb: float = setting(20.0, "the most that they may take there", within=(0, 10**6))
    speculation: bool = setting(True, "draft tokens and check them several at a time")
    draft_model: str | None = setting(None, "a smaller model with the same vocabulary, to draft tokens with")
    weight_cache: bool = setting(True, "keep prepared weights on disk, for a quicker start on a CPU")
    weight_cache_dir: str | None = setting(None, "the folder for them (default: ~/.cache/tokenloom/weights)")
    weight_cache_gb: float = setting(50.0, "the most that they may take there", within=(0, 10**6))

    def __post_init__(self) -> None:
        if isinstance(self.lora, Mapping):
            object.__setattr__(self, "lora", tuple(f"{name}={os.fspath(path)}" for name, path in self.lora.items()))
        super().__post_init__()
        for name in self.media_host:
            host_and_port(name)
        if self.draft_model and not self.speculation:
            raise StartupError("--draft-model has no effect with --no-speculation; leave one of the two out.")
        if self.prefix_cache_dir and not self.prefix_cache:
            raise StartupError("--prefix-cache-dir has no effect with --no-prefix-cache; leave one of the two out.")

    @property
    def drafts_with_head(self) -> bool:
        """Whether a checkpoint's head for multi-token prediction is read, if it has one."""
        return self.speculation and not self.draft_model

    def of_draft(self) -> Self:
        """The settings of its draft model."""
        own: dict[str, Any] = {"revision": None, "lora": (), "draft_model": None, "context_length": None}
        own |= {"deterministic": False}  # a draft's bits reach no answer
        return replace(self, model=self.draft_model or "", attention="auto", mmproj="none", speculation=False, **own)


@dataclass(frozen=True, kw_only=True)
class ServerConfig(Settings):
    """How to answer over HTTP."""

    host: str = setting("127.0.0.1", "the address to listen on")
    port: int = setting(8000, "the port to listen on; 0 picks a free one", within=(0, 65535))
    served_model_name: str | None = setting(None, "the model's name in the API (default: MODEL)")
    models_file: str | None = setting(None, "a TOML file with a table of settings for each model to offer")
    models_dir: str | None = setting(None, "offer each checkpoint and GGUF file in this folder")
    max_loaded_models: int | None = setting(
        None, "most models loaded at once (default: all that fit)", within=(1, 1024)
    )
    idle_unload: float | None = setting(None, "seconds after which an idle model is unloaded", within=_SECONDS)
    api_key: tuple[str, ...] = setting((), "a key that clients must send as a bearer token; repeatable", secret=True)
    api_key_file: str | None = setting(None, "a file of such keys, one a line")
    key_max_requests: int | None = setting(None, "most requests that one key may have open", within=(1, 2**20))
    key_tokens_per_minute: int | None = setting(
        None, "prompt and new tokens that one key may use in a minute", within=(1, 2**40)
    )
    share_prefix_cache: bool = setting(False, "let keys share cached prefixes, and so learn of each other's prompts")
    allowed_host: tuple[str, ...] = setting(
        (), "a Host that a server on loopback without keys answers to, beside loopback's own names; repeatable"
    )
    ignore_field: tuple[str, ...] = setting((), "an unknown request field to pass over; repeatable")
    cors_origin: tuple[str, ...] = setting((), "an origin whose web pages may call the server, or *; repeatable")
    max_body_bytes: int = setting(4 * 2**20, "the largest request body, without its pictures", within=(1024, 2**30))
    max_picture_bytes: int = setting(MAX_PICTURE_BYTES, "most bytes of pictures in a request", within=(0, 2**30))
    request_timeout: float = setting(3600.0, "seconds from a request's arrival to its last token", within=_SECONDS)
    client_timeout: float = setting(
        30.0, "seconds that a client may take to send a request, or go without reading", within=_SECONDS
    )
    step_timeout: float = setting(300.0, "seconds after which a step counts as hung", within=_SECONDS)
    shutdown_grace: float = setting(30.0, "seconds for admitted requests to finish after SIGTERM", within=(0, 10**6))
    log_format: str = setting("text", "how to write the log", choices=("text", "json"))

    def __post_init__(self) -> None:
        super().__post_init__()
        for origin in self.cors_origin:
            if not re.fullmatch(r"\*|[a-zA-Z][\w+.-]*://[^/\s*]+/?", origin):
                raise StartupError(f"--cors-origin must be * or look like https://example.com, not {origin!r}.")
