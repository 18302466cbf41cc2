"""What answered a line, so that a run never adds to the answers of another model."""

from collections.abc import Sequence
from os.path import realpath
from pathlib import Path
from typing import Any

from tokenloom.cli.batch.files import OutputFile
from tokenloom.config import EngineConfig, flag
from tokenloom.errors import TokenloomError
from tokenloom.runtime.offer import Offer

# Those that change an answer. A limit may be raised, and an adapter added, for the lines that failed without it.
_SETTINGS = ("attention", "chat_format", "dtype", "kv_dtype", "mmproj", "model_defaults", "picture_tokens", "quantize")
_ADAPTER = "lora "
ADVICE = "Run it as before, or name another output file."


def origin_of(engine: EngineConfig) -> dict[str, Any]:
    """Digests of the files, and the settings that are not at their defaults. No weights are loaded."""
    from tokenloom.models.prepared import open_survey

    survey = open_survey(engine)
    origin: dict[str, Any] = {"model": survey.summary.digest}
    origin |= {_ADAPTER + name: each for name, each in survey.adapter_digests.items()}
    if engine.chat_template:
        from tokenloom.models.checkpoints.faults import reading
        from tokenloom.models.checkpoints.fingerprint import digest

        with reading(f"--chat-template {engine.chat_template}"):
            origin["chat_template"] = digest([Path(engine.chat_template)])
    return origin | {name: value for name in _SETTINGS if (value := getattr(engine, name)) not in (None, "auto")}


def other_names(names: set[str], offers: Sequence[Offer]) -> list[str]:
    """Those that this run would not put in an answer. A folder's name may be spelt in several ways."""
    own = {realpath(offer.name) for offer in offers}
    adapters = {name for offer in offers for name in offer.adapters}
    return sorted(name for name in names - adapters if realpath(name) not in own)


def refuse_other_names(output: OutputFile, offers: Sequence[Offer]) -> None:
    """Results in version 1 of the format have only a name to say what answered them."""
    if others := other_names(output.names_without_origin, offers):
        models = " and ".join(offer.config.model for offer in offers)
        raise TokenloomError(
            f"--output: {output.path} holds answers of {others[0]!r:.200}, another model than {models}. {ADVICE} "
            "If it is the same model, give that name as --served-model-name."
        )


def refuse_mixing(output: OutputFile, earlier: dict[str, Any], origin: dict[str, Any], engine: EngineConfig) -> None:
    for name in sorted(earlier.keys() | origin.keys(), key=lambda name: (name != "model", name)):
        before, now = earlier.get(name), origin.get(name)
        if before != now and (not name.startswith(_ADAPTER) or (before and now)):
            raise TokenloomError(f"--output: {output.path} was written {_difference(name, before, engine)}. {ADVICE}")


def _difference(name: str, before: Any, engine: EngineConfig) -> str:
    if name == "model":
        return f"by another model than {engine.model}, or its files have changed"
    if name.startswith(_ADAPTER):
        return f"with another adapter as --{name}"
    if before is None:
        return f"without {flag(name if getattr(engine, name, None) else f'no_{name}')}"
    if isinstance(before, bool):
        return f"with {flag(name if before else f'no_{name}')}"
    return "with another --chat-template" if name == "chat_template" else f"with {flag(name)} {before!s:.40}"
