"""From settings to a model: the decoder where it can run the checkpoint, the fallback otherwise."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.kernels.choose import choose_kernels, reference_kernels
from tokenloom.kernels.ops import AnyKernels
from tokenloom.models.architecture import Architecture
from tokenloom.models.checkpoints.bert import BertTensors
from tokenloom.models.checkpoints.checkpoint import Checkpoint, as_token_list
from tokenloom.models.checkpoints.fingerprint import fingerprints
from tokenloom.models.checkpoints.manners import adapters_manners
from tokenloom.models.checkpoints.network import read_adapters, read_network
from tokenloom.models.checkpoints.pretrained import Pretrained
from tokenloom.models.checkpoints.stored import one_line, reading
from tokenloom.models.decoder import Decoder
from tokenloom.models.fallback import Fallback, HiddenStates
from tokenloom.models.families import describe
from tokenloom.models.families.bert import ENCODERS, bert
from tokenloom.models.model import EngineModel, LoadedModel
from tokenloom.models.pooling.model import PooledModel
from tokenloom.models.pooling.pipeline import Pipeline
from tokenloom.models.pooling.reading import read_pipeline
from tokenloom.models.reader import TensorSource
from tokenloom.models.rotary import scaled_context
from tokenloom.models.unsupported import UnsupportedError
from tokenloom.models.vision.loading import find_processor
from tokenloom.tokenizer import Tokenizer
from tokenloom.tokenizer.trial import is_a_name, try_template

logger = logging.getLogger(__name__)

UNSTATED_CONTEXT = 2048  # for a network that names no limit
_QUANTIZED_BYTES = {"int8": 1.0, "int4": 0.5}  # for each value, at least
_FALLBACK_NOTICE = "The decoder does not implement %s, so the slower transformers fallback serves."


def load_model(config: EngineConfig) -> LoadedModel:
    try:
        checkpoint = Checkpoint(config.model, config.revision, config.trust_remote_code, config.lora)
        tokenizer = checkpoint.tokenizer()
        end_tokens = checkpoint.end_tokens(tokenizer)  # the faults of both show before a long load
        pipeline = read_pipeline(checkpoint, tokenizer)
        _check_tokenizer(checkpoint, tokenizer, chats=not (pipeline or config.chat_template))
        manners = {} if pipeline else adapters_manners(checkpoint, tokenizer, chats=not config.chat_template)
        model = _pooled(checkpoint, pipeline, config) if pipeline else _build(checkpoint, config)
        return LoadedModel(
            model,
            tokenizer,
            end_tokens,
            checkpoint.adapter_numbers,
            checkpoint.default_adapter,
            checkpoint.generation_config(),
            _identities(checkpoint, model, config),
            processor=find_processor(checkpoint, tokenizer, model, config),
            manners=manners,
            has_own_code=tokenizer.is_python or (config.trust_remote_code and checkpoint.has_code()),
        )
    except StartupError:
        raise
    except Exception as error:
        # Files from anywhere go through four libraries, each with exceptions of its own.
        logger.debug("Loading failed", exc_info=True)
        raise StartupError(f"Cannot load {config.model}: {one_line(error)}") from error


def adopt_network(
    network: nn.Module, tokenizer: Tokenizer, config: EngineConfig, limit: int | None = None
) -> LoadedModel:
    """Serve a caller's own module where it lies, in the precision it has."""
    weight = next(network.parameters(), torch.empty(0))
    kernels = reference_kernels(config, weight.dtype, weight.device)
    stated = getattr(network, "max_seq_len", None) or _stated_context(getattr(network, "config", None), config)
    context = _context(min(filter(None, (stated, limit)), default=None), config)
    generation = getattr(network, "generation_config", None)
    ends = as_token_list(getattr(generation, "eos_token_id", None))
    defaults: dict[str, Any] = getattr(generation, "to_diff_dict", dict)()
    return LoadedModel(Fallback(network.eval(), kernels, context), tokenizer, ends, sampling_defaults=defaults)


