"""LoRA adapters, as PEFT saves them."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import LowRank
from tokenloom.models.checkpoints.pretrained import TensorFiles
from tokenloom.models.checkpoints.source import Source
from tokenloom.models.checkpoints.stored import FLOATS, StoredTensor, check_finite, reading

CONFIG = "adapter_config.json"

# Options that make an adapter more than a low-rank term on unchanged weights.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias of its own",
    "trainable_token_indices": "trainable tokens",
}
# The other initializations, such as PiSSA's, change the base weights each time that PEFT loads the adapter.
_PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_ROOTS = re.compile(r"^((base_model|model|language_model|text_model|transformer|gpt_neox)\.)+")
_TABLE = re.compile(r"(decoder\.)?(embed_tokens|wte|embed_in|word_embeddings)\.weight")
_HEAD = "lm_head.weight"
_WITH_HEAD = (None, "CAUSAL_LM")  # PEFT's task types. A tied head is in no file.
_RENAMED = {"block_sparse_moe": "mlp", "embed_out": "lm_head", "vision_embedder": "embed_vision"}
_RENAMED |= {"mm_input_projection_weight": "mm_input_projection.weight"}
_WRAPPERS = re.compile(r"(?<=\.router\.)layer\.|(?<=^vision_tower\.)vision_model\.|\bmultimodal_embedder\.")


def common_name(name: str) -> str:
    """One spelling for a tensor's names in a file and in memory, which differ between versions of transformers."""
    parts = _WRAPPERS.sub("", _ROOTS.sub("", name)).split(".")
    return ".".join(_RENAMED.get(part, part) for part in parts)


