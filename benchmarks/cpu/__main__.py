"""Speed on a CPU, beside any peers. Servers take turns; each figure is the median of the rounds, as is each ratio."""

import argparse

from benchmarks.cpu.adapters import adapters
from benchmarks.cpu.draft_model import draft_model
from benchmarks.cpu.families import granite, hybrid, memory
from benchmarks.cpu.features import features
from benchmarks.cpu.laptop import FOUR_BITS, laptop
from benchmarks.cpu.limit_share import large, limit
from benchmarks.cpu.peers import peers
from benchmarks.cpu.session import session
from benchmarks.quality.accuracy import accuracy
from benchmarks.serving.agents import agents
from benchmarks.serving.fairness import fairness
from benchmarks.serving.host import host
from benchmarks.serving.neighbours import neighbours
from tokenloom.config import DEFAULT_MODEL

PARTS = (
    laptop,
    session,
    peers,
    limit,
    large,
    features,
    agents,
    accuracy,
    granite,
    hybrid,
    memory,
    adapters,
    draft_model,
    fairness,
    host,
    neighbours,
)


def main() -> None:
    parts = {part.__name__: part for part in PARTS}
    peer = {"nargs": "+", "action": "append", "default": [], "metavar": "WORD"}
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in parts if name != "session"]  # the default model's context is too short for it
    parser.add_argument("--only", nargs="+", choices=parts, default=usual)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", help="write the five workloads to this SVG file")
    parser.add_argument("--peer", **peer, help="NAME URL, and if it is not running, a COMMAND to start it")
    parser.add_argument("--laptop-peer", **peer, help="the same, for the laptop and session parts")
    parser.add_argument(
        "--laptop-models", nargs="+", default=[FOUR_BITS], help="what those two parts serve, each with any flags"
    )
    parser.add_argument("--gguf", nargs="+", default=[], help="quantized files of the model, for the accuracy part")
    arguments = parser.parse_args()
    if any(len(words) not in (2, 3) for words in arguments.peer + arguments.laptop_peer):
        parser.error("A peer is NAME URL [COMMAND], with the command in quotes.")
    for name in arguments.only:
        parts[name](arguments)


if __name__ == "__main__":
    main()
