"""How a family says that a config is not for the decoder."""

from typing import Any


class UnsupportedError(Exception):
    """The decoder does not implement something that the config asks for, so the fallback must serve."""


def require(config: Any, **allowed: tuple[object, ...]) -> None:
    """Each of these options, if the config has it, must have one of its allowed values."""
    for option, values in allowed.items():
        if hasattr(config, option) and getattr(config, option) not in values:
            raise UnsupportedError(f"{option} {getattr(config, option)}")
