"""Surveying a checkpoint: its config, tokenizer and tensors' shapes are read, and its weights are not."""

import hashlib
import logging
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import numpy as np

from tokenloom.config import EngineConfig
from tokenloom.host import free_memory
from tokenloom.kernels.cache import CacheLayout
from tokenloom.kernels.choose import card_memory, choose_device, choose_kernels, reference_kernels
from tokenloom.kernels.ops import AnyKernels
from tokenloom.kernels.precision import Precision
from tokenloom.kernels.weights import precision_of
from tokenloom.models.checkpoints.faults import loading
from tokenloom.models.checkpoints.fingerprint import fingerprints
from tokenloom.models.checkpoints.outlines import UndecidedError, without_weights
from tokenloom.models.checkpoints.source import before_weights
from tokenloom.models.checkpoints.summary import summarize
from tokenloom.models.decoder import Decoder
from tokenloom.models.dry_run import NoKernels, Shapes
from tokenloom.models.planning import Plan, read_plan, refuse_too_large
from tokenloom.models.survey import Survey
from tokenloom.models.vision.loading import encoder_bytes
from tokenloom.tokenizer.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_DRY_CONTEXT = 2**14  # tables for more positions would only take time. A longer window then counts as none.


def survey_model(config: EngineConfig) -> Survey:
    """Every file that a load will want is downloaded. A setting that the model cannot take is refused by its flag."""
    with checking_first(config), loading(config.model):
        plan = read_plan(config)
        if config.trust_remote_code and hasattr(plan.checkpoint.config, "auto_map"):
            for name in plan.checkpoint.source.listing():
                if name.endswith(".py"):
                    plan.checkpoint.file(name)
        return survey_of(plan)


def read_vocabulary(config: EngineConfig, adapter: str | None) -> Vocabulary:
    """As requests for this adapter, or for the model itself, would see it."""
    with loading(config.model):
        plan = read_plan(config)
    vocabulary, own = Vocabulary(plan.tokenizer, plan.tokenizer.size), plan.manners.get(adapter or "")
    return vocabulary.adapted(own.templates, own.roles, own.end_tokens) if own else vocabulary


def checking_first(config: EngineConfig) -> AbstractContextManager[None]:
    """In the block, a model that will not run is refused before any of its weights are downloaded."""
    return before_weights(partial(_check, config))


def _check(config: EngineConfig) -> None:
    try:
        with without_weights():
            found = survey_of(read_plan(config))
    except UndecidedError as error:
        logger.debug("%s", error)
        return
    free = free_memory() if found.device == "cpu" else card_memory(config)
    refuse_too_large(config.model, found.weight_bytes, free, found.device)


def survey_of(plan: Plan) -> Survey:
    checkpoint, config = plan.checkpoint, plan.config
    with loading(config.model):
        device = choose_device(config).type
        kernels, precision = _kernels(plan, device)
        layout = _cache_layout(plan, precision)
        encoder = 0 if plan.pipeline else encoder_bytes(checkpoint, config)
        windows = layout.window_token_bytes * min(layout.window, plan.context)
        digest, adapter_digests = fingerprints(checkpoint)
        return Survey(
            task=plan.task,
            backend="decoder" if plan.architecture else "fallback",
            device=device,
            kernels=kernels,
            context=plan.context,
            weight_bytes=plan.weight_bytes(device) + encoder,
            token_bytes=max(1, layout.token_bytes),
            sequence_bytes=layout.token_bytes * plan.context + windows + layout.state_bytes,
            summary=summarize(checkpoint, plan.pipeline, digest, plan.has_prediction_head),
            adapter_digests=adapter_digests,
            vocabulary=hashlib.sha256(ascii(sorted(plan.tokenizer.names().items())).encode()).hexdigest(),
            chat_template=bool(config.chat_template or plan.tokenizer.templates),
            pictures=bool(encoder and plan.architecture),
            has_own_code=plan.has_own_code,
        )


def _kernels(plan: Plan, device: str) -> tuple[str, Precision]:
    """They refuse the settings that they cannot honour. A GPU's take long to start, and are not made."""
    if not plan.architecture or plan.config.kernels == "reference":
        return reference_kernels(plan.config, plan.dtype).name, precision_of(plan.dtype)
    if device == "cuda":
        return "triton", precision_of(plan.dtype)
    kernels = choose_kernels(plan.config, plan.dtype, plan.context)
    return kernels.name, kernels.precision


def _cache_layout(plan: Plan, precision: Precision) -> CacheLayout:
    """The decoder's, from a dry run that also finds a tensor that is missing, misshapen or left over."""
    if not plan.architecture:
        return CacheLayout(token_bytes=_cached_values(plan.checkpoint.config.get_text_config()) * plan.dtype.itemsize)
    shapes, kernels = Shapes(plan.checkpoint), cast(AnyKernels, NoKernels(precision))
    with np.errstate(all="ignore"):
        decoder = Decoder(
            plan.architecture, plan.source(shapes), kernels, min(plan.context, _DRY_CONTEXT), int8_cache=plan.int8_cache
        )
    shapes.refuse_unread()
    plan.checkpoint.refuse_unapplied_adapters()
    return decoder.cache_layout


def _cached_values(text: Any) -> int:
    """Keys and values of a position, in the layers that keep them all. Windows and states do not grow with a text."""
    heads = getattr(text, "num_attention_heads", None) or 1
    size = getattr(text, "head_dim", None) or getattr(text, "hidden_size", 0) // heads
    kinds = getattr(text, "layer_types", None) or ["attention"] * getattr(text, "num_hidden_layers", 1)
    layers = sum(kind in ("attention", "full_attention") for kind in kinds)
    return max(1, 2 * layers * (getattr(text, "num_key_value_heads", None) or heads) * size)
