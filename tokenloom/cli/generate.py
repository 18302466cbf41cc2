"""`tokenloom generate`: one answer, with no server."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenloom.cli.settings import add_settings, read_settings
from tokenloom.config import EngineConfig, flag
from tokenloom.errors import RequestError

# On a terminal, a model's text must not be able to move the cursor or set the clipboard.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def _read(path: str) -> str:
    """A file's text, or standard input's for "-", less what editors add: a BOM, CRs and last newlines."""
    try:
        with open(0 if path == "-" else path, encoding="utf-8-sig", closefd=path != "-") as file:
            return file.read().rstrip("\n")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path!r}: {error.strerror}.") from None
    except UnicodeDecodeError:
        name = "standard input" if path == "-" else repr(path)
        raise argparse.ArgumentTypeError(f"{name} is not UTF-8 text; save it as UTF-8.") from None


def _json(value: str, opening: str) -> Any:
    """The argument itself if it begins so, or else the file that it names."""
    try:
        return json.loads(value if value.lstrip().startswith(opening) else _read(value))
    except (json.JSONDecodeError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}.") from None


def _schema(value: str) -> Any:
    if not isinstance(schema := _json(value, "{"), dict | bool):
        raise argparse.ArgumentTypeError("must be a JSON object.")
    return schema


def _tools(value: str) -> Any:
    if not isinstance(tools := _json(value, "["), list):
        raise argparse.ArgumentTypeError("must be a JSON list.")
    return tools


def _bias(value: str) -> tuple[int, float]:
    try:
        token, bias = value.split("=")
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be ID=BIAS, as in 198=-5, not {value!r}.") from None


def _token(value: str) -> int | str:
    return int(value) if value.isdecimal() else value


def _option(kind: Any, metavar: str, about: str, action: str = "store") -> dict[str, Any]:
    return {"type": kind, "metavar": metavar, "help": about, "action": action}


_FIELDS: dict[str, dict[str, Any]] = {
    "max_length": _option(int, "N", "most new tokens (default: 100)"),
    "min_tokens": _option(int, "N", "no end before this many new tokens"),
    "stop": _option(str, "TEXT", "end before this text; repeat for several", "append"),
    "eos": _option(_token, "TOKEN", "an end token's id or text, in place of the model's; repeat for several", "append"),
    "do_sample": {"action": "store_true", "help": "sample; a temperature or a filter implies it (default: greedy)"},
    "temperature": _option(float, "T", "0 is greedy"),
    "top_k": _option(int, "K", "keep the best K tokens"),
    "top_p": _option(float, "P", "keep the best tokens that make up this much probability"),
    "min_p": _option(float, "P", "keep tokens at least this share as likely as the best"),
    "filter_thres": _option(float, "SHARE", "drop this share of the vocabulary, worst first"),
    "repetition_penalty": _option(float, "X", "as in transformers"),
    "presence_penalty": _option(float, "X", "as in OpenAI's API"),
    "frequency_penalty": _option(float, "X", "as in OpenAI's API"),
    "logit_bias": _option(_bias, "ID=BIAS", "add to a token's logit; repeat for several", "append"),
    "seed": _option(int, "N", "makes a sampled answer repeatable (default: random)"),
    "regex": _option(str, "PATTERN", "the new text matches this Python regular expression"),
    "json_schema": _option(_schema, "SCHEMA", "the new text is JSON that fits this schema, inline or in a file"),
    "json_whitespace": {"choices": ("model", "compact"), "help": "how that JSON is laid out (default: model)"},
    "choice": _option(str, "TEXT", "the new text is one of these; repeat for each", "append"),
    "grammar": _option(_read, "FILE", "the new text fits this Lark grammar"),
    "token_healing": {"action": "store_true", "help": "re-tokenize across the prompt's end"},
    "echo": {"action": "store_true", "help": "put the prompt before the new text"},
    "logprobs": {"action": "store_true", "help": "add each new token's log-probability; implies --json"},
    "include_stop_str_in_output": {"action": "store_true", "help": "keep the stop string that ends the answer"},
    "adapter": _option(str, "NAME", "answer with this one of the --lora adapters"),
}
# On by default, so each flag begins with --no-.
_SWITCHES = {
    "finish_match": "cut a constrained answer off at --max-length, and do not steer it to a match",
    "add_special_tokens": "do not put the tokenizer's start token before the prompt",
    "skip_special_tokens": "show special tokens in the answer",
}
_TURN_FIELDS: dict[str, dict[str, Any]] = {
    "tools": _option(_tools, "TOOLS", "a JSON list of tools in OpenAI's shape, inline or in a file"),
    "tool_choice": {"choices": ("auto", "required", "none"), "help": "whether to call one (default: auto)"},
    "reasoning_effort": _option(str, "EFFORT", "none, low, medium or high"),
    "thinking_token_budget": _option(int, "N", "most tokens of reasoning"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("prompt", nargs="?", metavar="PROMPT", help="the text to go on from (default: standard input)")
    source.add_argument("--file", help="read the prompt from this UTF-8 file")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    parser.add_argument("--system", metavar="TEXT", help="a system message; implies --chat")
    parser.add_argument(
        "--image", action="append", metavar="FILE", help="a picture or its URL; repeat for several; implies --chat"
    )
    parser.add_argument("--json", action="store_true", help="print the whole answer as /generate gives it")
    answer = parser.add_argument_group("the answer")
    for name, options in _FIELDS.items():
        answer.add_argument(flag(name), default=None, **options)
    answer.add_argument("--ignore-eos", action="store_true", help="have no end token")
    for name, about in _SWITCHES.items():
        answer.add_argument(flag(f"no_{name}"), dest=name, action="store_false", default=None, help=about)
    turn = parser.add_argument_group("tools and reasoning (each implies --chat, and has the answer printed in parts)")
    for name, options in _TURN_FIELDS.items():
        turn.add_argument(flag(name), default=None, **options)
    add_settings(parser.add_argument_group("the model (each flag is also a TOKENLOOM_* variable)"), EngineConfig)


def run(arguments: argparse.Namespace) -> None:
    try:
        _generate(arguments)
    except RequestError as error:
        raise error.renamed({name: flag(name) for name in (*_FIELDS, *_TURN_FIELDS)}) from None


def _generate(arguments: argparse.Namespace) -> None:
    from tokenloom.engine.request import Request

    config, fields = read_settings(EngineConfig, arguments), _fields(arguments)
    prompt: Any = _prompt(arguments)
    Request(prompt=prompt, **fields)  # what is wrong with any model is said before the wait for this one
    turn = _given(arguments, _TURN_FIELDS)
    if pictures := _pictures(arguments.image or [], config):
        prompt = [*pictures, {"type": "text", "text": prompt}]
    if arguments.chat or turn or pictures or arguments.system is not None:
        system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        prompt = [*system, {"role": "user", "content": prompt}]

    from tokenloom.library.model import Model
    from tokenloom.runtime.runtime import Runtime

    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    with Model(Runtime(config)) as model:
        if arguments.json or arguments.logprobs:
            print(json.dumps((model.chat if turn else model.generate)(prompt, **fields, **turn)))
            return
        for event in (model.stream_chat if turn else model.stream)(prompt, **fields, **turn):
            if stream := {"text": sys.stdout, "reasoning": sys.stderr}.get(event.get("type", "text")):
                print(event["text"].translate(_CONTROLS if stream.isatty() else {}), end="", file=stream, flush=True)
    calls = [json.dumps(call["function"]) for call in event.get("message", {}).get("tool_calls", ())]
    print("\n".join(["", *calls] if event["text"] else calls), flush=True)
    if sys.stderr.isatty():
        ending = "reached --max-length" if event["finish_reason"] == "length" else "stopped"
        tokens, seconds = event["usage"]["completion_tokens"], event["timing"]["total_ms"] / 1000
        print(f"[{tokens:,} tokens in {seconds:.2f} s, {ending}, seed {event['seed']}]", file=sys.stderr)


def _given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _fields(arguments: argparse.Namespace) -> dict[str, Any]:
    fields = _given(arguments, (*_FIELDS, *_SWITCHES))
    if "logit_bias" in fields:
        fields["logit_bias"] = dict(fields["logit_bias"])
    if arguments.ignore_eos and fields.setdefault("eos", []):
        raise RequestError("eos", "cannot be combined with --ignore-eos.")
    return fields


def _pictures(names: list[str], config: EngineConfig) -> list[Any]:
    """As parts of a message. They are opened now, so that a bad one is refused before the wait for the model."""
    from tokenloom.chat.pictures.sources import open_all

    values = (name if re.match("https?://|data:", name, re.I) else Path(name) for name in names)
    try:
        [message] = open_all([{"content": [{"type": "image", "image": value} for value in values]}], config.media_host)
    except RequestError as error:
        raise error.renamed({"messages": "--image"}) from None
    return list(message["content"])


def _prompt(arguments: argparse.Namespace) -> str:
    if arguments.prompt not in (None, "-"):
        return str(arguments.prompt)
    if arguments.prompt is None and arguments.file is None and os.isatty(0):
        raise RequestError("prompt", "give it as an argument, with --file, or on standard input.")
    try:
        text = _read(arguments.file or "-")
    except argparse.ArgumentTypeError as error:
        raise RequestError("prompt", str(error)) from None
    if not text:  # more likely a step before this one failed than that this was meant
        raise RequestError("prompt", "the input is empty. To start from nothing, give '' as the argument.")
    return text
