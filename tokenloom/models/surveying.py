"""Surveying a checkpoint: its config, tokenizer and tensors' shapes are read, and its weights are not."""

from dataclasses import replace
from typing import Any

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.kernels.choose import choose_device, choose_kernels, reference_kernels
from tokenloom.models.architecture import Architecture
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.faults import reading
from tokenloom.models.checkpoints.fingerprint import fingerprints
from tokenloom.models.checkpoints.manners import adapters_manners
from tokenloom.models.families import describe
from tokenloom.models.families.bert import ENCODERS, bert
from tokenloom.models.loading import _QUANTIZED_BYTES, _context, _dtype, _require_standard, _stated_context
from tokenloom.models.pooling.pipeline import Pipeline
from tokenloom.models.pooling.reading import read_pipeline
from tokenloom.models.survey import Survey
from tokenloom.models.unsupported import UnsupportedError
from tokenloom.models.vision.loading import encoder_bytes
from tokenloom.tokenizer import Tokenizer


def survey(config: EngineConfig) -> Survey:
    """Every file that a load will want is downloaded. A setting that the model cannot take is refused by its flag."""
    found, tokenizer = _survey(config)
    if not config.draft_model:
        return found
    if (found.task, found.backend) != ("generate", "decoder"):
        raise StartupError("--draft-model needs a model that generates text on the decoder, and not on the fallback.")
    try:
        draft, theirs = _survey(config.of_draft())
    except StartupError as error:
        raise StartupError(f"The model of --draft-model does not load. {error}") from error
    if tokenizer.names() != theirs.names():
        raise StartupError(f"--draft-model {config.draft_model} has another vocabulary than {config.model}.")
    weights, token = found.weight_bytes + draft.weight_bytes, found.token_bytes + draft.token_bytes
    return replace(found, weight_bytes=weights, token_bytes=token)


def _survey(config: EngineConfig) -> tuple[Survey, Tokenizer]:
    with reading(config.model):
        checkpoint = Checkpoint(config.model, config.revision, config.trust_remote_code, config.lora)
        tokenizer = checkpoint.tokenizer()
        checkpoint.end_tokens(tokenizer)
        pipeline = read_pipeline(checkpoint, tokenizer)
        if not pipeline:
            adapters_manners(checkpoint, tokenizer, chats=not config.chat_template)
        if config.trust_remote_code and hasattr(checkpoint.config, "auto_map"):
            for name in checkpoint.source.listing():
                if name.endswith(".py"):
                    checkpoint.file(name)
        architecture, text = _architecture(checkpoint, pipeline, config), checkpoint.config.get_text_config()
        context, dtype = _context_of(architecture, pipeline, text, config), _dtype(checkpoint, config)
        device = choose_device(config).type
        if not architecture:
            reference_kernels(config, dtype)  # for its refusals
        elif device == "cpu":
            choose_kernels(config, dtype, context)
        value_bytes = _QUANTIZED_BYTES[config.quantize] if config.quantize else dtype.itemsize
        files = [path.stat() for path in checkpoint.format.paths]
        file_bytes = sum(each.st_size for each in files)
        parameters = sum(stored.count for stored in checkpoint.format.tensors.values())
        stored = "" if checkpoint.is_quantized() else str(checkpoint.dtype()).removeprefix("torch.")
        found = Survey(
            task=pipeline.task if pipeline else "generate",
            backend="decoder" if architecture else "fallback",
            device=device,
            context=context,
            weight_bytes=checkpoint.weight_bytes(value_bytes) + (0 if pipeline else encoder_bytes(checkpoint, config)),
            token_bytes=_cached_values(text) * dtype.itemsize,
            family=checkpoint.config.model_type,
            parameters=parameters,
            precision=stored or f"{8 * file_bytes / parameters:.1f} bits",
            file_bytes=file_bytes,
            modified=max(each.st_mtime for each in files),
            digest=fingerprints(checkpoint)[0],
            chat_template=bool(config.chat_template or tokenizer.templates),
        )
    return found, tokenizer


def _architecture(checkpoint: Checkpoint, pipeline: Pipeline | None, config: EngineConfig) -> Architecture | None:
    """None for a model that takes the fallback."""
    if pipeline and pipeline.own_head:
        return None
    try:
        _require_standard(checkpoint, "AutoModel" if pipeline else "AutoModelForCausalLM", config)
        if pipeline and checkpoint.config.model_type in ENCODERS:
            return bert(checkpoint.config, pairs=bool(pipeline.type_stride))
        return describe(checkpoint.config)
    except UnsupportedError:
        return None


def _context_of(architecture: Architecture | None, pipeline: Pipeline | None, text: Any, config: EngineConfig) -> int:
    if architecture:
        context = _context(architecture.longest_context if config.context_length else architecture.context, config)
    else:
        context = _context(_stated_context(text, config), config)
    return min(context, pipeline.max_length) if pipeline and not config.context_length else context


def _cached_values(text: Any) -> int:
    """Keys and values of a position, in the layers that keep them all. Windows and states do not grow with a text."""
    heads = getattr(text, "num_attention_heads", None) or 1
    size = getattr(text, "head_dim", None) or getattr(text, "hidden_size", 0) // heads
    kinds = getattr(text, "layer_types", None) or ["attention"] * getattr(text, "num_hidden_layers", 1)
    layers = sum(kind in ("attention", "full_attention") for kind in kinds)
    return max(1, 2 * layers * (getattr(text, "num_key_value_heads", None) or heads) * size)
