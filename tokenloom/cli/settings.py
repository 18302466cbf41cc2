"""Flags and TOKENLOOM_* variables, made from the fields of a Settings class."""

import argparse
import os
from dataclasses import Field, fields
from typing import Any, TypeVar, get_args

from tokenloom.config import Settings, flag
from tokenloom.errors import StartupError

S = TypeVar("S", bound=Settings)

_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def _kind(setting: Field[Any]) -> Any:
    return (get_args(setting.type) or (setting.type,))[0]


def _name(setting: Field[Any]) -> str:
    """A switch that is on by default is named for turning it off."""
    return f"no_{setting.name}" if setting.default is True else setting.name


def add_settings(parser: argparse._ActionsContainer, settings: type[Settings], positional: str = "") -> None:
    for setting in fields(settings):
        about = setting.metadata["help"]
        if _kind(setting) is bool:
            about = f"do not {about}" if setting.default else about
            parser.add_argument(flag(_name(setting)), action="store_true", default=None, help=about)
            continue
        about += "" if setting.default in (None, ()) else f" (default: {setting.default})"
        options = {"type": _kind(setting), "choices": setting.metadata["choices"] or None, "help": about}
        if setting.name == positional:
            parser.add_argument(setting.name, nargs="?", metavar=setting.name.upper(), **options)
        else:
            parser.add_argument(flag(setting.name), action="append" if setting.default == () else "store", **options)


def read_settings(settings: type[S], arguments: argparse.Namespace) -> S:
    """A flag wins over its variable, and an empty variable counts as unset."""
    values = {}
    for setting in fields(settings):
        value = getattr(arguments, _name(setting), None)
        variable = f"TOKENLOOM_{_name(setting).upper()}"
        if value is None and (text := os.environ.get(variable, "").strip()):
            try:
                value = _TRUTH[text.lower()] if _kind(setting) is bool else _kind(setting)(text)
            except (KeyError, ValueError):
                wanted = "true or false" if _kind(setting) is bool else "a number"
                raise StartupError(f"{variable} must be {wanted}, not {text!r}.") from None
        if value is not None:
            values[setting.name] = not value if setting.default is True else value
    return settings(**values)
