"""`tokenloom selftest`: whether this installation computes rightly on this machine, repeats itself, and how fast."""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from tokenloom.cli.settings import add_settings, read_settings
from tokenloom.config import EngineConfig


@dataclass(frozen=True)
class Part:
    about: str
    parallel: bool = False  # it times nothing, so its checks may run side by side


SECONDS = 465  # which leaves time to stop within eight minutes
SETTINGS = ("device", "kernels", "threads")
PARTS = {
    "kernels": Part("each operation against the torch reference", parallel=True),
    "server": Part("small servers against transformers, and the same bits under load", parallel=True),
    "speed": Part("the share of the machine's bandwidth and arithmetic that a server gets"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs no network and no model. The exit code is 1 unless every check ran and none failed."
    add_options(parser, PARTS, "tokenloom-selftest.md")
    limit = "stop after this long (default: %(default)s)"
    parser.add_argument("--seconds", type=seconds, default=SECONDS, metavar="N", help=limit)
    add_settings(parser, EngineConfig, only=SETTINGS)
    parser.set_defaults(run=run)


def add_options(parser: argparse.ArgumentParser, parts: dict[str, Part], output: str) -> None:
    listed = "; ".join(f"{name}: {part.about}" for name, part in parts.items())
    parser.add_argument("--only", action="append", choices=parts, help=f"run this part alone; repeatable ({listed})")
    parser.add_argument("--output", type=Path, default=output, metavar="FILE", help=f"the report (default: {output})")
    parser.add_argument("--json", action="store_true", help="also print the findings as JSON")


def seconds(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 10**6):
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to 1,000,000, not {text!r}.")
    return int(text)


def run(arguments: argparse.Namespace) -> None:
    given = read_settings(EngineConfig, arguments)
    config = EngineConfig(**{name: getattr(given, name) for name in SETTINGS})
    run_parts("tokenloom selftest", f"{__package__}.parts", PARTS, config, arguments.seconds, arguments)


def run_parts(
    title: str, module: str, parts: dict[str, Part], config: EngineConfig, limit: float, arguments: argparse.Namespace
) -> None:
    """Run the checks that `python -m module` offers, as the options of `add_options` ask."""
    from tokenloom.cli.selftest.report import Report
    from tokenloom.cli.selftest.supervisor import supervise

    chosen = {name: part for name, part in parts.items() if name in (arguments.only or parts)}
    report = Report(title, arguments.output)
    supervise(module, chosen, config, limit, report)
    report.finish()
    if arguments.json:
        findings = {part: [asdict(each) for each in found] for part, found in report.parts.items()}
        print(json.dumps({"passed": report.passed, "machine": report.machine, "parts": findings}))
    report.announce()
