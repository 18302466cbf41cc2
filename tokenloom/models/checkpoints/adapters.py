"""LoRA adapters, as PEFT saves them."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import LowRank
from tokenloom.models.checkpoints.pretrained import TensorFiles
from tokenloom.models.checkpoints.source import Source
from tokenloom.models.checkpoints.stored import StoredTensor, reading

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
    "target_parameters": "adapted experts or other bare parameters",
    "trainable_token_indices": "trainable tokens",
}
# The other initializations, such as PiSSA's, change the base weights each time that PEFT loads the adapter.
_PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_ROOTS = re.compile(r"^((base_model|model|language_model|transformer|gpt_neox)\.)+")
_TABLES, _HEAD = ("embed_tokens.weight", "wte.weight", "embed_in.weight"), "lm_head.weight"
_RENAMED = {"block_sparse_moe": "mlp", "embed_out": "lm_head"}


def common_name(name: str) -> str:
    """One spelling for a tensor's names in a file and in memory, which differ between versions of transformers."""
    return ".".join(_RENAMED.get(part, part) for part in _ROOTS.sub("", name).split("."))


class Adapter:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.name
        path = source.file(CONFIG) and (source.file("adapter_model.safetensors") or source.file("adapter_model.bin"))
        if not path:
            raise StartupError(f"{self.name} is no PEFT adapter: it needs {CONFIG} and adapter_model.safetensors.")
        self.config = source.json(CONFIG)
        self._refuse_variants()
        self.saved: dict[str, StoredTensor] = {}  # whole tensors, such as those of modules_to_save, by common name
        self.modules: dict[str, str] = {}  # from a weight's common name to PEFT's name for its module
        self._factors: dict[tuple[str, str], StoredTensor] = {}
        self._tables: set[str] = set()
        for name, stored in TensorFiles().index(path).items():
            if factor := _FACTOR.fullmatch(name.removeprefix("base_model.model.")):
                module = factor[1]
                self.modules[common_name(f"{module}.weight")] = module
                self._factors[module, factor[3]] = stored
                if factor[2]:
                    self._tables.add(module)
            else:
                self.saved[common_name(name.replace(".base_layer.", "."))] = stored
        if routed := [module for module in self.modules.values() if re.search(r"\.experts\b", module)]:
            raise StartupError(f"The adapter {self.name} changes {routed[0]}. Adapters on experts are not supported.")
        if not self.modules:
            raise StartupError(f"{path.name} of {self.name} holds no LoRA weights.")

    def base(self) -> tuple[str, str | None]:
        """The name and revision of the model that it was trained on."""
        if not (name := self.config.get("base_model_name_or_path")):
            raise StartupError(f"{CONFIG} of {self.name} names no base model. Serve the base with --lora NAME=PATH.")
        return name, self.config.get("revision")

    def low_rank(self, name: str) -> LowRank | None:
        """What it adds to the weight of this name, if anything."""
        if (module := self.modules.get(common_name(name))) is None:
            return None
        with reading(f"{module} of the adapter {self.name}"):
            if not all((module, factor) in self._factors for factor in "AB"):
                raise ValueError("it needs both lora_A and lora_B")
            a, b = (self._factors[module, factor].dense().float().clone() for factor in "AB")
            rank, alpha = (
                self._setting("r", "rank_pattern", module),
                self._setting("lora_alpha", "alpha_pattern", module),
            )
            if a.ndim != 2 or b.ndim != 2 or not len(a) == b.shape[1] == rank:
                raise ValueError(f"its shapes are {tuple(a.shape)} and {tuple(b.shape)}, and {CONFIG} says rank {rank}")
            if not (a.isfinite().all() and b.isfinite().all()):
                raise ValueError("it holds values that are not finite")
            if module in self._tables:
                a, b = b.T.contiguous(), a.T.contiguous()  # a table has a row for each token, and PEFT a column
            return LowRank(a, b * (alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)))

    def replace_saved(self, tensors: dict[str, StoredTensor], config: Any, alone: bool) -> None:
        """Put the whole tensors that it trained in place of the base's.

        PEFT also saves tables that it did not train. Those equal the base's, and are no obstacle to sharing the base.
        """
        names = {common_name(name): name for name in tensors} if self.saved else {}
        table = next((names[name] for name in _TABLES if name in names), None)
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
                copied = table.split(".")[-2] in (self.config.get("modules_to_save") or ())
                changed[_HEAD] = (
                    tensors[table] if copied and not self.config.get("ensure_weight_tying") else changed[table]
                )
            text.vocab_size = changed.get(table, tensors[table]).shape[0]
            config.tie_word_embeddings = text.tie_word_embeddings = False
        tensors |= changed

    def _setting(self, option: str, patterns: str, module: str) -> Any:
        rules = (self.config.get(patterns) or {}).items()
        matching = (value for pattern, value in rules if re.fullmatch(rf"(.*\.)?({pattern})", module))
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
