"""A model's files, whatever their format: named tensors that are read one at a time, and must all be accounted for."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import BlockWeight, LowRank, QuantizedWeight, Weight
from tokenloom.models.checkpoints import adapters as peft
from tokenloom.models.checkpoints.ends import turn_ends
from tokenloom.models.checkpoints.naming import find_gguf, find_prediction_file
from tokenloom.models.checkpoints.pretrained import Pretrained, has_weights
from tokenloom.models.checkpoints.progress import Progress
from tokenloom.models.checkpoints.source import Source
from tokenloom.models.checkpoints.stored import (
    FLOATS,
    ChatTemplates,
    Format,
    StoredTensor,
    check_finite,
    dense,
    reading,
)
from tokenloom.models.checkpoints.tokenizer import has_vocabulary, read_chat_templates, read_tokenizer
from tokenloom.tokenizer import Tokenizer

_MASK = re.compile(r"\.(attn|attention)\.bias$")
# Tensors that take no part in predicting the next token from text.
_HARMLESS = (
    _MASK.pattern,
    r"\.(masked_bias|causal_mask|inv_freq|original_inv_freq|cos_cached|sin_cached|position_ids|_extra_state)$",
    r"(^|\.)(vision_\w+|audio_\w+|visual|embed_vision|embed_audio|multi_modal_projector|mm_projector|image_newline)\b",
    r"^(model\.)?(mtp|v_head|multiple_choice_head|cls\.seq_relationship)\.",
    r"(^|\.)pooler\.",
)


def as_token_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


class Checkpoint:
    """`name` is a folder or a Hub name, of a model or an adapter; a GGUF file; or REPOSITORY:TYPE for one of those.

    Adapters are numbered from 1: the checkpoint's own if it has one, then those of `lora` in order.
    """

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        trust_remote_code: bool = False,
        lora: Sequence[str] = (),
        drafts: bool = False,
    ) -> None:
        """A prediction head in a file of its own is fetched and read only for a model that `drafts`."""
        self.name = name
        self.prediction_file: str | None = None
        self._drafts = drafts
        self._trust_remote_code = trust_remote_code
        named = peft.named_adapters(lora)
        self._own_adapter: peft.Adapter | None = None
        self.format = self._open(name, revision)
        self.config: Any = self.format.config
        self._tensors = dict(self.format.tensors)
        self._adapters = [*filter(None, [self._own_adapter]), *named.values()]
        self.default_adapter = int(self._own_adapter is not None)
        self.adapter_numbers = {name: number for number, name in enumerate(named, self.default_adapter + 1)}
        alone = self._adapters == [self._own_adapter]
        for adapter in self._adapters:
            adapter.replace_saved(self._tensors, self.config, alone)
        self._ignored = re.compile("|".join(_HARMLESS))
        self._ignore_prediction_layers()
        self.drafting: set[str] = set()  # ignored tensors that a prediction head reads: they only count as memory
        self._read: set[str] = set()
        self._progress: Progress | None = None

    def _open(self, name: str, revision: str | None) -> Format:
        self.source, paths = find_gguf(name, revision)
        if paths:
            from tokenloom.models.checkpoints.gguf import Gguf

            return Gguf(paths, lambda: self._fetch_prediction_file(paths[0]))
        if self.source.file(peft.CONFIG):
            if self._own_adapter:
                raise StartupError(f"{name} holds an adapter too.")
            self._own_adapter = peft.Adapter(self.source)
            if not has_weights(self.source):
                base = self._own_adapter.base()
                try:
                    return self._open(*base)
                except StartupError as error:
                    raise StartupError(f"The base of the adapter {name} does not load. {error}") from error
        return Pretrained(self.source, self._trust_remote_code)

    def _fetch_prediction_file(self, model: Path) -> Path | None:
        self.prediction_file = name = find_prediction_file(self.source, model)
        return self.source.dispensable_file(name) if name and self._drafts else None

    @property
    def has_adapters(self) -> bool:
        return bool(self._adapters)

    def has_code(self) -> bool:
        """Whether a config names Python classes that come with the model or with its adapter."""
        sources = [self.source] * isinstance(self.format, Pretrained) + [
            each.source for each in self._adapters[: self.default_adapter]
        ]
        return any(
            "auto_map" in each.json(name) for each in sources for name in ("config.json", "tokenizer_config.json")
        )

    def as_adapter(self, name: str) -> tuple["Checkpoint", Source]:
        """A view whose templates and generation config are those of an adapter of `lora`, and that one's files."""
        view = copy.copy(self)
        view._own_adapter = adapter = self._adapters[self.adapter_numbers[name] - 1]
        return view, adapter.source

    def adapter_files(self) -> list[list[Path]]:
        """In the order of the adapters' numbers."""
        return [adapter.paths for adapter in self._adapters]

    def file(self, name: str) -> Path | None:
        """A file beside the weights. A GGUF file stands alone."""
        return self.source.file(name) if isinstance(self.format, Pretrained) else None

    def json(self, name: str) -> dict[str, Any]:
        return self.source.json(name) if self.file(name) else {}

    def tokenizer(self) -> Tokenizer:
        """An adapter's own comes first, since fine-tuning often adds a chat template or tokens."""
        own = self._own_adapter and self._own_adapter.source
        if own and own is not self.source and has_vocabulary(own):
            tokenizer = read_tokenizer(own, self.config, self._trust_remote_code)
        else:
            tokenizer = self.format.tokenizer()
        tokenizer = replace(tokenizer, templates={use: text for use, (text, _) in self.chat_templates().items()})
        # Given no vocabulary, transformers makes a tokenizer of the special tokens alone.
        if tokenizer.size - len(tokenizer.added) < 3:
            raise StartupError(
                f"The tokenizer of {self.name} has no vocabulary. It needs a file such as tokenizer.json."
            )
        return tokenizer

    def chat_templates(self) -> ChatTemplates:
        own = self._own_adapter and read_chat_templates(self._own_adapter.source)
        return own or self.format.chat_templates()

    def end_tokens(self, tokenizer: Tokenizer) -> list[int]:
        """Those of the generation config, or else of the config, and those with which the chat template ends a turn."""
        configs = (self.config, self.config.get_text_config())
        stated = [self.generation_config().get("eos_token_id"), *(getattr(c, "eos_token_id", None) for c in configs)]
        ends = as_token_list(next((each for each in stated if each is not None), None))
        if not all(type(token) is int and token >= -1 for token in ends):
            raise StartupError(
                f"eos_token_id in generation_config.json of {self.name} must be token ids, not {stated[0]!r}."
            )
        added, templates = (
            {token.content: index for index, token in tokenizer.added.items()},
            tokenizer.templates.values(),
        )
        written = [added[name] for name in sorted(turn_ends(added)) if any(name in text for text in templates)]
        return [token for token in dict.fromkeys([*ends, *written]) if token >= 0]

    def generation_config(self) -> dict[str, Any]:
        own = self._own_adapter and self._own_adapter.source
        if own and own.file("generation_config.json"):
            return own.json("generation_config.json")
        return self.format.generation_config()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def tensors(self) -> Mapping[str, StoredTensor]:
        return self._tensors

    def names(self) -> list[str]:
        return list(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored(name).shape

    def weight(self, name: str) -> Weight:
        """Mapped from its file for only as long as it is held, so a packed weight is never in memory twice."""
        stored = self._stored(name)
        self.refuse_unscaled([name])
        with reading(f"the weight {name} of {stored.path}"):
            weight = stored.read()
            if isinstance(weight, BlockWeight):  # whoever reads the blocks checks their scales
                weight = replace(weight, name=f"the weight {name} of {stored.path}")
            elif isinstance(weight, QuantizedWeight):
                _check_quantized(weight, stored.shape)
            elif weight.dtype in FLOATS and not self._ignored.search(name):
                check_finite(weight.exp() if name.endswith(".A_log") else weight)  # a decay rate may be 0
        if self._progress is not None and name not in self._read:
            self._progress.update(stored.size)
        self._read.add(name)
        return weight.float() if isinstance(weight, Tensor) and weight.dtype == torch.float64 else weight

    def tensor(self, name: str) -> Tensor:
        return dense(self.weight(name))

    def adapters(self, name: str) -> dict[int, LowRank]:
        """What each adapter adds to a weight, by the adapter's number. Always [outputs, inputs], like a Linear's."""
        found = {}
        for number, adapter in enumerate(self._adapters, 1):
            if term := adapter.low_rank(name, self.config.get_text_config()):
                shape = (len(term.b), term.a.shape[1])
                if name in self and sorted(shape) != sorted(self.shape(name)):  # GPT-2 stores its matrices transposed
                    raise StartupError(
                        f"The adapter {adapter.name} is for another model: it gives {name} the shape {shape}, "
                        f"and {self.name} has {self.shape(name)}."
                    )
                found[number] = term
        return found

    def ignore(self, pattern: str) -> None:
        """Leave the tensors whose names hold this regular expression unread, knowingly."""
        self._ignored = re.compile(f"{self._ignored.pattern}|(?:{pattern})")

    def refuse_unscaled(self, names: Iterable[str]) -> None:
        """Stop if one of these weights is integers or FP8, and was not joined with its scales."""
        for name in names:
            if (dtype := self._tensors[name].dtype) not in (*FLOATS, None) and not self._ignored.search(name):
                raise StartupError(f"{name} of {self.name} is {dtype}, and no quantization config gives its scales.")

    def refuse_damaged_weights(self) -> None:
        """Read each dense weight for its checks alone, as transformers makes none."""
        for name, stored in self._tensors.items():
            if stored.dtype in FLOATS and not self._ignored.search(name):
                self.weight(name)

    def refuse_unread(self, unread: Iterable[str] | None = None) -> None:
        """Stop if a tensor was neither read nor ignored. transformers gives its own list of those it did not read."""
        if unread is None:
            unread = [name for name in self._tensors if name not in self._read]
        if left := sorted(name for name in unread if not self._is_harmless(name)):
            listed = ", ".join(left[:3]) + (f" and {len(left) - 3:,} more" if len(left) > 3 else "")
            raise StartupError(
                f"{self.name} holds tensors that its config has no place for: {listed}. "
                "Without them the model would answer wrongly."
            )

    def refuse_unapplied_adapters(self, within: str | None = None) -> None:
        """Of the weights that are not ignored or, if it is given, of those whose common names match a regex."""
        for adapter in self._adapters:
            for module in sorted(adapter.unapplied):
                name = f"{module}.weight"
                if re.search(within, peft.common_name(name)) if within else not self._ignored.search(name):
                    raise StartupError(
                        f"The adapter {adapter.name} changes {module}, which {self.name} has no place for."
                    )

    def _is_harmless(self, name: str) -> bool:
        # AutoGPTQ gives every projection a bias, which is zero where the model has none.
        return bool(self._ignored.search(name)) or (
            name.endswith(".bias") and name in self and not self._tensors[name].dense().any()
        )

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        with Progress(desc="Loading weights", total=sum(stored.size for stored in self._loaded())) as self._progress:
            yield
        self._progress = None

    def weight_bytes(self, dense_bytes: float) -> int:
        """The memory that the weights need, if each value that is not quantized takes so many bytes."""
        return int(sum(stored.count * dense_bytes if stored.dtype else stored.size for stored in self._loaded()))

    def stored_dtypes(self) -> list[torch.dtype]:
        """The types of the dense weights, whatever the config claims. The one with the most values comes first."""
        counts: Counter[torch.dtype] = Counter()
        for stored in self.weights.values():
            if stored.dtype in FLOATS:
                counts[torch.float32 if stored.dtype == torch.float64 else stored.dtype] += stored.count
        return [dtype for dtype, _ in counts.most_common()]

    def is_quantized(self) -> bool:
        return any(stored.dtype is None for stored in self.weights.values())

    def dtype(self) -> torch.dtype:
        """The type of most weights. Of a quantized model only the norms may be dense, so float32 does not count."""
        dtypes = self.stored_dtypes()
        if self.is_quantized():
            return next((dtype for dtype in dtypes if dtype.itemsize == 2), torch.bfloat16)
        # The kernels keep float32 matrices beside narrower ones, but neither 16-bit type can hold the other.
        return dtypes[0] if dtypes and not {torch.float16, torch.bfloat16} <= {*dtypes} else torch.float32

    def is_bidirectional(self) -> bool:
        """GPT-JT says that it reads its prompt both ways only by storing all-ones attention masks."""
        kinds = set()
        for name, stored in self._tensors.items():
            if _MASK.search(name) and len(stored.shape) == 4 and stored.shape[-1] > 1:
                mask = stored.dense().bool()
                kinds.add("prefix" if mask.all() else "causal" if mask.equal(torch.ones_like(mask).tril()) else name)
        if len(kinds) > 1 or kinds - {"prefix", "causal"}:
            raise StartupError(
                f"{self.name} stores attention masks that are neither all causal nor all bidirectional. "
                "To ignore them, give --attention causal or --attention prefix."
            )
        return kinds == {"prefix"}

    def _stored(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise StartupError(f"{self.name} lacks the weight {name}.")
        return self._tensors[name]

    @property
    def weights(self) -> dict[str, StoredTensor]:
        """The tensors that a load will read."""
        return {name: stored for name, stored in self._tensors.items() if not self._ignored.search(name)}

    def _loaded(self) -> list[StoredTensor]:
        return [*self.weights.values(), *(self._tensors[name] for name in self.drafting)]

    def _ignore_prediction_layers(self) -> None:
        """Layers that predict further tokens, for speculative decoding, are numbered on from the model's own."""
        text = self.config.get_text_config()
        for extra in range(getattr(text, "num_nextn_predict_layers", 0) or 0):
            self.ignore(rf"\blayers\.{text.num_hidden_layers + extra}\.")


def _check_quantized(weight: QuantizedWeight, shape: tuple[int, ...]) -> None:
    """The kernels trust these shapes."""
    groups = (*shape[:-1], -(-shape[-1] // weight.group))
    if weight.codes.shape != shape or weight.codes.dtype != torch.uint8:
        raise ValueError(f"its values have the shape {tuple(weight.shape)}, and should have {shape}")
    for part in (weight.scales, weight.offsets):
        if part is not None and part.shape != groups:
            raise ValueError(f"its scales have the shape {tuple(part.shape)}, and should have {groups}")
        if part is not None:
            check_finite(part)
