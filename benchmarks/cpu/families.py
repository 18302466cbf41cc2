"""Speed and memory of the newer families: Granite beside a Llama of its size, a hybrid, and sliding windows."""

import argparse
import random
from pathlib import Path

from transformers import AutoConfig

from benchmarks.cpu.laptop import eight_answers
from benchmarks.cpu.limit_share import random_checkpoint, share_of_limit
from benchmarks.harness import contenders
from benchmarks.harness.comparison import compare, heading, row
from benchmarks.harness.workloads import completion, filler, send

# The shapes of Qwen3.5-0.8B and Gemma 3 1B.
HYBRID = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
WINDOWED = {
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
    "max_position_embeddings": 32768,
}


def granite(arguments: argparse.Namespace) -> None:
    """granite-4.0-350m beside SmolLM2-360M."""
    with (
        contenders.tokenloom("ibm-granite/granite-4.0-350m", "--no-speculation") as newer,
        contenders.tokenloom("HuggingFaceTB/SmolLM2-360M-Instruct", "--no-speculation") as older,
    ):
        heading("tokens/s", "SmolLM2-360M", "granite-4.0-350m", "Granite takes")
        compare("eight answers", [older, newer], eight_answers, 3 * arguments.rounds)


def hybrid(arguments: argparse.Namespace) -> None:
    """The share of the machine's limit for random weights in the shape of Qwen3.5-0.8B."""
    with random_checkpoint(AutoConfig.for_model("qwen3_5_text", **HYBRID)) as folder:
        share_of_limit(folder, arguments.rounds)


def memory(arguments: argparse.Namespace) -> None:
    """The peak while loading, and what 8,000 positions add, for random weights in the shape of Gemma 3 1B."""
    tiny = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16, "vocab_size": 49152}
    with (
        random_checkpoint(AutoConfig.for_model("gemma3_text", **WINDOWED | tiny)) as folder,
        contenders.tokenloom(folder) as server,
    ):
        runtime = server.peak_bytes()
    config = AutoConfig.for_model("gemma3_text", **WINDOWED)
    # The prefix cache would keep the blocks behind the window for as long as nothing else wants them.
    with random_checkpoint(config) as folder, contenders.tokenloom(folder, "--no-prefix-cache") as server:
        weights = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        peak, before = server.peak_bytes(), server.resident_bytes()
        with server.turn() as url:
            send(url, [completion(filler(random.Random(0), 8000), 1)])
        grown = server.resident_bytes() - before
    position = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2
    heading("MB", "measured", "against", "ratio")
    row("peak while loading less the runtime, against the weights", *_beside(peak - runtime, weights))
    row(
        "growth at 8,000 positions, against a cache of them all",
        *_beside(grown, 8000 * position),
    )


def _beside(measured: int, other: int) -> tuple[float, ...]:
    return measured / 1e6, other / 1e6, measured / other