class Adapter:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.name
        path = source.file(CONFIG) and (source.file("adapter_model.safetensors") or source.file("adapter_model.bin"))
        if not path:
            raise StartupError(f"{self.name} is no PEFT adapter: it needs {CONFIG} and adapter_model.safetensors.")
        self.paths = [each for each in (path, source.file(CONFIG)) if each]
        self.config = source.json(CONFIG)
        self._refuse_variants()
        self.saved: dict[str, StoredTensor] = {}  # whole tensors, such as those of modules_to_save, by common name
        self._factors: dict[tuple[str, str], StoredTensor] = {}  # by PEFT's name for the module, and A or B
        self._tables: set[str] = set()
        for name, stored in TensorFiles().index(path).items():
            if factor := _FACTOR.fullmatch(name.removeprefix("base_model.model.")):
                if stored.dtype not in FLOATS:
                    raise StartupError(f"{name} of {path} is {stored.dtype}, and a LoRA factor must be floats.")
                self._factors[factor[1], factor[3]] = stored
                if factor[2]:
                    self._tables.add(factor[1])
            else:
                self.saved[common_name(name.replace(".base_layer.", "."))] = stored
        self.unapplied = {module for module, _ in self._factors}
        self._modules = {common_name(self._parameter(module)): module for module in self.unapplied}
        if not self._factors:
            raise StartupError(f"{path.name} of {self.name} holds no LoRA weights.")

    def base(self) -> tuple[str, str | None]:
        """The name and revision of the model that it was trained on."""
        if not (name := self.config.get("base_model_name_or_path")):
            raise StartupError(f"{CONFIG} of {self.name} names no base model. Serve the base with --lora NAME=PATH.")
        return name, self.config.get("revision")

    def low_rank(self, name: str, config: Any) -> LowRank | None:
        """What it adds to the weight of this name, if anything."""
        if module := self._modules.get(common_name(name)):
            return self._read(module)
        if not (expert := _EXPERT.fullmatch(name)):
            return None
        projection = _MIXTRAL_NAMES.get(expert[3], expert[3])
        stack = "down_proj" if projection == "down_proj" else "gate_up_proj"
        if (module := self._modules.get(common_name(f"{expert[1]}.{stack}"))) is None:
            return None
        count = getattr(config, "num_local_experts", None) or config.num_experts
        term = self._read(module, int(expert[2]), count)
        if projection == stack:
            return term
        halves = (term.b[0::2], term.b[1::2]) if config.model_type == "gpt_oss" else term.b.chunk(2)
        return LowRank(term.a, halves[projection == "up_proj"])

    def _read(self, module: str, expert: int = 0, experts: int = 1) -> LowRank:
        """For stacked experts, A has the rows of one expert after another, and in B their columns take turns."""
        self.unapplied.discard(module)
        with reading(f"{module} of the adapter {self.name}"):
            if not all((module, factor) in self._factors for factor in "AB"):
                raise ValueError("it needs both lora_A and lora_B")
            a, b = (self._factors[module, factor].dense() for factor in "AB")
            rank = self._setting("r", "rank_pattern", module)
            if a.ndim != 2 or b.ndim != 2 or not len(a) == b.shape[1] == rank * experts:
                raise ValueError(f"its shapes are {tuple(a.shape)} and {tuple(b.shape)}, and {CONFIG} says rank {rank}")
            a, b = a[expert * rank :][:rank], b[:, expert::experts]
            if module in self._tables:
                a, b = b.T, a.T  # a table has a row for each token, and PEFT has a column
            a, b = (each.to(torch.float32, copy=True, memory_format=torch.contiguous_format) for each in (a, b))
            check_finite(a)
            check_finite(b)
            alpha = self._setting("lora_alpha", "alpha_pattern", module)
            return LowRank(a, b * (alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)))

    def _parameter(self, module: str) -> str:
        """The weight that a module's factors change. PEFT wraps stacked experts once for each, gate_up_proj first."""
        if module.endswith(".experts.base_layer"):
            return module.removesuffix("base_layer") + "gate_up_proj"
        if module.endswith(".experts"):
            return f"{module}.{'down_proj' if self._is_target(f'{module}.down_proj') else 'gate_up_proj'}"
        return f"{module}.weight"

    def _is_target(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self.config.get("target_parameters") or ())

    def replace_saved(self, tensors: dict[str, StoredTensor], config: Any, alone: bool) -> None:
        """Put the whole tensors that it trained in place of the base's.

        PEFT also saves tables that it did not train. Those equal the base's, and are no obstacle to sharing the base.
        """
        listed = self.config.get("modules_to_save") or ()
        names = {common_name(name): name for name in tensors} if self.saved or listed else {}
        table = next((stored for name, stored in names.items() if _TABLE.fullmatch(name)), None)
        for module in listed:
            self._require_saved(module, [*names, _HEAD] if self.config.get("task_type") in _WITH_HEAD else [*names])
        changed = {}
        for saved, stored in self.saved.items():
            name = names.get(saved, saved)
            base = tensors.get(table if table and name == _HEAD and name not in tensors else name)
            if base is None:
                raise StartupError(f"The adapter {self.name} holds {saved}, which its base model has no place for.")
            if base.shape != stored.shape or not base.dense().float().equal(stored.dense().float()):
                changed[name] = stored
        if changed and not alone:
            raise StartupError(
                f"The adapter {self.name} replaces all of {min(changed)} (modules_to_save, trained biases or new "
                "tokens), so it cannot share its base. Serve it as the model, without --lora."
            )
        if table and changed.keys() & {table, names.get(_HEAD, _HEAD)}:
            text = config.get_text_config()
            if _HEAD not in names and _HEAD not in changed:
                # PEFT trains a copy of a module to save, so a tied head keeps the values that the table had.
                copied = table.split(".")[-2] in listed
                changed[_HEAD] = (
                    tensors[table] if copied and not self.config.get("ensure_weight_tying") else changed[table]
                )
            text.vocab_size = changed.get(table, tensors[table]).shape[0]
            config.tie_word_embeddings = text.tie_word_embeddings = False
        tensors |= changed

    def _require_saved(self, module: str, names: list[str]) -> None:
        """PEFT passes over a listed module that the base lacks, and saves every weight of the others."""
        inside = re.compile(rf"(^|\.){re.escape(common_name(module))}\.(.+\.)?weight$")
        if missing := [name for name in names if inside.search(name) and name not in self.saved]:
            raise StartupError(
                f"{CONFIG} of {self.name} lists {module} in modules_to_save, and its weights lack {missing[0]}."
            )

    def _setting(self, option: str, patterns: str, module: str) -> Any:
        key = self._parameter(module) if self._is_target(self._parameter(module)) else module
        rules = (self.config.get(patterns) or {}).items()
        matching = (value for pattern, value in rules if re.fullmatch(rf"(.*\.)?({pattern})", key))
        return next(matching, self.config.get(option, 8))

    def _refuse_variants(self) -> None:
        config = self.config
        found = [f"{meaning} ({option})" for option, meaning in _VARIANTS.items() if config.get(option)]
        if config.get("peft_type", "LORA") != "LORA":
            found.insert(0, f"peft_type {config['peft_type']}")
        if config.get("init_lora_weights") not in _PLAIN_INITIALIZATIONS:
            found.append(f"init_lora_weights {config['init_lora_weights']}, which changes the base weights,")
        if found:
            raise StartupError(
                f"The adapter {self.name} uses {found[0]} and only plain LoRA is supported. "
                "Merge it into its base with PEFT's merge_and_unload(), and serve that."
            )


def named_adapters(settings: Sequence[str]) -> dict[str, Adapter]:
    """Read the values of --lora."""
    adapters: dict[str, Adapter] = {}
    for setting in settings:
        name, _, path = (part.strip() for part in setting.partition("="))
        if not (name and path):
            raise StartupError(f"--lora must look like NAME=PATH, not {setting!r}.")
        if name in adapters:
            raise StartupError(f"--lora gives the name {name!r} twice.")
        adapters[name] = Adapter(Source(str(Path(path).expanduser())))
    return adapters
