"""How a checkpoint will be run, from its metadata: on the decoder if it can be, and otherwise on the fallback."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.models.architecture import Architecture
from tokenloom.models.card_bytes import card_bytes
from tokenloom.models.checkpoints.bert import BertTensors
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.faults import loading
from tokenloom.models.checkpoints.manners import adapters_manners
from tokenloom.models.checkpoints.pretrained import Pretrained
from tokenloom.models.families import describe
from tokenloom.models.families.bert import ENCODERS, bert
from tokenloom.models.model import Manners, Task
from tokenloom.models.pooling.pipeline import Pipeline
from tokenloom.models.pooling.reading import read_pipeline
from tokenloom.models.prediction import find_prediction_head
from tokenloom.models.reader import TensorSource
from tokenloom.models.rotary import scaled_context
from tokenloom.models.unsupported import UnsupportedError
from tokenloom.tokenizer import Tokenizer
from tokenloom.tokenizer.trial import is_a_name, try_template

UNSTATED_CONTEXT = 2048  # for a network that names no limit
ONE_WAY_FALLBACK = "The fallback cannot read a prompt in both directions. To go on, give --attention causal."
_QUANTIZED_BYTES = {"int8": 1.0, "int4": 0.5}  # for each value, at least


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: EngineConfig
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    end_tokens: list[int]
    manners: dict[str, Manners]
    pipeline: Pipeline | None  # of a model that embeds or reranks
    architecture: Architecture | None  # None for the fallback
    has_prediction_head: bool  # the architecture has it only if it is to be read
    missing: str  # what the decoder lacks, if it does
    loader: str  # transformers' auto class
    context: int

    @property
    def task(self) -> Task:
        return self.pipeline.task if self.pipeline else "generate"

    @property
    def predicts(self) -> bool:
        return bool(self.architecture and self.architecture.prediction_head)

    @property
    def int8_cache(self) -> bool:
        return self.config.kv_dtype == "int8"

    @property
    def is_encoder(self) -> bool:
        return bool(self.pipeline) and self.checkpoint.config.model_type in ENCODERS

    @property
    def width(self) -> int:
        """The size of the vocabulary, or 0 if the config does not say."""
        return _width(self.checkpoint)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = (
            self.checkpoint.dtype() if self.config.dtype == "auto" else getattr(torch, self.config.dtype)
        )
        return dtype

    def weight_bytes(self, device: str) -> int:
        if device == "cuda" and self.architecture:
            return card_bytes(self.checkpoint.weights, self.dtype.itemsize, self.config.quantize, self.width)
        return self.checkpoint.weight_bytes(_QUANTIZED_BYTES.get(self.config.quantize or "", self.dtype.itemsize))

    @property
    def has_own_code(self) -> bool:
        return self.tokenizer.is_python or (self.config.trust_remote_code and self.checkpoint.has_code())

    def source(self, tensors: TensorSource) -> TensorSource:
        """The checkpoint's tensors, as the architecture reads them."""
        if self.pipeline and self.is_encoder:
            return BertTensors(tensors, self.checkpoint.config, bool(self.pipeline.type_stride))
        return tensors


def read_plan(config: EngineConfig) -> Plan:
    """Every fault that shows here does so before a long load."""
    with loading(config.model):
        checkpoint = Checkpoint(
            config.model, config.revision, config.trust_remote_code, config.lora, config.drafts_with_head
        )
        tokenizer = checkpoint.tokenizer()
        end_tokens = checkpoint.end_tokens(tokenizer)
        pipeline = read_pipeline(checkpoint, tokenizer)
        _check_tokenizer(checkpoint, tokenizer, chats=not (pipeline or config.chat_template))
        manners = {} if pipeline else adapters_manners(checkpoint, tokenizer, chats=not config.chat_template)
        loader = "AutoModelForCausalLM"
        if pipeline:
            loader = "AutoModelForSequenceClassification" if pipeline.own_head else "AutoModel"
        try:
            _require_standard(checkpoint, loader, config)
            architecture, missing = _architecture(checkpoint, pipeline, config), ""
            context = context_of(
                architecture.longest_context if config.context_length else architecture.context, config
            )
        except UnsupportedError as error:
            architecture, missing = None, str(error)
            _refuse_attention(pipeline, config)
            if config.kv_dtype != "auto":
                problem = f"--kv-dtype {config.kv_dtype} needs the decoder, which does not implement {missing}."
                raise StartupError(problem) from None
            context = context_of(stated_context(checkpoint.config.get_text_config(), config), config)
        found = None
        if architecture and not pipeline:
            found = find_prediction_head(architecture, checkpoint, quietly=not config.drafts_with_head)
        if architecture:
            wanted = found if config.drafts_with_head else None
            architecture = replace(architecture, prediction_head=wanted.head if wanted else None)
            checkpoint.drafting = wanted.tensors if wanted else set()
    return Plan(
        config=config,
        checkpoint=checkpoint,
        tokenizer=tokenizer,
        end_tokens=end_tokens,
        manners=manners,
        pipeline=pipeline,
        architecture=architecture,
        has_prediction_head=bool(found or checkpoint.prediction_file),
        missing=missing,
        loader=loader,
        context=min(context, pipeline.max_length) if pipeline and not config.context_length else context,
    )