def _identities(checkpoint: Checkpoint, model: EngineModel, config: EngineConfig) -> dict[int, str]:
    files, adapters = fingerprints(checkpoint)
    base = f"{files} {model.kernels.name} {config.dtype} {config.quantize} {config.context_length}"
    tuned = {checkpoint.adapter_numbers[name]: f"{base} {digest}" for name, digest in adapters.items()}
    return {checkpoint.default_adapter: base} | tuned


def _check_tokenizer(checkpoint: Checkpoint, tokenizer: Tokenizer, *, chats: bool) -> None:
    """Its template must run, and the model must have a row for each token that a text or a chat can come to."""
    written = "".join(
        try_template(tokenizer, text, place, "Mend it, or give another with --chat-template FILE.")
        for use, (text, place) in checkpoint.chat_templates().items()
        if chats and use in ("default", "tool_use") and not is_a_name(text)
    )
    width = getattr(checkpoint.config.get_text_config(), "vocab_size", 0)
    if width and (size := tokenizer.size) > width:
        # Makers do leave a special token past the end that no text needs, such as a pad or a picture's place.
        needed, added = {*tokenizer.encode(written), tokenizer.role("eos_token")}, tokenizer.added
        for token in range(width, size):
            if token in needed or token not in added or not added[token].special:
                raise StartupError(
                    f"The tokenizer of {checkpoint.name} is for another model: its files, such as tokenizer.json, have "
                    f"{size:,} tokens, and vocab_size in config.json is {width:,}, which leaves out "
                    f"{tokenizer.name(token)!r}."
                )


def _build(checkpoint: Checkpoint, config: EngineConfig) -> EngineModel:
    try:
        _require_standard(checkpoint, "AutoModelForCausalLM", config)
        architecture = describe(checkpoint.config)
    except UnsupportedError as missing:
        logger.warning(_FALLBACK_NOTICE, missing)
        with reading(f"{checkpoint.name} on the fallback, which its config needs for {missing}"):
            return _fallback(checkpoint, config)
    return _decoder(checkpoint, checkpoint, architecture, config)


def _pooled(checkpoint: Checkpoint, pipeline: Pipeline, config: EngineConfig) -> EngineModel:
    """An embedding model or a reranker: a network that ends in hidden states, and the pipeline that pools them."""
    source: TensorSource = checkpoint
    loader = "AutoModelForSequenceClassification" if pipeline.own_head else "AutoModel"
    try:
        _require_standard(checkpoint, loader, config)
        if pipeline.own_head:
            raise UnsupportedError(f"the classifier of model_type {checkpoint.config.model_type}")
        if checkpoint.config.model_type in ENCODERS:
            pairs = bool(pipeline.type_stride)
            architecture, source = bert(checkpoint.config, pairs=pairs), BertTensors(source, checkpoint.config, pairs)
            if config.attention == "causal":
                raise StartupError(f"--attention causal: {checkpoint.name} is an encoder, which reads both ways.")
            config = replace(config, attention="prefix")
        else:
            architecture = replace(describe(checkpoint.config), head=None)
    except UnsupportedError as missing:
        logger.warning(_FALLBACK_NOTICE, missing)
        return PooledModel(_pooled_fallback(checkpoint, pipeline, loader, config), pipeline)
    architecture = replace(architecture, context=min(architecture.context, pipeline.max_length))
    return PooledModel(_decoder(checkpoint, source, architecture, config), pipeline)


def _pooled_fallback(checkpoint: Checkpoint, pipeline: Pipeline, loader: str, config: EngineConfig) -> Fallback:
    import transformers

    if config.attention != "auto":
        raise StartupError("--attention: on the fallback, a model reads a text as its own code does.")
    stated = _stated_context(checkpoint.config.get_text_config(), config)
    context = _context(stated, config)
    if not config.context_length:
        context = min(context, pipeline.max_length)
    kernels = reference_kernels(config, _dtype(checkpoint, config))
    _check_room(checkpoint, kernels, config)
    network = read_network(checkpoint, getattr(transformers, loader), kernels.dtype, kernels.device)
    return Fallback(HiddenStates(network, pipeline.type_stride), kernels, context, read_adapters(checkpoint, network))


