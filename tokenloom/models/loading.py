"""From settings to a model: the decoder where it can run the checkpoint, the fallback otherwise."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.kernels.choose import choose_kernels, reference_kernels
from tokenloom.kernels.ops import AnyKernels
from tokenloom.models.architecture import Architecture
from tokenloom.models.checkpoints.checkpoint import Checkpoint, as_token_list
from tokenloom.models.decoder import Decoder
from tokenloom.models.fallback import Fallback
from tokenloom.models.families import describe
from tokenloom.models.model import Model
from tokenloom.models.unsupported import UnsupportedError

logger = logging.getLogger(__name__)

UNSTATED_CONTEXT = 2048  # for a network that names no limit


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    tokenizer: Any
    end_tokens: list[int]


def load_model(config: EngineConfig) -> LoadedModel:
    try:
        checkpoint = Checkpoint(config.model, config.revision, config.trust_remote_code)
        return LoadedModel(_build(checkpoint, config), checkpoint.tokenizer(), checkpoint.end_tokens())
    except StartupError:
        raise
    except Exception as error:
        # Files from anywhere go through four libraries, each with exceptions of its own.
        logger.debug("Loading failed", exc_info=True)
        raise StartupError(f"Cannot load {config.model}: {_explain(error, config)}") from error


def adopt_network(network: nn.Module, tokenizer: Any, config: EngineConfig, limit: int | None = None) -> LoadedModel:
    """Serve a caller's own module where it lies, in the precision it has."""
    weight = next(network.parameters(), torch.empty(0))
    kernels = reference_kernels(config, weight.dtype, weight.device)
    stated = getattr(network, "max_seq_len", None) or _stated_context(getattr(network, "config", None))
    context = _context(min(filter(None, (stated, limit)), default=None), config)
    ends = getattr(getattr(network, "generation_config", None), "eos_token_id", None)
    return LoadedModel(Fallback(network.eval(), kernels, context), tokenizer, as_token_list(ends))


def _explain(error: Exception, config: EngineConfig) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    if "trust_remote_code" in text:
        return "it needs Python code of its own. Read that code, then give --trust-remote-code."
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in text:
        return "there is too little memory. Try a narrower --dtype, or a smaller model."
    if isinstance(error, OSError) and not Path(config.model).is_dir():
        return f"it is no folder, and the Hub did not give it (a gated model needs HF_TOKEN). {text[:300]}"
    return text[:300]


def _build(checkpoint: Checkpoint, config: EngineConfig) -> Model:
    try:
        if config.trust_remote_code and "AutoModelForCausalLM" in getattr(checkpoint.config, "auto_map", {}):
            raise UnsupportedError("the model's own code")
        architecture = describe(checkpoint.config)
    except UnsupportedError as missing:
        logger.warning("The decoder does not implement %s, so the slower transformers fallback serves.", missing)
        return _fallback(checkpoint, config)
    return _decoder(checkpoint, architecture, config)


def _decoder(checkpoint: Checkpoint, architecture: Architecture, config: EngineConfig) -> Model:
    context = _context(architecture.longest_context if config.context_length else architecture.context, config)
    bidirectional = checkpoint.is_bidirectional() if config.attention == "auto" else config.attention == "prefix"
    kernels = choose_kernels(config, _dtype(checkpoint, config), context)
    _check_room(checkpoint, kernels, config)
    return Decoder(architecture, checkpoint, kernels, context, bidirectional=bidirectional, quantize=config.quantize)


def _fallback(checkpoint: Checkpoint, config: EngineConfig) -> Fallback:
    from transformers import AutoModelForCausalLM

    # Other families store masks that follow from their configs, such as GPT-Neo's bands.
    suspect = config.attention == "auto" and checkpoint.config.model_type == "gptj"
    if config.attention == "prefix" or (suspect and checkpoint.is_bidirectional()):
        raise StartupError("The fallback cannot read a prompt in both directions. To go on, give --attention causal.")
    context = _context(_stated_context(checkpoint.config.get_text_config()), config)
    kernels = reference_kernels(config, _dtype(checkpoint, config))
    _check_room(checkpoint, kernels, config)
    loader: Any = AutoModelForCausalLM
    network, report = loader.from_pretrained(
        checkpoint.name, dtype=kernels.dtype, output_loading_info=True, **checkpoint.options
    )
    if report["missing_keys"]:
        raise StartupError(f"{checkpoint.name} lacks the weight {min(report['missing_keys'])}.")
    return Fallback(network.to(kernels.device).eval(), kernels, context)


def _dtype(checkpoint: Checkpoint, config: EngineConfig) -> torch.dtype:
    dtype: torch.dtype = checkpoint.dtype() if config.dtype == "auto" else getattr(torch, config.dtype)
    return dtype


def _stated_context(config: Any) -> int | None:
    names = ("max_position_embeddings", "max_seq_len", "seq_length")
    stated = next((size for name in names if (size := getattr(config, name, None)) and size > 0), None)
    rotary = getattr(config, "rope_parameters", None) or {}
    return int(stated * rotary["factor"]) if stated and rotary.get("rope_type") == "dynamic" else stated


def _context(stated: int | None, config: EngineConfig) -> int:
    if stated and config.context_length and config.context_length > stated:
        raise StartupError(f"--context-length is {config.context_length:,}, and the model reads at most {stated:,}.")
    return config.context_length or stated or UNSTATED_CONTEXT


def _check_room(checkpoint: Checkpoint, kernels: AnyKernels, config: EngineConfig) -> None:
    needed = checkpoint.parameter_count() * (1 if config.quantize else kernels.dtype.itemsize)
    if needed > (free := kernels.free_memory()):
        raise StartupError(
            f"The weights of {checkpoint.name} need {needed / 1e9:.1f} GB, and the {kernels.device.type} has "
            f"{free / 1e9:.1f} GB free. Try a narrower --dtype, or a smaller model."
        )
