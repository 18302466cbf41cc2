"""`tokenloom batch`: a file of requests to a file of results, with no server."""

import argparse
import sys
from contextlib import closing
from pathlib import Path

from tokenloom.cli.batch.files import InputFile, OutputFile
from tokenloom.cli.batch.origin import origin_of, other_names, refuse_mixing
from tokenloom.cli.settings import add_settings, read_settings
from tokenloom.config import EngineConfig, ServerConfig


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.epilog = "Run the same command again, and it goes on where it stopped."
    parser.add_argument("-i", "--input", type=Path, required=True, help="requests in OpenAI's batch format, one a line")
    parser.add_argument("-o", "--output", type=Path, required=True, help="where each result is added as it finishes")
    add_settings(parser, ServerConfig, only=("served_model_name", "step_timeout", "ignore_field"))
    model = parser.add_argument_group("the model (each flag is also a TOKENLOOM_* variable)")
    add_settings(model, EngineConfig, positional="model")


def run(arguments: argparse.Namespace) -> None:
    engine, given = read_settings(EngineConfig, arguments), read_settings(ServerConfig, arguments)
    # A server's keys and limits may be in the environment too. They guard a port, and here there is none.
    server = ServerConfig(
        served_model_name=given.served_model_name,
        step_timeout=given.step_timeout,
        ignore_field=given.ignore_field,
        request_timeout=10**6,
        max_body_bytes=2**30,
        max_picture_bytes=2**30,
    )
    source = InputFile(arguments.input)
    with closing(OutputFile(arguments.output, source)) as output:
        earlier = output.results
        if output.pending or other_names(output.names, engine, server):
            output.origin = origin_of(engine)
            refuse_mixing(output, output.origin, engine, server)
        output.mend()
        if output.pending:
            from tokenloom.cli.batch.answering import answer_all

            answer_all(engine, server, source, output)
    summary = f"{output.path}: {output.results - output.errors:,} answered, {output.errors:,} failed"
    print(f"{summary} ({earlier:,} from an earlier run)." if earlier else f"{summary}.", file=sys.stderr)
    if output.first_error:
        print(f"The first failure: {output.first_error!a:.400}", file=sys.stderr)
