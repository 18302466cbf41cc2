"""The command line. Nothing heavy is imported until a command runs."""

import argparse
import logging
import sys

from tokenloom.cli.settings import add_settings, read_settings
from tokenloom.config import EngineConfig, ServerConfig
from tokenloom.errors import TokenloomError

logger = logging.getLogger("tokenloom")


def _serve(arguments: argparse.Namespace) -> None:
    engine, server = read_settings(EngineConfig, arguments), read_settings(ServerConfig, arguments)
    logger.info("Loading %s", engine.model)
    from tokenloom.engine.runtime import Runtime
    from tokenloom.server.run import run_server

    run_server(server, lambda: Runtime(engine))


def main() -> int:
    parser = argparse.ArgumentParser(prog="tokenloom", description="An inference server for language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve = commands.add_parser(
        "serve", help="serve a model over HTTP", epilog="Each flag is also a TOKENLOOM_* variable."
    )
    add_settings(serve, ServerConfig)
    add_settings(serve, EngineConfig, positional="model")
    serve.set_defaults(run=_serve)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    try:
        arguments.run(arguments)
    except TokenloomError as error:
        print(f"tokenloom: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
