"""Random patterns and schemas, each made together with something that it matches."""

import json
import re

_ATOMS = {"a": "a", "b": "b", " ": " ", "k": "k", "é": "é", "🦩": "🦩", "鬱": "鬱", '"': '"', "/": "/", r"\\": "\\"}
_ATOMS |= {r"\.": ".", r"\n": "\n", r"\101": "A", r"\x7f": "\x7f", ".": "a é\t🦩", "[^a]": 'b\n"', "[а-я]": "дя"}
_ATOMS |= {r"\d": "07٣", r"\w": "a_9é²", r"\s": " \n\x1c\u2003", r"\D": "a ", r"\W": " -\u0301", r"\S": "x."}
_ATOMS |= {"[a-c]": "abc", r"[^\W\d]": "zя", r"[\]\-^]": "]-^", r"(?a:\w)": "aZ", "(?i:k)": "kK\u212a", "(?s:.)": "\n"}
_ATOMS |= {"(?i:[^s-t])": "aU"}
_REPEATS = {"*": (0, 3), "+": (1, 3), "?": (0, 1), "{2}": (2, 2), "{,2}": (0, 2), "{1,3}": (1, 3), "{2,}": (2, 4)}
_NAMES = ["a", "ab", "name", "é", 'q"', "line\n", "a/b", ""]
_CONSTANTS = [None, True, False, 0, 1, 12, -3, 1.5, 2**60 + 1, "", "a", 'é"\n', [1, "x"], {"k": [None]}, [], {}]


def pattern(rng, depth=3):
    """A pattern, and a function that draws texts which match it."""
    shape = rng.choice(["atom", "word", "chain", "chain", "either", "repeat", "repeat"][: 7 if depth else 2])
    if shape == "atom":
        atom = rng.choice(list(_ATOMS))
        return atom, lambda: rng.choice(_ATOMS[atom])
    if shape == "word":
        word = rng.choice(["yes", "no", "the answer", " is", "not", "<s>", "12"])
        return word, lambda: word
    parts, draws = zip(*(pattern(rng, depth - 1) for _ in range(rng.randint(2, 3))), strict=True)
    if shape == "chain":
        return "".join(parts), lambda: "".join(draw() for draw in draws)
    if shape == "either":
        return f"({'|'.join(parts)})", lambda: rng.choice(draws)()
    sign, counts = rng.choice(list(_REPEATS.items()))
    source = f"(?:{parts[0]}){sign}{rng.choice(['', '?'])}"
    return source, lambda: "".join(draws[0]() for _ in range(rng.randint(*counts)))


def _some(rng, **keywords):
    return {keyword: value for keyword, value in keywords.items() if rng.random() < 0.5}


def _string(rng):
    source, draw = pattern(rng, 1)
    value, (before, after) = draw(), rng.choice([("^", "$"), ("^", ""), ("", "$"), ("", "")])
    value = ("" if before else "x") + value + ("" if after else "\\y")
    if not re.search(before + source + after, value, re.ASCII):  # to ECMA-262, a schema's dialect, it is no match
        return _string(rng)
    least, most = rng.randint(0, len(value)), len(value) + rng.randint(0, 9)
    return {"type": "string", **_some(rng, pattern=before + source + after, minLength=least, maxLength=most)}, value


def _number(rng):
    step = rng.choice([1, 3, 7, 10, 0.25, 0.5])
    value = step * rng.randint(-9, 9) * rng.choice([1, 13, 1001])
    value = int(value) if value == int(value) else value
    below, above = (rng.choice([0.001, 0.1, 1, 37, 1e6]) for _ in range(2))
    keywords = _some(rng, minimum=value - below * rng.randint(0, 1), maximum=value + above * rng.randint(0, 1))
    keywords |= _some(rng, exclusiveMinimum=value - below, exclusiveMaximum=value + above, multipleOf=step)
    return {"type": rng.choice(["number", "integer"]) if isinstance(value, int) else "number", **keywords}, value


