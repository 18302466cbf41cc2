"""Does a constraint cost facts? Models copy the fields of short records into JSON: free, and under each constraint.

Exits 1 if a constraint costs more than one field in thirty. Other flags go to the server.
The records are invented and model-written.
"""

import argparse
import json
import sys

from benchmarks.comparison import heading, row
from benchmarks.served import served
from benchmarks.workloads import chat
from tokenloom.cli.load import first_model, send_all

MODELS = [
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-4.0-350m",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
]
RECORDS = {
    "Account of Bob: the balance is -7 USD.": {"name": "Bob", "balance": -7.0},
    "Marta Ruiz is 34 years old and lives in Seville.": {"name": "Marta Ruiz", "age": 34, "city": "Seville"},
    "Invoice 5821 from Norwood Paper comes to 219.50 euros.": {
        "invoice_number": 5821,
        "seller": "Norwood Paper",
        "total": 219.5,
    },
    "Flight QX410 leaves Oslo for Lisbon from gate 12.": {
        "flight": "QX410",
        "origin": "Oslo",
        "destination": "Lisbon",
        "gate": 12,
    },
    "The novel Salt Roads by Ines Okafor was published in 1998 and has 412 pages.": {
        "title": "Salt Roads",
        "author": "Ines Okafor",
        "year": 1998,
        "pages": 412,
    },
    "In Tromsø it is -12 degrees, with a humidity of 81 percent.": {
        "city": "Tromsø",
        "temperature": -12.0,
        "humidity": 81,
    },
    "Write to Priya Nair at priya.nair@example.org. She works for Helix Labs.": {
        "name": "Priya Nair",
        "email": "priya.nair@example.org",
        "company": "Helix Labs",
    },
    "The kettle costs 24.99 dollars. It is red, and it is in stock.": {
        "product": "kettle",
        "price": 24.99,
        "color": "red",
        "in_stock": True,
    },
    "Biscuit is a beagle who weighs 11.5 kg. He is not vaccinated.": {
        "name": "Biscuit",
        "breed": "beagle",
        "weight_kg": 11.5,
        "vaccinated": False,
    },
    "The server db-3 listens on port 5433 and runs Debian.": {"host": "db-3", "port": 5433, "system": "Debian"},
    "Kenji Mori booked room 207 for 3 nights.": {"guest": "Kenji Mori", "room": 207, "nights": 3},
    "The recipe for pancakes serves 4. Its ingredients are flour, milk and eggs.": {
        "dish": "pancakes",
        "servings": 4,
        "ingredients": ["flour", "milk", "eggs"],
    },
    "The Otters beat the Falcons in Leeds, before 8300 spectators.": {
        "winner": "Otters",
        "loser": "Falcons",
        "city": "Leeds",
        "spectators": 8300,
    },
    "For sale: a blue 2016 Volvo with 88000 km on the clock.": {
        "make": "Volvo",
        "year": 2016,
        "color": "blue",
        "kilometers": 88000,
    },
    "Ticket 77 is assigned to Zoë, and its priority is high.": {"ticket": 77, "assignee": "Zoë", "priority": "high"},
    "Omar Haddad speaks Arabic and French, and works as a nurse.": {
        "name": "Omar Haddad",
        "languages": ["Arabic", "French"],
        "job": "nurse",
    },
    "Parcel ZK-9042 weighs 2.4 kg and is on its way to Dublin.": {
        "parcel_id": "ZK-9042",
        "weight_kg": 2.4,
        "destination": "Dublin",
    },
    "Lena Fischer got a score of 92 in chemistry, so she passed.": {
        "student": "Lena Fischer",
        "score": 92,
        "subject": "chemistry",
        "passed": True,
    },
}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}


def schema_of(fields):
    properties = {
        key: {"type": TYPES[type(value)]} | ({"items": {"type": "string"}} if type(value) is list else {})
        for key, value in fields.items()
    }
    return {"type": "object", "properties": properties, "required": list(fields), "additionalProperties": False}


def with_schema(fields):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "record", "schema": schema_of(fields)}}}


MODES = {
    "free": lambda fields: {},
    "schema": with_schema,
    "json_object": lambda fields: {"response_format": {"type": "json_object"}},
    "schema, compact": lambda fields: with_schema(fields) | {"json_whitespace": "compact"},
}


def question(text, fields):
    *others, last = (f'"{key}" ({TYPES[type(value)]})' for key, value in fields.items())
    return f"{text} Answer only with JSON with the keys {', '.join(others)} and {last}."


def first_object(answer):
    """A free answer may stand in a code fence or among words, or lack its last brace. That is not held against it."""
    try:
        return json.JSONDecoder().raw_decode(answer + "}", answer.index("{"))[0]
    except ValueError:
        return {}


def plain(value):
    """Nor is the case of a word, or a number in quotes."""
    if isinstance(value, list):
        return list(map(plain, value))
    return str(value).strip().casefold().removesuffix(".0")


def right(answer, fields):
    given = first_object(answer)
    return sum(key in given and plain(given[key]) == plain(value) for key, value in fields.items())


def answers_of(url, mode):
    model = first_model(url)
    bodies = [chat(question(text, fields), 100, model=model, **mode(fields)) for text, fields in RECORDS.items()]
    replies = send_all(url, bodies, len(bodies))[1]
    for reply in replies:
        if reply.error:
            sys.exit(reply.error)
    return [reply.text for reply in replies]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--show", action="store_true", help="print each answer that differs from the free one")
    arguments, flags = parser.parse_known_args()
    total, missed = sum(map(len, RECORDS.values())), False
    heading(f"fields right, of {total}", *MODES, "answers as when free: schema", "json_object")
    for model in arguments.models:
        with served(model, ["--cache-tokens", "8192", *flags]) as server:
            answers = {name: answers_of(server.url, mode) for name, mode in MODES.items()}
        scores = {name: sum(map(right, texts, RECORDS.values())) for name, texts in answers.items()}
        held = ("schema", "json_object")
        same = (sum(a == b for a, b in zip(answers["free"], answers[name], strict=True)) for name in held)
        row(model, *map(str, scores.values()), *(f"{count} of {len(RECORDS)}" for count in same))
        missed |= any(scores["free"] - scores[name] > total / 30 for name in held)
        for name in held if arguments.show else ():
            for free, text in zip(answers["free"], answers[name], strict=True):
                if text != free:
                    print(f"free: {free!r}\n{name}: {text!r}", file=sys.stderr)
    sys.exit(missed)


if __name__ == "__main__":
    main()
