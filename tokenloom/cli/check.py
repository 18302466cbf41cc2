"""`tokenloom check`: whether a model will run here, and how, from its metadata alone."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from tokenloom.cli.settings import add_settings, read_settings
from tokenloom.config import EngineConfig

if TYPE_CHECKING:
    from tokenloom.runtime.checking import Verdict

_DOES = {"generate": "generates text", "embed": "makes embeddings", "rerank": "reranks documents"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The model's flags and variables are those of serve. The exit code is 1 if it will not run."
    parser.add_argument("model", nargs="?", metavar="MODEL", help="whatever serve takes")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    others = tuple(name for name in EngineConfig.__dataclass_fields__ if name != "model")
    add_settings(parser.add_argument_group("the model"), EngineConfig, only=others)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config = read_settings(EngineConfig, arguments)
    from tokenloom.runtime.checking import check

    verdict = check(config)
    if arguments.json:
        print(json.dumps(asdict(verdict)))
        return
    sure = "will run" if verdict.backend == "decoder" else "may run, on the slower transformers fallback"
    print(f"{verdict.model} {sure}.")
    for name, text in _rows(verdict).items():
        print(f"  {name:<13}{text}")


def _rows(verdict: "Verdict") -> dict[str, str]:
    rows = {
        "task": _DOES[verdict.task] + ", and reads pictures" * verdict.pictures,
        "family": f"{verdict.family}, {_count(verdict.parameters)} parameters in {verdict.precision}",
        "kernels": f"{verdict.kernels}, on the {'GPU' if verdict.device == 'cuda' else 'CPU'}",
    }
    if verdict.fallback_reason:
        rows["fallback"] = f"the decoder does not implement {verdict.fallback_reason}"
    if verdict.task == "generate":
        known = verdict.chat_format or "plain, with no known way to write tool calls or reasoning"
        rows["chat format"] = known if verdict.chat_template else "none; for chats, give --chat-template"
    rows["context"] = f"{verdict.context_length:,} tokens"
    weights, cache, free = map(_size, (verdict.weight_bytes, verdict.cache_bytes, verdict.free_bytes))
    rows["memory"] = f"{weights} for the weights and {cache} for one full context, of {free} free"
    rows["download"] = _size(verdict.download_bytes) if verdict.download_bytes else "nothing more"
    return rows


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(1, round(count / 1e6))} MB"


def _count(count: int) -> str:
    return f"{count / 1e9:.1f} billion" if count >= 1e9 else f"{count / 1e6:.3g} million"
