"""`tokenloom batch`: a file of requests to a file of results, with no server."""

import argparse
import sys
from contextlib import closing
from pathlib import Path

from tokenloom.cli.batch.files import InputFile, OutputFile
from tokenloom.cli.settings import add_settings, read_catalog, read_settings
from tokenloom.config import EngineConfig, ServerConfig

_OF_THE_SERVER = ("served_model_name", "models_file", "models_dir", "max_loaded_models", "step_timeout", "ignore_field")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.epilog = "Run the same command again, and it goes on where it stopped."
    parser.add_argument("-i", "--input", type=Path, required=True, help="requests in OpenAI's batch format, one a line")
    parser.add_argument("-o", "--output", type=Path, required=True, help="where each result is added as it finishes")
    add_settings(parser, ServerConfig, only=_OF_THE_SERVER)
    model = parser.add_argument_group("the model (each flag is also a TOKENLOOM_* variable)")
    add_settings(model, EngineConfig, positional="model")


def run(arguments: argparse.Namespace) -> None:
    given = read_settings(ServerConfig, arguments)
    # A server's keys and limits may be in the environment too. They guard a port, and here there is none.
    own = {name: getattr(given, name) for name in _OF_THE_SERVER}
    server = ServerConfig(**own, request_timeout=10**6, max_body_bytes=2**30, max_picture_bytes=2**30)
    catalog, source = read_catalog(arguments, server), InputFile(arguments.input)
    from tokenloom.cli.batch.origin import other_names

    with closing(OutputFile(arguments.output, source)) as output:
        earlier = output.results
        if output.pending or other_names(output.names, catalog.offers):
            from tokenloom.cli.batch.answering import answer_all

            answer_all(catalog, server, source, output)
        else:
            output.mend()
    summary = f"{output.path}: {output.results - output.errors:,} answered, {output.errors:,} failed"
    print(f"{summary} ({earlier:,} from an earlier run)." if earlier else f"{summary}.", file=sys.stderr)
    if output.first_error:
        print(f"The first failure: {output.first_error!a:.400}", file=sys.stderr)
