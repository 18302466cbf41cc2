"""What a layer keeps from one step to the next, and how much of it there is room for."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from tokenloom.kernels.step import BLOCK

Bytes = NDArray[np.uint8]
PoolName = Literal["blocks", "window_blocks", "states"]
POOLS: tuple[PoolName, ...] = get_args(PoolName)

_LONE_STATE_TOKENS = 4096


@dataclass(frozen=True)
class KeysAndValues:
    """A paged KV cache. With a window, it lives in the window's blocks, which are freed as they fall behind.

    With `int8`, each head of each position is stored as codes from -127 to 127 and one float32 scale. A few dimensions
    of a key are far larger than the rest, so keys and queries first go through a Hadamard transform, which spreads
    those out and keeps their products. A latent and its rotary key each have a transform and a scale of their own.
    """

    kv_heads: int
    head_size: int
    window: int = 0  # 0 keeps every position
    latent: bool = False  # a value is the start of its key, so only keys are stored
    int8: bool = False

    @property
    def tensors(self) -> int:
        return 1 if self.latent else 2

    def slot_bytes(self, value_bytes: int, scale_bytes: int = 0) -> int:
        """Of a position's keys, or of its values. Codes and scales together are padded, so that loads stay aligned."""
        values = self.kv_heads * self.head_size
        if not self.int8:
            return values * value_bytes + (0 if self.latent else self.kv_heads * scale_bytes)
        words = math.ceil(values / 4) + self.kv_heads + self.latent
        return 16 * math.ceil(words / 4)

    @property
    def pool(self) -> PoolName:
        return "window_blocks" if self.window else "blocks"


@dataclass(frozen=True)
class State:
    """A recurrent state: this many float32 values in each slot, however long the sequence."""

    size: int
    abridges: bool = False  # the C kernels make use of `Chunk.abridged_from`

    @property
    def pool(self) -> PoolName:
        return "states"


CacheSpec = KeysAndValues | State


class LayerCache(NamedTuple):
    spec: CacheSpec
    memory: Any  # as the kernels have allocated it


@dataclass(frozen=True)
class CacheSize:
    """The size of the three pools. A block or a slot has the same number in every layer that uses its pool."""

    blocks: int
    window_blocks: int = 0
    states: int = 0

    def count(self, spec: CacheSpec) -> int:
        """The blocks or slots that a layer's cache needs."""
        count: int = getattr(self, spec.pool)
        return count


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """What all of a model's layers keep together. A pool that costs no bytes is not used."""

    token_bytes: int  # for a position, in the layers that keep every position
    window: int = 0  # the longest
    window_token_bytes: int = 0  # for a position, in the layers that keep a window
    state_bytes: int = 0  # for a slot
    abridges: bool = False  # as some `State` does
    optional_state: bool = False  # only drafts depend on it, so a sequence may go on without

    @property
    def state_tokens(self) -> int:
        """How many positions' keys and values take the memory of one state. A model that keeps none gets a default."""
        if self.state_bytes and not self.token_bytes:
            return _LONE_STATE_TOKENS
        return -(-self.state_bytes // max(1, self.token_bytes))

    def bytes_of(self, size: CacheSize) -> int:
        positions = size.blocks * self.token_bytes + size.window_blocks * self.window_token_bytes
        return positions * BLOCK + size.states * self.state_bytes
