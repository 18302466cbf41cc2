"""The file of --models-file: TOML, with a table for each served name."""

import json
import os
import re
import tomllib
import unicodedata
from dataclasses import Field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from tokenloom.config import EngineConfig, ServerConfig, flag, public_names, value_type
from tokenloom.errors import StartupError

# Each key, with its setting and whether it turns a switch off. A key is a setting's name, or its flag's.
_KEYS = {
    key: (each, negated)
    for each in fields(EngineConfig)
    for key, negated in ({each.name: False} | public_names(each)).items()
}
_KINDS = {str: "text in quotes", int: "an integer", float: "a number", bool: "true or false"}
_PATHS = ("model", "draft_model", "chat_template", "mmproj", "weight_cache_dir", "prefix_cache_dir")
_EXAMPLE = 'Each model is a table, such as [chat] with model = "OWNER/REPO" below it.'


def read_models_file(path: Path) -> dict[str, dict[str, Any]]:
    """By served name, the settings of its table, as arguments of EngineConfig."""
    try:
        text = path.read_text(json.detect_encoding(path.read_bytes()))
        tables = tomllib.loads(text)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--models-file {path}: {getattr(error, 'strerror', None) or error}.") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(_syntax_error(path, text, error)) from None
    if not tables:
        raise StartupError(f"{path} names no model. {_EXAMPLE}")
    return {name: _settings(path, name, table) for name, table in tables.items()}


def place(path: Path, table: str, key: str = "") -> str:
    """How an error starts."""
    return f"{path}: [{_spelt(table)}] {key}".rstrip()


def _spelt(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)


def _syntax_error(path: Path, text: str, error: Exception) -> str:
    """The parser gives a line's number. The table and the key are read off the lines up to it."""
    number = re.search(r"at line (\d+), column (\d+)", str(error))
    *earlier, line = text.split("\n")[: int(number[1])] if number else text.rstrip().split("\n")
    if line.lstrip().startswith("["):
        return f'{path}: {line.strip():.80}: {error}. Name each table once, and quote a name such as ["owner/name:1"].'
    table = next((found[0] for each in earlier[::-1] if (found := re.match(r"\s*\[[^]]*]", each))), "")
    key = re.match(r"\s*([\w-]*)", line)
    where = f"{table.strip()} {key[1] if key else ''}".strip()
    advice = """Write key = "text", or a Windows path in 'single quotes'."""
    if number and not (odd := line[int(number[2]) - 1 :][:1]).isascii():  # as a word processor or a web page leaves
        advice = f"That is U+{ord(odd):04X} {unicodedata.name(odd, '')}, where TOML wants plain ASCII."
    return f"{path}: {where + ': ' if where else ''}{error}. {advice}"


def _settings(path: Path, name: str, table: Any) -> dict[str, Any]:
    if not isinstance(table, dict):
        problem = "is a list of tables" if isinstance(table, list) else "stands outside any table"
        raise StartupError(f"{path}: {_spelt(name)} {problem}. {_EXAMPLE} Settings for all models are flags.")
    settings: dict[str, Any] = {}
    for key, value in table.items():
        where, plain = place(path, name, _spelt(key)), key.strip("-").replace("-", "_").lower()
        if plain not in _KEYS:
            raise StartupError(f"{where}: {_unknown(name, key, plain, value)}")
        setting, negated = _KEYS[plain]
        if setting.name in settings:
            raise StartupError(f"{where}: the table sets {setting.name} twice.")
        value = _checked(where, setting, value)
        if setting.name == "lora":
            pairs = (each.partition("=") for each in value)
            value = tuple(f"{adapter}{sign}{_located(path, folder)}" for adapter, sign, folder in pairs)
        elif setting.name in _PATHS:
            value = _located(path, value)
        settings[setting.name] = not value if negated else value
    if "model" not in settings:
        raise StartupError(f"{place(path, name, 'model')}: is required. It is a Hub name, a folder or a .gguf file.")
    return settings


def _unknown(name: str, key: str, plain: str, value: Any) -> str:
    if isinstance(value, dict):
        quoted = _spelt(f"{name}.{key}")
        return f"is a table inside a table. Write [{quoted}] for a name with a dot, or else [{_spelt(key)}]."
    if plain == "served_model_name":
        return "is not needed, since the table's name is the served name."
    if any(plain == each.name for each in fields(ServerConfig)):
        return f"is a setting of the whole server. Give it as {flag(plain)}."
    close = get_close_matches(plain, _KEYS, n=1)
    return "is not a setting of a model. " + (f"Perhaps {close[0]}?" if close else "See 'tokenloom serve --help'.")


def _checked(where: str, setting: Field[Any], value: Any) -> Any:
    if setting.name == "lora" and isinstance(value, dict):
        value = [f"{name}={path}" if isinstance(path, str) else None for name, path in value.items()]
    if setting.default == ():
        value = value.split(",") if isinstance(value, str) else value
        if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
            form = '{ NAME = "PATH" } or ["NAME=PATH"]' if setting.name == "lora" else '["one", "another"]'
            raise StartupError(f"{where}: must be like {form}.")
        return value
    kind = value_type(setting)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise StartupError(f"{where}: must be {_KINDS[kind]}, not {value!r:.80}.")
    if kind is str and not (value.strip() and value.strip().isprintable()):
        hint = "Write a Windows path in 'single quotes'." if value.strip() else "Leave it out for the default."
        raise StartupError(f"{where}: cannot be {value!r:.80}. {hint}")
    return value.strip() if kind is str else value


def _located(file: Path, name: str) -> str:
    """A relative path starts at the file's folder. What is not there, and has no leading dot, is a Hub name."""
    name = os.path.expanduser(name.strip())
    beside = file.absolute().parent / name
    exists = os.path.exists(beside) or (":" in name and os.path.isdir(str(beside).rpartition(":")[0]))  # or FOLDER:TYPE
    return str(beside) if name and (exists or name.startswith(".")) else name
