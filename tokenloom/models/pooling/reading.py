"""What a checkpoint's sentence-transformers files say comes before and after its network."""

import json
import logging
import re
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.families.bert import ENCODERS, pad_rows
from tokenloom.models.pooling.heads import (
    ACTIVATIONS,
    POOLINGS,
    Activation,
    Array,
    Dense,
    LayerNorm,
    Module,
    Normalize,
    Truncate,
)
from tokenloom.models.pooling.inputs import PlainInputs, TemplatedInputs
from tokenloom.models.pooling.pipeline import Pipeline, SpelledPads, pool
from tokenloom.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# Decoders whose logits are the head's product and nothing more, so that two rows of the head can score a pair.
_PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3")
_OLDER_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TRANSFORMER_FILES = ("sentence_bert_config.json", "sentence_roberta_config.json", "sentence_xlm-roberta_config.json")


def read_pipeline(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Pipeline | None:
    """None for a model that generates."""
    config, listed = checkpoint.config, _listed_modules(checkpoint)
    classifies = (getattr(config, "architectures", None) or [""])[0].endswith("ForSequenceClassification")
    encodes = config.model_type in ENCODERS and not getattr(config, "is_decoder", False)
    stated = checkpoint.format.pooling
    if not (listed or classifies or encodes or stated):
        return None
    settings = checkpoint.json("config_sentence_transformers.json")
    transformer = next(filter(None, map(checkpoint.json, _TRANSFORMER_FILES)), {})
    kind = settings.get("model_type") or "SentenceTransformer"
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise StartupError(f"{checkpoint.name} is a {kind}. Only dense embeddings and cross-encoders are served.")
    reranks = kind == "CrossEncoder" or (classifies and not listed) or stated == "rank"

    head = _Head(checkpoint)
    for name, folder in listed[1:]:
        head.add(name, folder)
    if stated:
        head.add_stated(stated)
    if reranks and not head.poolings:
        head.add_classifier()
    if reranks:
        head.modules.append(_activation(checkpoint, _score_activation(config, settings)))
    elif not (listed or stated):
        logger.warning("%s has no modules.json, so its vectors are the mean of all positions.", checkpoint.name)
        head.poolings = ("mean",)
    elif not head.poolings:
        raise StartupError(f"{checkpoint.name}: modules.json lists no Pooling module.")
    if size := settings.get("truncate_dim"):
        head.modules.append(Truncate(size))
    # Whichever of these the head needs has been read. An embedding model's checkpoint often holds the others.
    checkpoint.ignore(r"(^|\.)(pooler|cls|lm_head|classifier|score)\.")

    hidden = np.ones((1, config.num_labels if head.own else config.get_text_config().hidden_size), np.float32)
    dimensions = len(pool(head.poolings, tuple(head.modules), hidden, 0))
    if reranks and dimensions != 1:
        raise StartupError(f"{checkpoint.name} is a classifier with {dimensions} labels. A reranker gives one score.")
    has_types = getattr(config, "type_vocab_size", 0) > 1 and tokenizer.has_token_types
    type_stride = config.vocab_size if reranks and has_types else 0
    return Pipeline(
        task="rerank" if reranks else "embed",
        inputs=_pair_inputs(checkpoint, tokenizer)
        if stated == "rank"
        else _inputs(tokenizer, transformer, type_stride),
        type_stride=type_stride,
        vocabulary_size=config.get_text_config().vocab_size,
        max_length=_max_length(tokenizer, transformer),
        prompts={name: text or "" for name, text in (settings.get("prompts") or {}).items()},
        default_prompt_name=settings.get("default_prompt_name"),
        include_prompt=head.include_prompt,
        padding=head.padding,
        spelled_pads=_spelled_pads(config, pairs=bool(type_stride)),
        poolings=head.poolings,
        modules=tuple(head.modules),
        dimensions=dimensions,
        own_head=head.own,
    )


class _Head:
    """Gathers what follows the network."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.poolings: tuple[str, ...] = ()
        self.modules: list[Module] = []
        self.include_prompt = True
        self.padding: int | None = None
        self.own = False

    def add(self, name: str, folder: str) -> None:
        """One of the modules that modules.json lists."""
        checkpoint = self.checkpoint
        config = checkpoint.json(f"{folder}/config.json")
        pooled = bool(self.poolings) and config.get("module_input_name") in (None, "sentence_embedding")
        if name == "Pooling" and config:
            older = [mode for key, mode in _OLDER_POOLING_KEYS.items() if config.get(key)]
            modes = config.get("pooling_mode") or older or "mean"
            self.poolings = (modes,) if isinstance(modes, str) else tuple(modes)
            self.include_prompt = config.get("include_prompt", True)
            if unknown := set(self.poolings) - POOLINGS.keys():
                raise StartupError(f"{checkpoint.name}: the pooling mode {min(unknown)} is not supported.")
        elif name == "Normalize" and pooled:
            self.modules.append(Normalize())
        elif name == "Dense" and config and pooled and not config.get("use_residual"):
            weights = self._weights(folder)
            activation = _activation(checkpoint, config.get("activation_function", "Tanh"))
            self.modules.append(Dense(weights["linear.weight"], weights.get("linear.bias"), activation))
        elif name == "LayerNorm" and pooled:
            weights = self._weights(folder)
            self.modules.append(LayerNorm(weights["norm.weight"], weights["norm.bias"]))
        elif name == "LogitScore" and config and checkpoint.config.model_type in _PLAIN_DECODERS:
            table = self._tensor("lm_head.weight" if "lm_head.weight" in checkpoint else "model.embed_tokens.weight")
            false = 0 if config.get("false_token_id") is None else table[config["false_token_id"]]
            self.poolings = ("lasttoken",)
            self.modules.append(Dense((table[config["true_token_id"]] - false)[None]))
        elif name != "Dropout":
            cause = "is not supported in this form" if config else "is not supported, or lacks its config.json"
            raise StartupError(f"{checkpoint.name}: the {name} module in {folder} {cause}.")

    def add_stated(self, pooling: str) -> None:
        """A GGUF file's. As llama-server does, it normalizes a vector, and scores a pair by the odds of "yes"."""
        if pooling != "rank":
            self.poolings, self.modules = (pooling,), [Normalize()]
            return
        labels = self._tensor("cls.output.weight")
        if len(labels) != 2:
            raise StartupError(f"cls.output.weight of {self.checkpoint.name} must have two rows, for yes and no.")
        self.poolings, self.modules = ("lasttoken",), [Dense(labels[:1] - labels[1:])]

    def add_classifier(self) -> None:
        """The head of transformers' model for sequence classification."""
        family = self.checkpoint.config.model_type
        if family in ENCODERS:
            names = ("bert.pooler.dense", "classifier")
            inner, outer = names if family == "bert" else ("classifier.dense", "classifier.out_proj")
            self.poolings = ("cls",)
            self.modules.append(
                Dense(self._tensor(f"{inner}.weight"), self._tensor(f"{inner}.bias"), Activation("Tanh"))
            )
            self.modules.append(Dense(self._tensor(f"{outer}.weight"), self._tensor(f"{outer}.bias")))
        elif "score.weight" in self.checkpoint:
            self.poolings, self.padding = ("lasttoken",), self.checkpoint.config.get_text_config().pad_token_id
            self.modules.append(Dense(self._tensor("score.weight")))
        else:
            self.poolings, self.own = ("lasttoken",), True

    def _tensor(self, name: str) -> Array:
        return _array(self.checkpoint.tensor(name))

    def _weights(self, folder: str) -> dict[str, Array]:
        if path := self.checkpoint.file(f"{folder}/model.safetensors"):
            tensors = load_file(path)
        elif path := self.checkpoint.file(f"{folder}/pytorch_model.bin"):
            tensors = torch.load(path, "cpu", weights_only=True)
        else:
            raise StartupError(f"{self.checkpoint.name} lacks {folder}/model.safetensors.")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise StartupError(f"{path} holds values that are not finite, so it is damaged.")
        return {name: _array(tensor) for name, tensor in tensors.items()}


def _spelled_pads(config: Any, *, pairs: bool) -> SpelledPads | None:
    if config.model_type not in ENCODERS or not pad_rows(config):
        return None
    return SpelledPads(config.pad_token_id, config.vocab_size, 2 if pairs else 1, pad_rows(config))


def _listed_modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each module's class and folder. Classes have moved between the library's versions, and kept their names."""
    path = checkpoint.file("modules.json")
    listed = []
    for module in json.loads(path.read_bytes()) if path else ():
        ours = module["type"].startswith("sentence_transformers.")
        listed.append((module["type"].rpartition(".")[2] if ours else module["type"], module["path"]))
    if listed and listed[0] != ("Transformer", ""):
        raise StartupError(f"{checkpoint.name}: modules.json must begin with a Transformer, not {listed[0][0]}.")
    return listed


def _inputs(tokenizer: Tokenizer, transformer: dict[str, Any], type_stride: int) -> PlainInputs | TemplatedInputs:
    lower_case = bool(transformer.get("do_lower_case"))
    if message := transformer.get("modality_config", {}).get("message"):
        variables = (transformer.get("processing_kwargs") or {}).get("chat_template", {})
        in_parts = message.get("format") == "structured"
        return TemplatedInputs(tokenizer, lower_case=lower_case, in_parts=in_parts, variables=variables)
    return PlainInputs(tokenizer, lower_case=lower_case, type_stride=type_stride)


def _pair_inputs(checkpoint: Checkpoint, tokenizer: Tokenizer) -> TemplatedInputs:
    """A GGUF reranker's template is no Jinja, but plain text around {query} and {document}."""
    if not (found := checkpoint.chat_templates().get("rerank")):
        raise StartupError(f"{checkpoint.name} reranks, and lacks tokenizer.chat_template.rerank. Convert it again.")
    template = (
        "{% for part in parts %}"
        "{{ part if loop.index is odd else messages | selectattr('role', 'eq', part) | join(attribute='content') }}"
        "{% endfor %}"
    )
    variables = {"chat_template": template, "parts": re.split(r"\{(query|document)\}", found[0])}
    return TemplatedInputs(tokenizer, lower_case=False, in_parts=False, variables=variables)


def _max_length(tokenizer: Tokenizer, transformer: dict[str, Any]) -> int:
    override = (transformer.get("processing_kwargs") or {}).get("text", {}).get("max_length")
    return int(override or transformer.get("max_seq_length") or tokenizer.max_length or 2**31)


def _score_activation(config: Any, settings: dict[str, Any]) -> str:
    """Each version of the library has kept this in another place."""
    return (
        settings.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "Sigmoid"
    )


def _activation(checkpoint: Checkpoint, path: str) -> Activation:
    if (name := path.rpartition(".")[2]) not in ACTIVATIONS:
        raise StartupError(f"{checkpoint.name}: the activation {path} is not supported.")
    return Activation(name)


def _array(tensor: Tensor) -> Array:
    return tensor.to(torch.float32, copy=True).numpy()
