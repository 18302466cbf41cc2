"""Any other network, run by its own forward pass, one sequence at a time.

Packing sequences together silently gives wrong logits for some families, and lets neighbours interfere in others.
"""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom.kernels.cache import CacheLayout, CacheSize, LayerCache
from tokenloom.kernels.ops import AnyKernels
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.kernels.step import Chunk
from tokenloom.kernels.weights import LowRank
from tokenloom.models.model import Task

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # by transformers' version and family


class Fallback:
    """Serves a transformers model with a cache for each sequence, or any module from ids to logits with none."""

    paged = False
    bidirectional = False
    task: Task = "generate"
    rotary_switch: int | None = None
    sparsity = 1

    def __init__(
        self,
        network: nn.Module,
        kernels: ReferenceKernels,
        context: int,
        adapters: Mapping[nn.Module, Mapping[int, LowRank]] | None = None,
    ) -> None:
        self.network = network
        self.kernels: AnyKernels = kernels
        self._device, self._dtype = kernels.device, kernels.dtype
        self.context = context
        self._adapter = 0  # that of the sequence being run
        for module, terms in (adapters or {}).items():
            placed = {n: LowRank(term.a.to(kernels.device), term.b.to(kernels.device)) for n, term in terms.items()}
            module.register_forward_hook(partial(self._adapt, placed))
        self._caches: dict[int, tuple[Any, int]] = {}  # each with the count of positions in it
        config = getattr(network, "config", None)
        config = config.get_text_config() if config and hasattr(config, "get_text_config") else None
        self._arguments = set(inspect.signature(network.forward).parameters) if config else set()
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self._arguments), None)
        self._growing = [m for m in network.modules() if _scales_with_length(m)]
        # Past this length LongRoPE changes its frequencies for every position, so cached keys go out of date.
        rotary = getattr(config, "rope_parameters", None) or {}
        self._switch = rotary["original_max_position_embeddings"] if rotary.get("rope_type") == "longrope" else context
        sizes = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
        self.token_bytes = max(1, 2 * sizes * kernels.dtype.itemsize)
        self.cache_layout = CacheLayout(token_bytes=self.token_bytes)
        with torch.inference_mode():
            self.width = self._call([0], None, 1)[0].shape[-1]
            self.chunkable = not self._growing and self._cache_takes_runs()

    def _adapt(self, terms: Mapping[int, LowRank], module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if (term := terms.get(self._adapter)) is None:
            return output
        if isinstance(module, nn.Embedding):
            added = term.b[inputs[0]] @ term.a * getattr(module, "embed_scale", 1.0)
        else:
            added = inputs[0].float() @ term.a.T @ term.b.T
        return (output + added).to(output.dtype)

    def _cache_takes_runs(self) -> bool:
        """Some networks, such as Mamba, are right only for a whole prompt and then one token at a time."""
        head, run = [1, 2, 3], [4, 5, 6]
        if self.context < 6 or self.width < 7 or (cache := self._call(head, None, 1)[1]) is None:
            return False
        singly = torch.cat([self._call([token], cache, 1)[0] for token in run])
        try:
            together = self._call(run, self._call(head, None, 1)[1], len(run))[0]
        except Exception:
            return False
        tolerance = max(1e-4, 4 * torch.finfo(self._dtype).eps)
        return bool((together - singly).norm() <= tolerance * singly.norm())

    def cache_room(self, rows: int, outputs: int) -> int:
        return self.kernels.cache_room(lambda: torch.zeros(1, self.width, device=self._device))

    def allocate(self, size: CacheSize) -> Sequence[LayerCache]:
        """Caches grow with their sequences; the blocks only keep count."""
        return ()

    @torch.inference_mode()
    def extend(self, chunks: Sequence[Chunk]) -> Tensor:
        return torch.cat([self._extend(chunk) for chunk in chunks])

    def release(self, sequence: int) -> None:
        self._caches.pop(sequence, None)

    def _extend(self, chunk: Chunk) -> Tensor:
        assert not chunk.spans, "a network's own forward pass reads only text"
        self._adapter = chunk.adapter
        cache, start = self._caches.pop(chunk.sequence, (None, 0))
        if cache is None or start != chunk.start or start <= self._switch < chunk.stop:
            cache, start = None, 0
        runs = [chunk.tokens[start : chunk.stop]]
        if cache is not None and not self.chunkable:
            runs = [[token] for token in runs[0]]
        rows = []
        for run in runs:
            logits, cache = self._call(run, cache, max(1, chunk.outputs))
            rows.append(logits)
        self._caches[chunk.sequence] = (cache, chunk.stop)
        logits = torch.cat(rows)
        return logits[len(logits) - chunk.outputs :]

    def _call(self, tokens: list[int], cache: Any, keep: int) -> tuple[Tensor, Any]:
        for module in self._growing:
            # It would keep the frequencies of the longest sequence so far, whoever sent that.
            module.max_seq_len_cached = module.original_max_seq_len
            if hasattr(module, "original_inv_freq"):
                module.inv_freq = module.original_inv_freq.clone()  # type: ignore[operator]
        options: dict[str, Any] = {self._cache_argument: cache, "use_cache": True} if self._cache_argument else {}
        if "logits_to_keep" in self._arguments:
            options["logits_to_keep"] = keep
        output = self.network(torch.tensor([tokens], device=self._device), **options)
        cache = getattr(output, self._cache_argument, None) if self._cache_argument else None
        return getattr(output, "logits", output)[0, -keep:].float(), cache


class HiddenStates(nn.Module):
    """A transformers model as the fallback takes it: from ids to a row for each position, or one row of scores."""

    def __init__(self, network: Any, type_stride: int) -> None:
        super().__init__()
        self.network = network
        self.type_stride = type_stride

    def forward(self, tokens: Tensor) -> Tensor:
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self.type_stride:
            inputs |= {"input_ids": tokens % self.type_stride, "token_type_ids": tokens // self.type_stride}
        output = self.network(**inputs)
        rows: Tensor = output.last_hidden_state if "last_hidden_state" in output else output.logits[:, None]
        return rows


def _scales_with_length(module: nn.Module) -> bool:
    kind = str(getattr(module, "rope_type", ""))
    return hasattr(module, "original_max_seq_len") and ("dynamic" in kind or "longrope" in kind)
