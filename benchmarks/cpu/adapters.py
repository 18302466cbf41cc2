"""What it costs to mix four LoRA adapters of rank 16, on every projection, in one batch."""

import argparse
import json
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import contenders
from benchmarks.harness.comparison import heading, in_turns, row
from benchmarks.harness.workloads import Load, completion, filler, throughput

NAMES = ["first", "second", "third", "fourth"]
RANK = 16


def write_adapters(model: str, root: Path) -> None:
    """Small random weights, in PEFT's files."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    targets = {
        name: module.weight.shape
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not network.get_output_embeddings()
    }
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": list(targets)}
    for folder in (root / name for name in NAMES):
        tensors = {}
        for name, (outputs, inputs) in targets.items():
            tensors[f"base_model.model.{name}.lora_A.weight"] = 0.01 * torch.randn(RANK, inputs)
            tensors[f"base_model.model.{name}.lora_B.weight"] = 0.01 * torch.randn(outputs, RANK)
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": model}))


def batch(streams: int, adapted: bool, url: str, rng: random.Random) -> float:
    bodies = [completion(filler(rng, 32), 32) for _ in range(streams)]
    if adapted:
        bodies = [body | {"model": NAMES[index % len(NAMES)]} for index, body in enumerate(bodies)]
    return throughput(url, Load(streams, bodies))


def adapters(arguments: argparse.Namespace) -> None:
    """One server answers from its base model and from the adapters in turns."""
    with tempfile.TemporaryDirectory() as root:
        write_adapters(arguments.model, Path(root))
        flags = [word for name in NAMES for word in ("--lora", f"{name}={root}/{name}")]
        with contenders.tokenloom(arguments.model, "--no-speculation", *flags) as server:
            heading("tokens/s", "base", "four adapters", "more time")
            for streams in (4, 16):
                pairs = [
                    [
                        in_turns(f"{streams} {turn} {adapted}", [server], partial(batch, streams, adapted), 1)[0][0]
                        for adapted in (False, True)
                    ]
                    for turn in range(3 * arguments.rounds)
                ]
                costs = [base / adapted - 1 for base, adapted in pairs]
                spread = f"{statistics.median(costs):.0%} ({min(costs):.0%} to {max(costs):.0%})"
                row(f"{streams} streams", *map(statistics.median, zip(*pairs, strict=True)), spread)
