"""The command line. Nothing heavy is imported until a command runs."""

import argparse
import logging
import os
import re
import sys
from importlib.metadata import version
from itertools import takewhile
from typing import Any, NoReturn

from tokenloom.cli import batch, bench, check, generate, peers, selftest
from tokenloom.cli.settings import add_settings, read_catalog, read_settings
from tokenloom.config import EngineConfig, ServerConfig
from tokenloom.errors import TokenloomError


class _Parser(argparse.ArgumentParser):
    def flags(self) -> set[str]:
        """argparse tells them only through its help."""
        return set(re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", self.format_help(), re.MULTILINE))

    def error(self, message: str) -> NoReturn:
        """Without the usage, whose forty flags would bury the message."""
        self.exit(2, f"tokenloom: {message.rstrip('.')}. See '{self.prog} --help'.\n")


class _CommandParser(_Parser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """argparse would leave unknown flags to the top parser, whose help does not list the command's."""
        ours, command = self.flags(), self.prog.split()[-1]
        given = [each.partition("=")[0] for each in takewhile("--".__ne__, args) if each.startswith("-")]
        advice = {flag: peers.advice(flag, ours, command) for flag in given if flag not in ours}
        # A peer's flag cannot wait for the parse, in which -hf is -h and the value of -c is MODEL.
        if any(advice.values()):
            self._refuse(advice)
        namespace, left = super().parse_known_args(args, namespace)
        if unknown := [flag for each in left if (flag := each.partition("=")[0]) in advice]:
            self._refuse(dict.fromkeys(unknown))
        if hasattr(namespace, "models") and not any(each.startswith("-") for each in left):
            namespace.models, left = [*namespace.models, *left], []  # argparse takes only those before the first flag
        if left:
            self.error(f"unrecognized arguments: {' '.join(left)}")
        return namespace, left

    def _refuse(self, advice: dict[str, str | None]) -> NoReturn:
        """By the flags' names alone, since a value may be a secret."""
        ours = self.flags()
        self.error("; ".join(f"{flag}: {text or peers.guess(flag, ours)}" for flag, text in advice.items()))


def _serve(arguments: argparse.Namespace) -> None:
    server = read_settings(ServerConfig, arguments)
    catalog = read_catalog(arguments, server)
    from tokenloom.server.launch import launch
    from tokenloom.server.logs import configure_logging

    configure_logging(server.log_format)
    launch(server, catalog.offers, catalog.examine)


def _parser() -> _Parser:
    parser = _Parser(prog="tokenloom", description="An inference server for language models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tokenloom {version('tokenloom')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_CommandParser)

    def command(name: str, operand: str, about: str) -> argparse.ArgumentParser:
        # A shortened flag that works today would break when another flag joins it.
        usage = f"tokenloom {name} [options] {operand}"
        return commands.add_parser(
            name, help=about, description=f"{about[0].upper()}{about[1:]}.", usage=usage, allow_abbrev=False
        )

    serve = command("serve", "[MODEL ...]", "serve one model or several over HTTP")
    serve.epilog = "Each flag is also a variable: --max-running is TOKENLOOM_MAX_RUNNING."
    add_settings(serve.add_argument_group("the server"), ServerConfig)
    add_settings(serve.add_argument_group("the model"), EngineConfig, positional="model")
    serve.set_defaults(run=_serve)
    check.configure(command("check", "[MODEL]", "say whether a model will run here, without downloading its weights"))
    generate.configure(command("generate", "[PROMPT]", "stream one answer to the terminal, with no server"))
    batch.configure(command("batch", "[MODEL ...]", "answer a file of OpenAI's batch requests, with no server"))
    bench.configure(command("bench", "", "load a running OpenAI-compatible server, and print throughput and latency"))
    selftest.configure(command("selftest", "", "test the kernels and a server on this machine, and write a report"))
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _parser()
    if instead := peers.COMMANDS.get(words[0]):
        parser.error(f"there is no command {words[0]}; use 'tokenloom {instead}'")
    if words[0].startswith("-") and words[0] not in parser.flags():
        parser.error("a command comes before its flags, as in 'tokenloom serve MODEL --port 8000'")
    return parser.parse_args(words)


def main() -> int:
    logging.basicConfig(format="%(message)s")
    try:
        arguments = _parse(sys.argv[1:] or ["--help"])
        arguments.run(arguments)
        sys.stdout.flush()
    except (TokenloomError, MemoryError) as error:
        problem = "Out of memory." if isinstance(error, MemoryError) else " ".join(str(error).splitlines())
        print(f"tokenloom: {problem}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has all it wants, as `head` does. Python would fail again in flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
