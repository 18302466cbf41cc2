"""Flags, made from the fields of a Settings class."""

import argparse
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

from tokenloom.config import EngineConfig, ServerConfig, Settings, flag, value_type

if TYPE_CHECKING:
    from tokenloom.runtime.catalog import Catalog

S = TypeVar("S", bound=Settings)


def add_settings(
    parser: argparse._ActionsContainer, settings: type[Settings], positional: str = "", only: tuple[str, ...] = ()
) -> None:
    for setting in fields(settings):
        if only and setting.name not in only:
            continue
        name, about = setting.name, setting.metadata["help"]
        if value_type(setting) is bool:
            if setting.default:
                parser.add_argument(
                    flag(f"no_{name}"), dest=name, action="store_false", default=None, help=f"do not {about}"
                )
            else:
                action: Any = argparse.BooleanOptionalAction if setting.default is None else "store_true"
                parser.add_argument(flag(name), action=action, default=None, help=about)
            continue
        about += "" if setting.default in (None, ()) else f" (default: {setting.default})"
        options = {"type": value_type(setting), "choices": setting.metadata["choices"] or None, "help": about}
        if name == positional:
            parser.add_argument(f"{name}s", nargs="*", metavar=name.upper(), **options)
        else:
            parser.add_argument(flag(name), action="append" if setting.default == () else "store", **options)


def read_catalog(arguments: argparse.Namespace, server: ServerConfig) -> "Catalog":
    """The models that a command offers."""
    from tokenloom.runtime.catalog import Catalog, models_in_environment

    return Catalog(read_settings(EngineConfig, arguments), server, arguments.models or models_in_environment())


def read_settings(settings: type[S], arguments: argparse.Namespace) -> S:
    return settings.from_environment(**{each.name: getattr(arguments, each.name, None) for each in fields(settings)})