def refuse_too_large(name: str, needed: int, free: int, device: str) -> None:
    if needed > free:
        raise StartupError(
            f"The weights of {name} need {needed / 1e9:.1f} GB, and the {device} has {free / 1e9:.1f} GB free. "
            "Try a narrower --dtype, or a smaller model."
        )


def _architecture(checkpoint: Checkpoint, pipeline: Pipeline | None, config: EngineConfig) -> Architecture:
    """That of a model that pools ends in hidden states."""
    if not pipeline:
        return describe(checkpoint.config)
    if pipeline.own_head:
        raise UnsupportedError(f"the classifier of model_type {checkpoint.config.model_type}")
    if checkpoint.config.model_type not in ENCODERS:
        return replace(describe(checkpoint.config), head=None)
    architecture = bert(checkpoint.config, pairs=bool(pipeline.type_stride))
    if config.attention == "causal":
        raise StartupError(f"--attention causal: {checkpoint.name} is an encoder, which reads both ways.")
    return architecture


def _refuse_attention(pipeline: Pipeline | None, config: EngineConfig) -> None:
    if pipeline and config.attention != "auto":
        raise StartupError("--attention: on the fallback, a model reads a text as its own code does.")
    if config.attention == "prefix":
        raise StartupError(ONE_WAY_FALLBACK)


def _width(checkpoint: Checkpoint) -> int:
    return getattr(checkpoint.config.get_text_config(), "vocab_size", 0)


def _check_tokenizer(checkpoint: Checkpoint, tokenizer: Tokenizer, *, chats: bool) -> None:
    """Its template must run, and the model must have a row for each token that a text or a chat can come to."""
    written = "".join(
        try_template(tokenizer, text, place, "Mend it, or give another with --chat-template FILE.")
        for use, (text, place) in checkpoint.chat_templates().items()
        if chats and use in ("default", "tool_use") and not is_a_name(text)
    )
    if (width := _width(checkpoint)) and (size := tokenizer.size) > width:
        # Makers do leave a special token past the end that no text needs, such as a pad or a picture's place.
        needed, added = {*tokenizer.encode(written), tokenizer.role("eos_token")}, tokenizer.added
        for token in range(width, size):
            if token in needed or token not in added or not added[token].special:
                raise StartupError(
                    f"The tokenizer of {checkpoint.name} is for another model: its files, such as tokenizer.json, have "
                    f"{size:,} tokens, and vocab_size in config.json is {width:,}, which leaves out "
                    f"{tokenizer.name(token)!r}."
                )


def _require_standard(checkpoint: Checkpoint, loader: str, config: EngineConfig) -> None:
    """The decoder runs neither a checkpoint's own code, nor weights that only transformers can read."""
    if config.trust_remote_code and loader in getattr(checkpoint.config, "auto_map", {}):
        raise UnsupportedError("the model's own code")
    if isinstance(checkpoint.format, Pretrained) and checkpoint.format.unread_scheme:
        raise UnsupportedError(checkpoint.format.unread_scheme)


def stated_context(config: Any, settings: EngineConfig) -> int | None:
    """The length that rotary scaling reaches counts only if --context-length asks for it."""
    names = ("max_position_embeddings", "max_seq_len", "seq_length")
    stated = next((size for name in names if (size := getattr(config, name, None)) and size > 0), None)
    if settings.context_length and stated and stated == getattr(config, names[0], None):
        stated = scaled_context(config)
    rotary = getattr(config, "rope_parameters", None) or {}
    return int(stated * rotary["factor"]) if stated and rotary.get("rope_type") == "dynamic" else stated


def context_of(stated: int | None, config: EngineConfig) -> int:
    if stated and config.context_length and config.context_length > stated:
        raise StartupError(f"--context-length is {config.context_length:,}, and the model reads at most {stated:,}.")
    return config.context_length or stated or UNSTATED_CONTEXT
