"""The operations that layers are written in. Each exists three times: in torch, in C and in Triton."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenloom.kernels.cache import Bytes, CacheSize, CacheSpec, KeysAndValues, LayerCache, State
from tokenloom.kernels.precision import Precision
from tokenloom.kernels.sampling import PendingSamples, SamplingBatch
from tokenloom.kernels.step import Step

if TYPE_CHECKING:
    from tokenloom.kernels.weights import Linear

# relu2 is the square of relu.
# clamped_swiglu is gpt-oss's, for gated matrices only: with the gate at most 7 and `up` within 7 of zero,
# gate * sigmoid(1.702 * gate) * (up + 1).
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "clamped_swiglu", "relu2"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0

HOST_CACHE_SHARE = 0.4  # of the memory that the weights leave, where the cache shares it with everything else

# Each set of kernels has its own type for these, and layers only pass them back to it.
Batch = TypeVar("Batch")  # a Step, as `compile` hands it to the forward function
Rows = TypeVar("Rows")  # activations, [rows, width]
Matrix = TypeVar("Matrix")  # packed weights
Cache = TypeVar("Cache")  # the memory of one CacheSpec

Floats = NDArray[np.float32]
# An array where the kernels compute, which only they read. `to_device` makes one, and `to_host` brings one back.
# Arrays of one set of kernels can be sliced, reshaped, assigned to and averaged, and combine as numpy's do.
# Those in the descriptions below are contiguous, and float32 unless they say otherwise.
DeviceArray = Any


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm if `centered`."""

    weight: DeviceArray
    bias: DeviceArray | None
    eps: float
    centered: bool


@dataclass(frozen=True)
class Attention:
    """One layer's attention, over rows laid out as [query heads | key heads | value heads]."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int  # a query sees this many positions, its own included; 0 is all
    # [rows, 2, r / 2]: cosines and sines, read at `Step.rotary_rows`.
    # Dimension i < r / 2 pairs with i + r / 2.
    rotary: DeviceArray | None
    # RMS norms before the rotation: over each head or, if the weight is wider than a head, over all heads at once.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    query_scales: DeviceArray | None = None  # [positions]: multiplies `scale` for the query at each position
    soft_cap: float = 0.0  # if not 0, a scaled score s becomes soft_cap * tanh(s / soft_cap)
    sinks: DeviceArray | None = None  # [heads]: one more score in each softmax, which has no value
    shares_cache: bool = False  # the rows hold only queries, and an earlier layer has written the cache
    rotary_axes: DeviceArray | None = None  # int32 [r / 2]: the axis of a row's position that turns each pair, or 0
    # The window does not slide: positions are cut into runs of its length, and a query sees only its own run.
    # Rotary positions then start again in each.
    chunked: bool = False
    causal: bool = False  # no row sees a later one, even in a two-way span

    @property
    def keeps(self) -> KeysAndValues:
        return KeysAndValues(self.kv_heads, self.head_size, self.window)


@dataclass(frozen=True)
class LatentAttention:
    """Attention over one cached vector for each position: [norm(latent) | rotated key], which all heads share.

    Latents come laid out as that vector, and queries as [plain part of each head | rotary part of each head]. Head h:

        score = scale * (plain part @ key_up[h] @ latent + rotary part @ rotary key)
        result = (softmax(scores) @ latents) @ value_up[h]

    So no head's own keys or values are ever made, and a prompt and a decoded token have the same arithmetic.
    """

    heads: int
    scale: float
    rotary: DeviceArray  # as in `Attention`; all of the rotary part turns
    norm: Norm

    @property
    def size(self) -> int:
        return len(self.norm.weight)

    @property
    def rotated(self) -> int:
        return 2 * int(self.rotary.shape[2])

    @property
    def keeps(self) -> KeysAndValues:
        return KeysAndValues(1, self.size + self.rotated, latent=True)


@dataclass(frozen=True)
class Convolution:
    """A causal convolution over positions, for each channel by itself. The last tap meets the current row."""

    weight: DeviceArray  # [taps, channels]
    bias: DeviceArray | None
    activation: Activation | None

    @property
    def keeps(self) -> State:
        """The latest inputs, [taps - 1, channels], oldest first."""
        return State((self.weight.shape[0] - 1) * self.weight.shape[1])


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule, over rows laid out as [query heads | key heads | value heads] and gates as [b | a].

    Queries and keys are divided by sqrt(sum of squares + 1e-6), and queries by sqrt(key_size) as well. Value head h
    uses key head h // (value_heads / key_heads), and has a state S [key_size, value_size]. One position at a time:

        S *= exp(-decay_rate[h] * softplus(a[h] + decay_bias[h]))
        S += outer(k, sigmoid(b[h]) * (v - k @ S))
        result = norm(q @ S)
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    decay_rate: DeviceArray  # [value heads]
    decay_bias: DeviceArray  # [value heads]
    norm: Norm  # over each value head

    @property
    def keeps(self) -> State:
        return State(self.value_heads * self.key_size * self.value_size, abridges=True)


@dataclass(frozen=True)
class StateSpace:
    """Mamba-2's selective scan, over rows laid out as [x of each head | B of each group | C of each group].

    Gates are laid out as [z | dt]. Head h uses group h // (heads / groups), and has a state S [state_size, head_size].
    One position at a time:

        step = softplus(dt[h] + step_bias[h]), kept within step_limits
        S = S * exp(-decay_rate[h] * step) + outer(B, step * x)
        result = norm((C @ S + skip[h] * x) * silu(z))
    """

    heads: int
    head_size: int
    groups: int
    state_size: int
    decay_rate: DeviceArray  # [heads]
    step_bias: DeviceArray  # [heads]
    skip: DeviceArray  # [heads]
    step_limits: tuple[float, float]
    norm: Norm  # over the heads of each group, with a weight as wide as all heads

    @property
    def keeps(self) -> State:
        return State(self.heads * self.state_size * self.head_size)


@dataclass(frozen=True)
class Routing:
    """How a row's router logits choose its experts. Among equal scores, the lowest number wins."""

    experts: int
    top_k: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # divide the chosen scores by their sum, plus 1e-20
    bias: DeviceArray | None = None  # [experts]: added to the scores for choosing, and not for weighting
    groups: int = 1  # a group is a run of experts, and its score is the sum of its best two, with the bias
    top_groups: int = 1  # experts are chosen only from this many groups
    scales: DeviceArray | None = None  # [experts]: multiplies the final weights
    weighs_inputs: bool = False  # a weight multiplies what goes into its expert, and not what comes out


