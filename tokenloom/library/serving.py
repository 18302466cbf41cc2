"""Serving a caller's own network over HTTP."""

import logging
from dataclasses import fields
from typing import Any

from tokenizers import Tokenizer
from torch import nn
from transformers import PreTrainedTokenizerBase

from tokenloom.config import EngineConfig, ServerConfig
from tokenloom.errors import StartupError
from tokenloom.library.wrapper import AutoregressiveWrapper, evaluating
from tokenloom.models.loading import adopt_network
from tokenloom.runtime.offer import Offer
from tokenloom.runtime.runtime import Runtime
from tokenloom.tokenizer.foreign import adopt

_OF_LOADING = ("model", "revision", "trust_remote_code", "attention", "device", "dtype", "kernels")
_OF_THE_REGISTRY = ("models_file", "models_dir", "max_loaded_models", "idle_unload")


def serve(net: nn.Module, tokenizer: Any, **settings: Any) -> None:
    """Serve a module from ids to logits, or an AutoregressiveWrapper, until interrupted.

    `tokenizer` is from transformers or tokenizers. `settings` are the flags of `tokenloom serve`, as in port=8080.
    """
    from tokenloom.server.logs import configure_logging
    from tokenloom.server.run import run_server

    if not isinstance(net, nn.Module):
        raise StartupError(f"net must be a torch.nn.Module, not {type(net).__name__}.")
    if not isinstance(tokenizer, Tokenizer | PreTrainedTokenizerBase):
        raise StartupError(f"tokenizer must come from transformers or tokenizers, and is a {type(tokenizer).__name__}.")
    if idle := [name for name in (*_OF_LOADING, *_OF_THE_REGISTRY) if name in settings]:
        raise StartupError(f"{idle[0]} does not apply to a network that is already loaded, which is served as it is.")
    limit = None
    if isinstance(net, AutoregressiveWrapper):
        limit = net.max_seq_len
        net = net.net
    of_server = settings.keys() & {each.name for each in fields(ServerConfig)}
    server = ServerConfig(**{name: settings.pop(name) for name in of_server})
    engine = EngineConfig(model=type(net).__name__, **settings)
    if not logging.root.handlers or server.log_format != "text":  # a program's own logging is left alone
        configure_logging(server.log_format)
    with evaluating(net):
        adopted = adopt_network(net, adopt(tokenizer), engine, limit)
        run_server(server, [Offer(server.served_model_name or engine.model, engine, lambda: Runtime(engine, adopted))])
