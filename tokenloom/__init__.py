"""A fast, repeatable and exact inference server for language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenloom.errors import RequestError, StartupError, TokenloomError

__all__ = ["AutoregressiveWrapper", "Model", "RequestError", "StartupError", "TokenloomError", "load", "serve"]

if TYPE_CHECKING:
    from tokenloom.library.model import Model, load
    from tokenloom.library.serving import serve
    from tokenloom.library.wrapper import AutoregressiveWrapper
else:
    # Imported on first use, since the command line comes through here and must not wait for torch.
    _HOMES = {"Model": "model", "load": "model", "serve": "serving", "AutoregressiveWrapper": "wrapper"}

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'tokenloom' has no attribute {name!r}")
        return getattr(import_module(f"tokenloom.library.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
