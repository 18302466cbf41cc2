"""Kinds of model that are not served, known by their configs before any weights are downloaded."""

from typing import Any

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.source import Source
from tokenloom.models.families import FAMILIES, MULTIMODAL
from tokenloom.models.families.bert import ENCODERS

# By the tasks for which transformers lists a model type, as in MODEL_FOR_CTC_MAPPING_NAMES.
_SPEECH = ("SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION", "TEXT_TO_WAVEFORM", "TEXT_TO_SPECTROGRAM")
_SEEING = ("IMAGE_TEXT_TO_TEXT",)


def not_supported(name: object, reason: str) -> StartupError:
    return StartupError(
        f"{name} is not supported: {reason}. "
        "tokenloom serves decoders that generate text, and models that embed or rerank it."
    )


def refuse_unknown_type(source: Source) -> None:
    from transformers import CONFIG_MAPPING

    stated = source.json("config.json")
    if "auto_map" not in stated and (kind := stated.get("model_type")) not in CONFIG_MAPPING:
        problem = f"has the model_type {kind}, which the installed transformers lacks" if kind else "has no model_type"
        raise not_supported(source.name, f"its config.json {problem}")


def refuse_other_kinds(source: Source, config: Any) -> None:
    if what := _other_kind(source, config):
        raise not_supported(source.name, f"it is {what} (model_type {config.model_type})")


def _other_kind(source: Source, config: Any) -> str | None:
    kind, architecture = config.model_type, (getattr(config, "architectures", None) or [""])[0]
    ours = kind in (*FAMILIES, *MULTIMODAL, *ENCODERS)  # these spare the start an import of transformers' lists
    if not ours and _listed(kind, _SPEECH):
        return "a speech or audio model"
    classifies = architecture.endswith("ForSequenceClassification")
    # sentence-transformers can make an embedding model of any network. Without its list, an encoder would pool wrongly.
    if source.file("modules.json", expected=kind in ENCODERS and not classifies):
        return None
    if classifies:
        return None if config.num_labels == 1 else f"a classifier with {config.num_labels} labels"
    if getattr(config, "is_encoder_decoder", False):
        return "an encoder-decoder model"
    if ours or _generates(config):
        return None
    return "a vision-language model of a family that is not read" if _listed(kind, _SEEING) else "another kind of model"


def _generates(config: Any) -> bool:
    return _listed(config.model_type, ("CAUSAL_LM",)) or "AutoModelForCausalLM" in getattr(config, "auto_map", {})


def _listed(kind: str, tasks: tuple[str, ...]) -> bool:
    from transformers.models.auto import modeling_auto

    return any(kind in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks)
