"""From a checkpoint to its processor, at the start, and to its encoder, when that is needed."""

import logging
import re
from collections import Counter
from dataclasses import replace

import torch

from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.kernels.choose import choose_kernels
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.fingerprint import fingerprints
from tokenloom.models.checkpoints.stored import FLOATS, reading
from tokenloom.models.model import EngineModel
from tokenloom.models.unsupported import UnsupportedError
from tokenloom.models.vision.encoder import Encoder, EncoderArchitecture, row_work
from tokenloom.models.vision.families import ENCODERS
from tokenloom.models.vision.files import EncoderFiles, encoder_files
from tokenloom.models.vision.processors import Processor
from tokenloom.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SLICE_TOKENS = {"cpu": 128, "cuda": 2048}  # half of a step, unless --step-tokens says what that is


def find_processor(
    checkpoint: Checkpoint, tokenizer: Tokenizer, model: EngineModel, config: EngineConfig
) -> Processor | None:
    """None if the model cannot see. No weight is read."""
    try:
        if model.task != "generate" or not (found := _describe(checkpoint, config)):
            return None
        if not model.paged or model.bidirectional:
            raise UnsupportedError("a language model that is on the fallback, or that reads its prompt both ways")
        return _with_known_token(found[1], tokenizer, model.width)
    except (UnsupportedError, StartupError) as error:
        cause = f"tokenloom does not implement {error}." if isinstance(error, UnsupportedError) else str(error)
        if config.mmproj:
            raise StartupError(f"--mmproj {config.mmproj}: {cause}") from error
        logger.warning("%s serves text, and takes no pictures: %s", checkpoint.name, cause)
        return None


def encoder_bytes(checkpoint: Checkpoint, config: EngineConfig) -> int:
    """The size of the encoder's weights, whose files are downloaded now. A load says why there is none."""
    try:
        found = _describe(checkpoint, config)
    except (UnsupportedError, StartupError) as error:
        if config.mmproj:
            raise StartupError(f"--mmproj {config.mmproj}: {error}") from error
        return 0
    return sum(each.size for name, each in found[0].tensors.items() if re.search(found[2].owns, name)) if found else 0


def load_encoder(config: EngineConfig, processor: Processor, identity: str, context: int) -> Encoder:
    """The files are opened anew, and must be those that the language model came from."""
    with reading(f"the encoder of pictures in {config.mmproj or config.model}"):
        checkpoint = Checkpoint(config.model, config.revision, config.trust_remote_code, config.lora)
        found, same = _describe(checkpoint, config), identity.startswith(fingerprints(checkpoint)[0])
        if not found or not same or found[1].identity != processor.identity:
            raise ValueError("the model's files have changed since it was loaded. Load it again")
        files, _, architecture = found
        # Encoders lose more to --quantize than language models do, and are a small part of the weights.
        # A picture's slices follow from its size alone, so its bits repeat on the fastest kernels too.
        own = replace(config, quantize=None, deterministic=False)
        kernels = choose_kernels(own, _dtype(files, architecture, config), context)
        text = checkpoint.config.get_text_config()
        encoder = Encoder(
            architecture,
            processor,
            files,
            kernels,
            most_tokens=min(context, processor.most_tile_tokens),
            token_work=text.num_hidden_layers * row_work(text.hidden_size),
            slice_tokens=-(-(config.step_tokens or 0) // 2) or _SLICE_TOKENS[kernels.device_type],
        )
    for pattern in architecture.unread:
        files.ignore(pattern)
    files.refuse_unread(architecture.owns)
    checkpoint.refuse_unapplied_adapters(within=architecture.owns)
    return encoder


def _describe(
    checkpoint: Checkpoint, config: EngineConfig
) -> tuple[EncoderFiles, Processor, EncoderArchitecture] | None:
    if config.mmproj == "none" or (files := encoder_files(checkpoint, config.mmproj)) is None:
        return None
    if (kind := files.config.model_type) not in ENCODERS:
        raise UnsupportedError(f"the encoder of model_type {kind}")
    with reading(f"the settings for pictures of {files.name}"):
        processor, architecture = ENCODERS[kind](files.config, files.settings)
    if (first := f"{architecture.stem.projection.name}.weight") not in files:
        raise StartupError(f"{files.name} lacks the weight {first}.")
    if config.picture_tokens:
        processor = processor.limited(config.picture_tokens)
    return files, replace(processor, identity=files.identity), architecture


def _with_known_token(processor: Processor, tokenizer: Tokenizer, width: int) -> Processor:
    """Any special token can stand for embeddings. Gemma 3's own is past the end of a GGUF file's vocabulary."""
    known = {token.content for index, token in tokenizer.added.items() if index < width}
    token = next((name for name in (processor.token, "<pad>") if name in known), processor.token)
    if missing := {token, processor.placeholder} - known:
        raise StartupError(f"Its tokenizer lacks the special token {min(missing)}.")
    return replace(processor, token=token)


def _dtype(files: EncoderFiles, architecture: EncoderArchitecture, config: EngineConfig) -> torch.dtype:
    """That of most of its values. Quantized ones count as bfloat16."""
    counts: Counter[torch.dtype] = Counter()
    for name, stored in files.tensors.items():
        if re.search(architecture.owns, name):
            counts[stored.dtype if stored.dtype in FLOATS[1:] else torch.bfloat16] += stored.count
    dtype: torch.dtype = counts.most_common()[0][0] if config.dtype == "auto" else getattr(torch, config.dtype)
    return dtype
