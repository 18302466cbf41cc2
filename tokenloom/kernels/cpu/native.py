"""The C library, and the structures of kernels.h as ctypes sees them."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_uint8, c_void_p
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from tokenloom.errors import StartupError

GROUP = 64
SHELF = 64
UNIT = 32
ORDER_RUN = 16
RANK_STEP = 8
F32, F16, BF16, CODES2, CODES3, CODES4, CODES5, CODES6, CODES8, TABLE3, TABLE4, FP8_E4M3, FP8_E5M2, E8M0 = range(14)
CODES16 = 14
FLOAT_FORMATS = {"float32": F32, "float16": F16, "bfloat16": BF16}
EMBED, OVERLAY, PROJECT, ATTEND, OUTPUTS, CONVOLVE, DELTA_RULE, NORMALIZE, MULTIPLY, TAKE_COLUMNS, EXPERTS = range(11)
SCAN, ATTEND_LATENT, CLAMP, JOIN = range(11, 15)
ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "clamped_swiglu", "relu2")


def address(values: Any) -> int | None:
    return None if values is None else np.asarray(values).ctypes.data


def integers(values: Sequence[int]) -> tuple[Any, int]:
    """As C takes them: an array and its length."""
    return (c_int * len(values))(*values), len(values)


def _structure(name: str, *runs: tuple[Any, str]) -> Any:
    fields = [(field, kind) for kind, names in runs for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


Isa = _structure("Isa", (c_char_p, "name build"), (c_int, "columns bf16_depth int8_offset int16_dot"))
Scales = _structure("Scales", (c_int, "format count fine_bits fine_zero"), (c_float, "unit"))
LowRank = _structure("LowRank", (c_void_p, "a b"), (c_int, "rank"))
Part = _structure(
    "Part",
    (c_void_p, "data bias order"),
    (POINTER(LowRank), "adapters"),
    (c_int, "inputs outputs format order_in_runs staged_by adapter_count adapter_format max_rank"),
    (c_int, "span center zero powers widened"),
    (Scales, "scales offsets"),
    (c_uint8 * 16, "levels"),
)
Moves = _structure("Moves", (c_void_p, "moves constants"), (c_int, "count size"))
Recipe = _structure("Recipe", (Moves, "indexes packed"), (c_void_p, "tables table_starts"), (c_int, "size"))
Repacking = _structure(
    "Repacking",
    (POINTER(Part), "part"),
    (POINTER(Recipe), "recipe"),
    (c_void_p, "blocks"),
    (c_size_t, "row_size stride"),
    (c_int, "first_task damaged"),
)
Matrix = _structure("Matrix", (POINTER(Part), "parts"), (c_int, "count gated"))
Routing = _structure(
    "Routing", (c_void_p, "bias scales"), (c_int, "experts top_k sigmoid normalize groups top_groups weighs_inputs")
)
Norm = _structure("Norm", (c_void_p, "weight bias"), (c_float, "eps"), (c_int, "centered"))
Attention = _structure(
    "Attention",
    (c_void_p, "keys values rotary query_scales sinks rotary_axes"),
    (Norm, "query_norm key_norm value_norm"),
    (c_int, "shelf_stride format heads kv_heads head_size rotated window wide_norms shares_cache chunked causal"),
    (c_float, "scale soft_cap"),
)
Convolution = _structure("Convolution", (c_void_p, "states weight bias"), (c_int, "taps"))
DeltaRule = _structure(
    "DeltaRule", (c_void_p, "states decay_rate decay_bias"), (c_int, "key_heads value_heads key_size value_size")
)
StateSpace = _structure(
    "StateSpace",
    (c_void_p, "states decay_rate step_bias skip"),
    (c_int, "heads head_size groups state_size"),
    (c_float, "least_step most_step"),
)
Op = _structure(
    "Op",
    (c_int, "kind source target width outputs_only activation residual source_width other other_width column siblings"),
    (c_int, "spared"),
    (c_float, "scale low high"),
    (Matrix, "matrix positions down"),
    (Routing, "routing"),
    (Norm, "norm"),
    (Attention, "attention"),
    (Convolution, "convolution"),
    (DeltaRule, "delta_rule"),
    (StateSpace, "state_space"),
)
Step = _structure(
    "Step",
    (c_void_p, "tokens ends rotary_rows outputs blocks saves embedded_rows chunks embeddings slots"),
    (c_int, "rows output_count embedded_count chunk_count"),
)
Sampling = _structure(
    "Sampling",
    (c_void_p, "logits draws history bias_ids bias_values masks tokens logprobs top_ids top_logprobs"),
    (c_int, "stride rows width size mask_words"),
)
Timeline = _structure("Timeline", (c_void_p, "tasks"), (c_int, "capacity count threads jobs operation"))
TIMED_TASK = np.dtype([(name, np.int64) for name in ("operation", "job", "lane", "start", "end")])


@dataclass(frozen=True)
class Packed:
    matrix: Any  # a Matrix
    inputs: int
    outputs: int
    memory: list[object]  # everything that `matrix` points into


_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "tl_isa": (POINTER(Isa), [c_int]),
    "tl_layout": (c_size_t, []),
    "tl_open": (c_void_p, [POINTER(Isa), c_int]),
    "tl_close": (None, [c_void_p]),
    "tl_pin": (c_bool, [c_void_p, c_int, POINTER(c_int), c_int]),
    "tl_interleave": (c_int, [c_void_p, c_size_t, POINTER(c_int), c_int]),
    "tl_time_tasks": (None, [c_void_p, POINTER(Timeline)]),
    "tl_packed_size": (c_size_t, [POINTER(Part)]),
    "tl_pack": (None, [c_void_p, POINTER(Repacking), c_int]),
    "tl_run": (c_bool, [c_void_p, c_void_p, c_int, POINTER(Step)]),
    "tl_sample": (c_bool, [c_void_p, POINTER(Sampling)]),
}


@cache
def library() -> Any:
    """None if it was not built. Calls into it release the interpreter lock."""
    spec = find_spec(f"{__package__}._kernels")
    if spec is None:
        return None
    loaded = ctypes.CDLL(spec.origin)
    for name, (result, arguments) in _SIGNATURES.items():
        getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, arguments
    if loaded.tl_layout() != sum(map(ctypes.sizeof, (Op, Part, Step, Sampling))):
        raise StartupError("The C kernels were built from other sources than these. Install tokenloom again.")
    return loaded


def builds() -> dict[str, Any]:
    """Those of the kernels that this CPU runs, fastest first. Builds for one instruction set give the same bits."""
    pointers = itertools.takewhile(bool, map(library().tl_isa, itertools.count())) if library() else ()
    return {pointer.contents.build.decode(): pointer.contents for pointer in pointers}


def instruction_sets() -> dict[str, Any]:
    """The fastest build of each, by name, fastest first."""
    fastest: dict[str, Any] = {}
    for build in builds().values():
        fastest.setdefault(build.name.decode(), build)
    return fastest
