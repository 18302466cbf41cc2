"""Is a schema as good as asking well? Models extract the fields of short records, through OpenAI's SDK.

Every other record goes in the strict form that the SDK's `parse()` sends, and the rest as pydantic writes the schema,
with optional properties. Exits 1 if the default falls more than one field in thirty behind the best other way.
Other flags go to the server.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai

from benchmarks.harness.comparison import heading, row
from benchmarks.quality.records import TASKS
from tokenloom.cli.served import served

MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-4.0-350m"]
RECORDS = [(instruction, text, right) for instruction, texts in TASKS.items() for text, right in texts.items()]


def function_of(kind, strict):
    if strict:
        return dict(openai.pydantic_function_tool(kind)["function"])
    return {"name": kind.__name__, "parameters": kind.model_json_schema()}


def messages_of(system, user):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def by_default(system, user, function):
    described = {"name": function["name"], "schema": function["parameters"], "strict": function.get("strict", False)}
    return {"messages": messages_of(system, user), "response_format": {"type": "json_schema", "json_schema": described}}


def unseen(system, user, function):
    return by_default(system, user, function) | {"extra_body": {"schema_in_prompt": False}}


def pasted(text, function):
    return f"{text}\n\nAnswer with JSON that fits this schema:\n{json.dumps(function['parameters'])}"


def forced_call(system, user, function):
    return {
        "messages": messages_of(system, user),
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": function["name"]}},
    }


WAYS = {
    "default": by_default,
    "pasted after the instruction": lambda system, user, function: unseen(pasted(system, function), user, function),
    "pasted after the text": lambda system, user, function: unseen(system, pasted(user, function), function),
    "a forced call": forced_call,
    "`schema_in_prompt: false`": unseen,
}


def leaves(value, path=()):
    """Each field by its path. The case of a word is not held against an answer."""
    if isinstance(value, dict):
        return {at: leaf for key, item in value.items() for at, leaf in leaves(item, (*path, key)).items()}
    if isinstance(value, list):
        return {path: sorted(str(item).casefold() for item in value)}
    return {path: value.strip().casefold() if isinstance(value, str) else value}


def fields_right(answer, right):
    """A field that is left out counts as null. An answer that was cut off has none."""
    try:
        given = leaves(json.loads(answer))
    except ValueError:
        return 0
    return sum(given.get(path) == value for path, value in leaves(right.model_dump()).items())


def answer_of(client, model, way, index):
    system, user, right = RECORDS[index]
    body = way(system, user, function_of(type(right), strict=index % 2 == 0))
    message = client.chat.completions.create(model=model, temperature=0, max_tokens=150, **body).choices[0].message
    return message.tool_calls[0].function.arguments if message.tool_calls else message.content or ""


def score(client, model, way, show=False):
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(partial(answer_of, client, model, way), range(len(RECORDS))))
    scores = [fields_right(answer, right) for answer, (*_, right) in zip(answers, RECORDS, strict=True)]
    for answer, count, (_, text, right) in zip(answers, scores, RECORDS, strict=True):
        if show and count < len(leaves(right.model_dump())):
            print(f"{text!r}: {answer!r}", file=sys.stderr)
    return sum(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--show", action="store_true", help="print each answer that has a wrong field")
    arguments, flags = parser.parse_known_args()
    total, missed = sum(len(leaves(right.model_dump())) for *_, right in RECORDS), False
    heading(f"fields right, of {total}", *WAYS)
    for model in arguments.models:
        with served(model, ["--cache-tokens", "16384", *flags]) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
            scores = {name: score(client, model, way, arguments.show) for name, way in WAYS.items()}
        row(model, *map(str, scores.values()))
        missed |= max(scores.values()) - scores["default"] > total / 30
    sys.exit(missed)


if __name__ == "__main__":
    main()
