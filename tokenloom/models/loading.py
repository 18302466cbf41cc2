"""From settings to a model, with its weights read from a checkpoint."""

import hashlib
import logging
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tokenloom.config import EngineConfig
from tokenloom.errors import PredictionHeadError, StartupError
from tokenloom.kernels.choose import choose_kernels, reference_kernels
from tokenloom.kernels.ops import AnyKernels
from tokenloom.models.checkpoints.checkpoint import Checkpoint, as_token_list
from tokenloom.models.checkpoints.faults import loading, reading, warn_of_lost_head
from tokenloom.models.checkpoints.fingerprint import fingerprints
from tokenloom.models.checkpoints.network import read_adapters, read_network
from tokenloom.models.checkpoints.source import Source, noting_sources
from tokenloom.models.checkpoints.summary import summarize
from tokenloom.models.decoder import Decoder
from tokenloom.models.fallback import Fallback, HiddenStates
from tokenloom.models.model import EngineModel, LoadedModel
from tokenloom.models.planning import ONE_WAY_FALLBACK, Plan, context_of, read_plan, refuse_too_large, stated_context
from tokenloom.models.pooling.model import PooledModel
from tokenloom.models.surveying import checking_first
from tokenloom.models.vision.loading import find_processor
from tokenloom.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_FALLBACK_NOTICE = "The decoder does not implement %s, so the slower transformers fallback serves."


def load_model(config: EngineConfig) -> LoadedModel:
    with checking_first(config), loading(config.model), noting_sources() as sources:
        plan = read_plan(config)
        plan, network = _decoder_with_sound_head(plan) if plan.architecture else (plan, _fallback(plan))
        checkpoint = plan.checkpoint
        model = PooledModel(network, plan.pipeline) if plan.pipeline else network
        digest, adapter_digests = fingerprints(checkpoint)
        return LoadedModel(
            model,
            plan.tokenizer,
            plan.end_tokens,
            checkpoint.adapter_numbers,
            checkpoint.default_adapter,
            checkpoint.generation_config(),
            _identities(checkpoint, model, config, digest, adapter_digests),
            processor=find_processor(checkpoint, plan.tokenizer, model, config),
            manners=plan.manners,
            summary=summarize(checkpoint, plan.pipeline, digest, plan.has_prediction_head),
            predicts=plan.predicts,
            has_own_code=plan.has_own_code,
            stamps=_stamps(sources),
        )


def adopt_network(
    network: nn.Module, tokenizer: Tokenizer, config: EngineConfig, limit: int | None = None
) -> LoadedModel:
    """Serve a caller's own module where it lies, in the precision it has."""
    weight = next(network.parameters(), torch.empty(0))
    kernels = reference_kernels(config, weight.dtype, weight.device)
    stated = getattr(network, "max_seq_len", None) or stated_context(getattr(network, "config", None), config)
    context = context_of(min(filter(None, (stated, limit)), default=None), config)
    generation = getattr(network, "generation_config", None)
    ends = as_token_list(getattr(generation, "eos_token_id", None))
    defaults: dict[str, Any] = getattr(generation, "to_diff_dict", dict)()
    return LoadedModel(Fallback(network.eval(), kernels, context), tokenizer, ends, sampling_defaults=defaults)


def _identities(
    checkpoint: Checkpoint, model: EngineModel, config: EngineConfig, files: str, adapters: dict[str, str]
) -> dict[int, str]:
    base = f"{files} {model.kernels.name} {config.dtype} {config.quantize} {config.kv_dtype} {config.context_length}"
    base += " with its prediction head" if checkpoint.drafting else ""  # whose keys are in the same blocks
    tuned = {checkpoint.adapter_numbers[name]: f"{base} {digest}" for name, digest in adapters.items()}
    return {checkpoint.default_adapter: base} | tuned


def _stamps(sources: list[Source]) -> str:
    """Without the paths, which in the Hub's cache change with each commit while the files stay."""
    found = {stamp._replace(path="") for source in sources for stamp in source.stamps.values() if stamp}
    return hashlib.sha256(repr(sorted(found)).encode()).hexdigest()


def _require_room(plan: Plan, kernels: AnyKernels) -> None:
    device = kernels.device_type
    refuse_too_large(plan.checkpoint.name, plan.weight_bytes(device), kernels.free_memory(), device)


def _decoder_with_sound_head(plan: Plan) -> tuple[Plan, EngineModel]:
    """Damage in a prediction head's values shows only as they are read. The plan then changes to do without it."""
    try:
        return plan, _decoder(plan)
    except PredictionHeadError as error:
        warn_of_lost_head(error)
    plan = read_plan(replace(plan.config, speculation=False))
    return plan, _decoder(plan)


def _decoder(plan: Plan) -> EngineModel:
    checkpoint, config, architecture = plan.checkpoint, plan.config, plan.architecture
    assert architecture
    bidirectional = plan.is_encoder or (
        checkpoint.is_bidirectional() if config.attention == "auto" else config.attention == "prefix"
    )
    kernels = choose_kernels(config, plan.dtype, plan.context)
    _require_room(plan, kernels)
    with checkpoint.showing_progress():
        source = plan.source(checkpoint)
        model = Decoder(
            architecture,
            source,
            kernels,
            plan.context,
            bidirectional=bidirectional,
            quantize=config.quantize,
            int8_cache=plan.int8_cache,
        )
    checkpoint.refuse_unread()
    checkpoint.refuse_unapplied_adapters()
    return model


def _fallback(plan: Plan) -> Fallback:
    import transformers

    checkpoint, config = plan.checkpoint, plan.config
    logger.warning(_FALLBACK_NOTICE, plan.missing)
    with reading(f"{checkpoint.name} on the fallback, which its config needs for {plan.missing}"):
        # Other families store masks that follow from their configs, such as GPT-Neo's bands.
        suspect = config.attention == "auto" and checkpoint.config.model_type == "gptj" and not plan.pipeline
        if suspect and checkpoint.is_bidirectional():
            raise StartupError(ONE_WAY_FALLBACK)
        kernels = reference_kernels(config, plan.dtype)
        _require_room(plan, kernels)
        network = read_network(checkpoint, getattr(transformers, plan.loader), kernels.dtype, kernels.device)
        served = HiddenStates(network, plan.pipeline.type_stride) if plan.pipeline else network
        return Fallback(served, kernels, plan.context, read_adapters(checkpoint, network))