def _require_standard(checkpoint: Checkpoint, loader: str, config: EngineConfig) -> None:
    """The decoder runs neither a checkpoint's own code, nor weights that only transformers can read."""
    if config.trust_remote_code and loader in getattr(checkpoint.config, "auto_map", {}):
        raise UnsupportedError("the model's own code")
    if isinstance(checkpoint.format, Pretrained) and checkpoint.format.unread_scheme:
        raise UnsupportedError(checkpoint.format.unread_scheme)


def _decoder(
    checkpoint: Checkpoint, source: TensorSource, architecture: Architecture, config: EngineConfig
) -> EngineModel:
    context = _context(architecture.longest_context if config.context_length else architecture.context, config)
    bidirectional = checkpoint.is_bidirectional() if config.attention == "auto" else config.attention == "prefix"
    kernels = choose_kernels(config, _dtype(checkpoint, config), context)
    _check_room(checkpoint, kernels, config)
    with checkpoint.showing_progress():
        model = Decoder(architecture, source, kernels, context, bidirectional=bidirectional, quantize=config.quantize)
    checkpoint.refuse_unread()
    checkpoint.refuse_unapplied_adapters()
    return model


def _fallback(checkpoint: Checkpoint, config: EngineConfig) -> Fallback:
    from transformers import AutoModelForCausalLM

    # Other families store masks that follow from their configs, such as GPT-Neo's bands.
    suspect = config.attention == "auto" and checkpoint.config.model_type == "gptj"
    if config.attention == "prefix" or (suspect and checkpoint.is_bidirectional()):
        raise StartupError("The fallback cannot read a prompt in both directions. To go on, give --attention causal.")
    context = _context(_stated_context(checkpoint.config.get_text_config(), config), config)
    kernels = reference_kernels(config, _dtype(checkpoint, config))
    _check_room(checkpoint, kernels, config)
    network = read_network(checkpoint, AutoModelForCausalLM, kernels.dtype, kernels.device)
    return Fallback(network, kernels, context, read_adapters(checkpoint, network))


def _dtype(checkpoint: Checkpoint, config: EngineConfig) -> torch.dtype:
    dtype: torch.dtype = checkpoint.dtype() if config.dtype == "auto" else getattr(torch, config.dtype)
    return dtype


def _stated_context(config: Any, settings: EngineConfig) -> int | None:
    """The length that rotary scaling reaches counts only if --context-length asks for it."""
    names = ("max_position_embeddings", "max_seq_len", "seq_length")
    stated = next((size for name in names if (size := getattr(config, name, None)) and size > 0), None)
    if settings.context_length and stated and stated == getattr(config, names[0], None):
        stated = scaled_context(config)
    rotary = getattr(config, "rope_parameters", None) or {}
    return int(stated * rotary["factor"]) if stated and rotary.get("rope_type") == "dynamic" else stated


def _context(stated: int | None, config: EngineConfig) -> int:
    if stated and config.context_length and config.context_length > stated:
        raise StartupError(f"--context-length is {config.context_length:,}, and the model reads at most {stated:,}.")
    return config.context_length or stated or UNSTATED_CONTEXT


def _check_room(checkpoint: Checkpoint, kernels: AnyKernels, config: EngineConfig) -> None:
    needed = checkpoint.weight_bytes(_QUANTIZED_BYTES[config.quantize] if config.quantize else kernels.precision.size)
    if needed > (free := kernels.free_memory()):
        raise StartupError(
            f"The weights of {checkpoint.name} need {needed / 1e9:.1f} GB, and the {kernels.device_type} has "
            f"{free / 1e9:.1f} GB free. Try a narrower --dtype, or a smaller model."
        )