class Kernels(Protocol[Batch, Rows, Matrix, Cache]):
    """An operation that takes a `residual` may overwrite it. No other argument is ever changed."""

    name: str
    repeatable: bool  # a row's result is bit-equal whatever else the step holds
    asynchronous: bool  # a forward pass and `sample` only enqueue their work, and a step may hold placeholders
    device_type: str  # cpu or cuda
    precision: Precision  # of the weights, unless they are quantized, and of the KV cache, unless its spec says int8

    def to_device(self, values: NDArray[Any]) -> DeviceArray:
        """It may share memory with `values`."""

    def to_host(self, values: DeviceArray) -> NDArray[Any]: ...

    def recover(self) -> None:
        """After a step has failed: hand back the memory that it took. Raises if the device is lost to every request."""

    def pack(
        self, parts: Sequence["Linear"], *, gated: bool = False, table: bool = False, precise: bool = False
    ) -> Matrix:
        """Copy projections of one input into the kernels' own form, with their outputs side by side.

        The parts may be stored in different formats. A gated matrix has two: the gate, then the up projection.
        A table is for `embed`, and may also serve `project` as a tied head. `--quantize` spares what is `precise`.
        """

    def pack_experts(self, experts: Iterable[Sequence["Linear"]], count: int, *, gated: bool = False) -> Matrix:
        """The same projection of `count` experts, for `experts`. They are read one at a time."""

    def allocate(self, specs: Sequence[CacheSpec], size: CacheSize) -> Sequence[Cache]: ...

    def read_cache(self, layer: LayerCache, places: Sequence[int]) -> Bytes:
        """[places, bytes]: these blocks or slots as the steps launched so far leave them. It may be a view.

        Any thread may call this and `write_cache`, beside a step that writes to none of these places.
        """

    def write_cache(self, layer: LayerCache, places: Sequence[int], data: Bytes) -> None:
        """Put back what `read_cache` gave, for the steps that are launched from now on."""

    def free_memory(self) -> int:
        """Bytes that the device can still hold."""

    def cache_room(self, rehearse: Callable[[], DeviceArray]) -> int:
        """Bytes to spare for the cache. `rehearse` runs the largest step, for kernels that need to measure one."""

    def compile(self, forward: Callable[[Batch], Rows]) -> Callable[[Step], DeviceArray]:
        """Make a function of these operations runnable. Its float32 result is valid until the next run.

        `forward` may be traced, so it must call the same operations for every step.
        """

    def compile_drafting(self, forward: Callable[[Batch], Rows]) -> Callable[[Step], DeviceArray]:
        """Like `compile`, and before it, for a second function on the same caches. Its chunks have one row each."""

    def compile_stage(self, forward: Callable[..., Rows], widths: Sequence[int]) -> Callable[..., DeviceArray]:
        """Like `compile`, for `forward(batch, *rows)`. It runs as `stage(step, *arrays)`, on float32 [rows, width].

        A result is valid until the next run of any stage.
        """

    def check_stages(self, rehearse: Callable[[], object]) -> None:
        """`rehearse` runs every stage, for kernels that compare themselves with the reference before they serve."""

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None = None, *, scale: float = 1.0) -> Rows:
        """scale * (the token's row + the position's row)."""

    def overlay(self, batch: Batch, x: Rows, part: int = 0, parts: int = 1) -> Rows:
        """The spans' embeddings have `parts`, each as wide as `x`, which may be overwritten.

        The first takes the place of their rows, and a later one is added to them.
        """

    def project(
        self,
        x: Rows,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        scale: float = 1.0,
        residual: Rows | None = None,
    ) -> Rows:
        """residual + scale * activation(norm(x) @ matrix + bias). A gated matrix gives activation(gate) * up.

        Each row also gets the low-rank term of its chunk's adapter, before the activation.
        """

    def experts(
        self,
        x: Rows,
        logits: Rows,
        routing: Routing,
        up: Matrix,
        down: Matrix,
        *,
        activation: Activation,
        norm: Norm | None = None,
        scale: float = 1.0,
        residual: Rows | None = None,
    ) -> Rows:
        """residual + scale * the weighted sum of each row's chosen MLPs of norm(x), best expert first."""

    def attend(self, batch: Batch, qkv: Rows, attention: Attention, cache: Cache) -> Rows:
        """Rotate, write the keys and values to the cache, and attend over it."""

    def attend_latent(
        self,
        batch: Batch,
        queries: Rows,
        latents: Rows,
        key_up: Matrix,
        value_up: Matrix,
        attention: LatentAttention,
        cache: Cache,
    ) -> Rows:
        """Write the latents to the cache, and attend over it. The matrices are packed with an expert for each head."""

    def store(self, batch: Batch, kv: Rows, attention: Attention, cache: Cache) -> Rows:
        """Only rotate and write rows of [key heads | value heads], for an attention of no query heads. Returns `kv`."""

    def convolve(self, batch: Batch, x: Rows, convolution: Convolution, cache: Cache) -> Rows:
        """Each chunk goes on from its state slot, and saves the states that it names."""

    def delta_rule(self, batch: Batch, qkv: Rows, gates: Rows, rule: DeltaRule, cache: Cache) -> Rows:
        """Each chunk goes on from its state slot, and saves the states that it names."""

    def scan(self, batch: Batch, xbc: Rows, gates: Rows, space: StateSpace, cache: Cache) -> Rows:
        """Each chunk goes on from its state slot, and saves the states that it names."""

    def normalize(self, x: Rows, norm: Norm) -> Rows: ...

    def add(self, residual: Rows, x: Rows, *, norm: Norm | None = None, scale: float = 1.0) -> Rows:
        """scale * (residual + norm(x))."""

    def multiply(self, x: Rows, gate: Rows) -> Rows:
        """Element by element. A gate of width 1 multiplies the whole row."""

    def clamp(self, x: Rows, low: float, high: float, activation: Activation | None = None) -> Rows:
        """activation(x brought within the bounds). NaN stays NaN."""

    def columns(self, x: Rows, start: int, width: int) -> Rows: ...

    def join(self, left: Rows, right: Rows) -> Rows:
        """Side by side."""

    def outputs(self, batch: Batch, x: Rows) -> Rows:
        """Keep the rows that need logits."""

    def sample(self, logits: DeviceArray, size: int, sampling: SamplingBatch) -> PendingSamples:
        """One token for each row of logits, among the first `size` tokens. The logits are left as they are."""


AnyKernels = Kernels[Any, Any, Any, Any]  # for code that holds whichever kernels the machine has
