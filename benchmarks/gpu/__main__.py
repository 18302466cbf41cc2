"""Real servers of published shapes on a GPU, over HTTP, beside the card's measured limits: python -m benchmarks.gpu

It uses random weights and no network, and needs 40 GB on the card and 18 GB in the temporary folder.
Run `tokenloom selftest` first: it checks the answers, and leaves kernels compiled.
"""

import argparse
import sys

from benchmarks.gpu.plan import PLAN
from tokenloom.cli import selftest
from tokenloom.config import EngineConfig
from tokenloom.errors import TokenloomError

SECONDS = 580  # which leaves time to stop within ten minutes


def main() -> None:
    parts = {name: selftest.Part(each.about) for name, each in PLAN.items()}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    selftest.add_options(parser, parts, "tokenloom-benchmark.md")
    parser.add_argument(
        "--seconds", type=selftest.seconds, default=SECONDS, help="for each part (default: %(default)s)"
    )
    arguments = parser.parse_args()
    limit = arguments.seconds * len(set(arguments.only or parts))
    try:
        selftest.run_parts(parser.prog, "benchmarks.gpu.parts", parts, EngineConfig(device="cuda"), limit, arguments)
    except TokenloomError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
