"""Rotary position embeddings: from a config to frequencies, and from those to a table of cosines and sines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import StartupError
from tokenloom.kernels.ops import Floats
from tokenloom.kernels.step import AXES
from tokenloom.models.frequencies import plain_frequencies, scaled_frequencies
from tokenloom.models.unsupported import UnsupportedError

# Dynamic scaling changes with every token, which would leave cached keys out of date. LongRoPE changes once.
_KINDS = ("default", "linear", "llama3", "yarn", "proportional", "longrope")
_SLAB = 4096  # positions at a time, which bounds the memory that a long table borrows


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Floats
    gain: float = 1.0
    interleaved: bool = False  # the checkpoint pairs dimensions (0, 1), (2, 3) and so on
    # LongRoPE: a sequence of more than `switch` tokens has other frequencies, at all of its positions.
    long_frequencies: Floats | None = None
    switch: int | None = None
    axes: NDArray[np.int32] | None = None  # for each frequency, the axis of a position that it turns with

    @property
    def size(self) -> int:
        """How many of a head's dimensions rotate."""
        return 2 * len(self.frequencies)

    def table(self, context: int) -> Floats:
        """[rows, 2, size / 2]. The rows of long sequences, if there are any, begin at `switch`."""
        if self.long_frequencies is None or self.switch is None or context <= self.switch:
            return self._rows(self.frequencies, context)
        return np.concatenate([self._rows(self.frequencies, self.switch), self._rows(self.long_frequencies, context)])

    def _rows(self, frequencies: Floats, count: int) -> Floats:
        table = np.empty((count, 2, len(frequencies)), np.float32)
        for start in range(0, count, _SLAB):
            positions = np.arange(start, min(count, start + _SLAB), dtype=np.float32)
            angles = (positions[:, None] * frequencies).astype(np.float64)
            # Not torch's cosine: with MKL, a process's first call now and then gives one thread's share an error of
            # 1e-4, and answers would differ from one start to the next.
            table[start : start + _SLAB] = np.stack([np.cos(angles), np.sin(angles)], 1) * self.gain
        return table


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def rotary_of(config: Any, layer_type: str | None = None, *, partial: bool = False, longrope: bool = False) -> Rotary:
    """The config's `rope_parameters`, or those of one type of layer.

    A family says whether it may rotate only part of a head, and whether it passes LongRoPE's switch on to the engine.
    """
    options = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, share = options["rope_type"], options.get("partial_rotary_factor", 1.0)
    if kind not in _KINDS or (kind == "longrope" and not longrope):
        raise UnsupportedError(f"rope_type {kind}")
    size = int(head_size(config) * share)
    if kind != "proportional" and (size % 2 or (share != 1 and not partial)):
        raise UnsupportedError(f"partial_rotary_factor {share}")
    if kind == "default":
        rotary = Rotary(plain_frequencies(options["rope_theta"], size))
    else:
        rotary = Rotary(*scaled_frequencies(kind, config, layer_type))
        if kind == "longrope":
            switch = options["original_max_position_embeddings"]
            long_frequencies, _ = scaled_frequencies(kind, config, layer_type, seq_len=switch + 1)
            rotary = replace(rotary, long_frequencies=long_frequencies, switch=switch)
    # GGUF keeps Llama 3's scaling as one divisor for each frequency.
    if divisors := getattr(config, "rope_frequency_divisors", None):
        if len(divisors) != len(rotary.frequencies):
            raise StartupError(f"rope_freqs has {len(divisors)} values, and the config implies {rotary.size // 2}.")
        rotary = replace(rotary, frequencies=np.divide(rotary.frequencies, divisors, dtype=np.float32))
    return rotary


def with_interleaved_axes(rotary: Rotary, sections: Sequence[int]) -> Rotary:
    """Frequencies take the axes in turn. An axis whose section is used up gives its turn to the first."""
    turn, axes = np.divmod(np.arange(len(rotary.frequencies), dtype=np.int32), AXES)
    return replace(rotary, axes=np.where(turn < np.take(sections[:AXES], axes), axes, np.int32(0)))


def with_sectioned_axes(rotary: Rotary, sections: Sequence[int]) -> Rotary:
    """Each axis takes a run of the frequencies."""
    if sum(sections[:AXES]) != len(rotary.frequencies):
        raise StartupError(f"mrope_section is {sections}, and a head has {len(rotary.frequencies)} frequencies.")
    return replace(rotary, axes=np.repeat(np.arange(AXES, dtype=np.int32), sections[:AXES]))


def scaled_context(config: Any) -> int:
    """The most positions that the model reads. Scaling is often added to a config whose stated length stays put."""
    stated: int = config.max_position_embeddings
    options = getattr(config, "rope_parameters", None) or {}
    if options.get("rope_type") not in ("linear", "yarn") or not options.get("factor"):
        return stated
    return max(stated, int(options["factor"] * (options.get("original_max_position_embeddings") or stated)))
