"""What every scheme needs to check its settings and to join a matrix's parts."""

from collections.abc import Callable
from typing import Any

import torch

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import Weight
from tokenloom.models.checkpoints.stored import StoredTensor, UnreadSchemeError

Tensors = dict[str, StoredTensor]
Settings = dict[str, Any]

EIGHT_BITS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)


def require(method: str, settings: Settings, **allowed: tuple[Any, ...]) -> None:
    for option, values in allowed.items():
        value = settings.get(option) or None
        if value is not None and (value.lower() if isinstance(value, str) else value) not in values:
            raise UnreadSchemeError(f"{method} with {option} {str(value)[:60]}")


def modules(tensors: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def join(
    tensors: Tensors, name: str, shape: tuple[int, ...], parts: list[str | None], make: Callable[..., Weight]
) -> None:
    """Replace the parts by one entry, which is read by calling `make` with them."""
    if missing := [part for part in parts if part and part not in tensors]:
        raise StartupError(f"The quantized weight {name} lacks its {missing[0]}.")
    stored = [tensors.pop(part) if part else None for part in parts]
    size, path = sum(part.size for part in stored if part), next(part.path for part in stored if part)
    tensors[name] = StoredTensor(shape, None, size, lambda: make(*(part and part.dense() for part in stored)), path)


def optional(tensors: Tensors, name: str) -> str | None:
    return name if name in tensors else None


def unstack(tensors: Tensors, stack: str, suffixes: dict[str, str]) -> None:
    """Give each expert of `<prefix>.<projection>` tensors of its own, as `<prefix>.<number>.<projection>`."""
    prefix, _, projection = stack.rpartition(".")
    for old, new in suffixes.items():
        if stored := tensors.pop(stack + old, None):
            tensors |= {f"{prefix}.{n}.{projection}{new}": stored.expert(n) for n in range(stored.shape[0])}