def schema(rng, definitions, depth=2):
    """A schema that may refer to `definitions`, and a value that meets it."""
    leaves = ["string", "number", "enum", "any"]
    shape = rng.choice([*leaves, *["array", "object"] * 3, "anyOf", "allOf", "$ref"] if depth else leaves)
    if shape in ("string", "number"):
        return _string(rng) if shape == "string" else _number(rng)
    if shape in ("enum", "any"):
        values = rng.sample(_CONSTANTS, 3)
        return {"enum": values} if shape == "enum" else rng.choice([True, {}]), rng.choice(values)
    parts, values = map(list, zip(*(schema(rng, definitions, depth - 1) for _ in range(3)), strict=True))
    if shape == "array":
        firsts = rng.randint(0, 2)
        value = values[:firsts] + values[2:] * rng.randint(0, 2)
        counts = _some(rng, minItems=rng.randint(0, len(value)), maxItems=len(value) + rng.randint(0, 1))
        return {"type": "array", "prefixItems": parts[:firsts], "items": parts[2], **counts}, value
    if shape == "object":
        names = rng.sample(_NAMES, 3)
        value = {name: item for name, item in zip(names, values, strict=True) if rng.random() < 0.7}
        needed = [name for name in names[:2] if name in value and rng.random() < 0.6]
        other = rng.choice([parts[2], True] if names[2] in value else [parts[2], False])
        made = {"type": "object", "properties": dict(zip(names[:2], parts, strict=False)), "required": needed}
        counts = _some(rng, minProperties=min(len(value), len(needed) + 1), maxProperties=len(value))
        return {**made, "additionalProperties": other, **counts}, value
    if shape == "anyOf":
        return {"anyOf": parts}, rng.choice(values)
    if shape == "allOf":
        return {"allOf": [parts[0], {"maxLength": 200, "maxItems": 4}]}, values[0]
    definitions[f"d/{len(definitions)}"] = parts[0]
    return {"$ref": f"#/$defs/d~1{len(definitions) - 1}"}, values[0]


def document(rng):
    definitions = {}
    root, value = schema(rng, definitions)
    return {**root, "$defs": definitions} if definitions else root, value


def laid_out(value, rng):
    """The value as JSON, in one of the layouts that models write."""
    indent = rng.choice([None, None, 0, 2, 4, "\t"])
    separators = rng.choice([(", ", ": "), (",", ":")]) if indent is None else None
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators)
    return rng.choice(["", "", " ", "\n"]) + text.replace("\n", rng.choice(["\n", "\n", "\r\n"]))


_SMALL = [None, True, 0, 1, 2, 1.5, "", "a", "ab", [], [1], [1, 1], {}, {"a": 1}, {"a": "a", "b": 2}]
_TYPES = ["null", "boolean", "integer", "number", "string", "array", "object", "object"]
DRAFTS = {
    4: "http://json-schema.org/draft-04/schema#",
    6: "http://json-schema.org/draft-06/schema#",
    7: "http://json-schema.org/draft-07/schema#",
    2019: "https://json-schema.org/draft/2019-09/schema",
    2020: "https://json-schema.org/draft/2020-12/schema",
}


def tangle(rng, draft, depth=2):
    """A schema of any keywords, over so few names and values that they often conflict. It may match nothing."""

    def part():
        return tangle(rng, draft, depth - 1)

    def parts():
        return [part() for _ in range(rng.randint(2, 3))]

    def names():
        return rng.sample("abc", rng.randint(1, 2))

    noun, end = rng.choice(["Length", "Items", "Properties"]), rng.choice(["min", "max"])
    plain = [
        lambda: {"type": rng.choice(_TYPES)},
        lambda: {"type": sorted(set(rng.sample(_TYPES, 2)))},
        lambda: {"enum": rng.sample(_SMALL, 4)},
        lambda: {"const": rng.choice(_SMALL)},
        lambda: {"required": names()},
        lambda: {f"{end}{noun}": rng.randint(0, 1 if (end, noun) == ("min", "Properties") else 2)},
        lambda: {f"{end}imum": rng.choice([0, 1, 1.5])},
        lambda: {"exclusiveMinimum": True, "minimum": 1} if draft == 4 else {"exclusiveMinimum": 1},
        lambda: {"multipleOf": 2},
        lambda: {"pattern": rng.choice(["^a", "b$", r"^\d*$"])},
        lambda: {"uniqueItems": True},
        lambda: {"additionalProperties": False},
        lambda: {"dependencies" if draft < 2019 else "dependentRequired": {"a": names()}},
    ]
    nested = [
        lambda: {"properties": {name: part() for name in names()}},
        lambda: {"type": "object", "properties": {name: part() for name in "ab"}, "required": names()},
        lambda: {"patternProperties": {"^[ab]": part()}},
        lambda: {rng.choice(["items", "contains", "additionalProperties", "propertyNames"]): part()},
        lambda: {"type": "array", "items": part(), "uniqueItems": True, "minItems": rng.randint(1, 3)},
        lambda: {"prefixItems" if draft == 2020 else "items": parts()},
        lambda: {rng.choice(["allOf", "anyOf"]): parts()},
        lambda: {"oneOf": parts()},
        lambda: {"not": part()},
        lambda: {"if": part(), **_some(rng, then=part(), **{"else": part()})},
        lambda: {"dependencies" if draft < 2019 else "dependentSchemas": {"a": part()}},
        lambda: {rng.choice(["unevaluatedProperties", "unevaluatedItems"]): rng.choice([False, part()])},
    ]
    makers = [rng.choice(nested if depth and rng.random() < 0.7 else plain) for _ in range(rng.randint(1, 3))]
    return {keyword: value for make in makers for keyword, value in make().items()}
