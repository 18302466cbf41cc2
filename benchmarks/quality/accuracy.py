"""How far narrow weights move the next-token distribution from transformers' in float32, on real text."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness.comparison import heading, row
from benchmarks.harness.workloads import PROSE
from tokenloom.config import EngineConfig
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.step import BLOCK, Chunk
from tokenloom.models.loading import load_model

WINDOW = 512
Logits = Callable[[list[int]], torch.Tensor]


def theirs(model: str, dtype: torch.dtype) -> Logits:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    return lambda window: network(torch.tensor([window])).logits[0].float()


def ours(name: str, quantize: str | None = None, kv_dtype: str = "auto") -> Logits:
    config = EngineConfig(model=name, device="cpu", dtype="bfloat16", quantize=quantize, kv_dtype=kv_dtype)
    model = load_model(config).model
    model.allocate(CacheSize(WINDOW // BLOCK, WINDOW // BLOCK))
    blocks = range(WINDOW // BLOCK)
    return lambda window: torch.tensor(model.extend([Chunk(0, window, 0, WINDOW, blocks, outputs=WINDOW)]))


@torch.inference_mode()
def accuracy(arguments: argparse.Namespace) -> None:
    """GGUF files of the same model show llama.cpp's quantizers. They run on our kernels, which keep their values."""
    model = arguments.model
    tokens = AutoTokenizer.from_pretrained(model).encode(PROSE)
    windows = [tokens[start : start + WINDOW] for start in range(0, len(tokens) - WINDOW, WINDOW)]
    exact = [logits.log_softmax(-1) for logits in map(theirs(model, torch.float32), windows)]
    loaders = {
        "transformers, bfloat16": partial(theirs, model, torch.bfloat16),
        **{f"tokenloom, {kind or 'bfloat16'}": partial(ours, model, kind) for kind in (None, "int8", "int4")},
        "tokenloom, bfloat16, --kv-dtype int8": partial(ours, model, kv_dtype="int8"),
        **{Path(file).name: partial(ours, file) for file in arguments.gguf},
    }
    heading(f"over {WINDOW * len(windows):,} tokens", "mean KL", "same top token")
    for name, load in loaders.items():
        divergences, agreements = [], []
        for logits, truth in zip(map(load(), windows), exact, strict=True):
            guess = logits.log_softmax(-1)
            divergences.append((truth.exp() * (truth - guess)).sum(-1).mean().item())
            agreements.append((truth.argmax(-1) == guess.argmax(-1)).float().mean().item())
        row(name, f"{statistics.mean(divergences):.5f}", f"{statistics.mean(agreements):.1%}")
