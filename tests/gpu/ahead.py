"""Compile the kernels for a card that is not here, at real models' shapes: python -m tests.gpu.ahead 90 [CASE ...]

The real launch code runs on tensors without data, so each kernel is specialized just as it would be on a card.
A CASE is any part of a name in CASES, and "" is all of them. Prints a line of JSON for each distinct kernel, with its
shared memory, its registers and the bytes that it spills.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial, partialmethod
from types import SimpleNamespace
from typing import get_args

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.gpu.weights import KINDS, random_weight
from tokenloom.kernels import packed
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.cuda.card import Card
from tokenloom.kernels.cuda.rows import combine
from tokenloom.kernels.cuda.tuned import Adapters, Rows, Tuned
from tokenloom.kernels.ops import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    LatentAttention,
    Norm,
    Routing,
    StateSpace,
)
from tokenloom.kernels.packed import Matrix
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.kernels.sampling import SamplingBatch, SamplingRow
from tokenloom.kernels.step import Chunk, Step
from tokenloom.kernels.weights import Linear

BF16, META = torch.bfloat16, torch.device("meta")
TILE_ROWS = (1, 64, 4096)  # one for each tile of a product


class Absent(Card):
    def is_hopper(self):
        return triton.runtime.driver.active.get_current_target().arch == 90

    def download(self, words):
        return None


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def rms(size):
    return Norm(empty(size), None, 1e-6, False)


def tuned(dtype=BF16, repeatable=True):
    return Tuned(Absent(META, 1), dtype, repeatable)


def rows(count, width, dtype=BF16):
    return Rows(empty(count, width, dtype=dtype), Adapters(empty(count, dtype=torch.int32)))


def batch(counts):
    return tuned().upload(Step([Chunk(0, [0] * 2048, 600, 600 + count, range(128)) for count in counts]))


def weight(kind, *shape, dtype=BF16):
    if kind == "plain":
        return empty(*shape, dtype=dtype)
    (row,) = packed.pack([Linear(random_weight(kind, 1, shape[-1]))], torch.device("cpu"), dtype).weights
    planes, fields = (empty(*shape[:-1], x.shape[1], dtype=x.dtype) for x in (row.planes, row.fields))
    return replace(row, planes=planes, fields=fields, grid=None if row.grid is None else row.grid.to(META))


def cache_of(attention, dtype, int8):
    return ReferenceKernels(META, dtype).allocate([replace(attention.keeps, int8=int8)], CacheSize(128, 128))[0]


def attend(heads, kv_heads, size, dtype=BF16, counts=(1, 200), window=0, int8=False, **options):
    attention = Attention(heads, kv_heads, size, 0.1, window, empty(2048, 2, size // 2), **options)
    qkv = rows(sum(counts), (heads + 2 * kv_heads) * size, dtype)
    tuned(dtype).attend(batch(counts), qkv, attention, cache_of(attention, dtype, int8))


def attend_latent(heads=20, plain=192, value=256, dtype=BF16, counts=(1, 200), int8=False):
    attention, count = LatentAttention(heads, 0.1, empty(2048, 2, 32), rms(512)), sum(counts)
    matrices = [Matrix([empty(heads, *shape, dtype=dtype)], None, False) for shape in ((512, plain), (value, 512))]
    inputs, cache = (
        (rows(count, heads * (plain + 64), dtype), rows(count, 576, dtype)),
        cache_of(attention, dtype, int8),
    )
    tuned(dtype).attend_latent(batch(counts), *inputs, *matrices, attention, cache)


def encoder(heads, size, patch):
    """A block of an encoder of pictures, whose widths are no powers of two."""
    ops, width, step = tuned(repeatable=False), heads * size, batch([200])
    x = ops.project(
        rows(200, patch, torch.float32), Matrix([weight("GGUF Q8_0", width, patch)], empty(width, dtype=BF16), False)
    )
    ops.normalize(x, Norm(empty(width), empty(width), 1e-6, True))
    rotary, axes = empty(2048, 2, size // 2), empty(size // 2, dtype=torch.int32)
    attention = Attention(heads, heads, size, 0.1, 0, rotary, rotary_axes=axes, shares_cache=True)
    cache = empty(2, 2048, heads, size, dtype=BF16)
    ops.store(step, rows(200, 2 * width), replace(attention, heads=0, shares_cache=False), cache)
    ops.attend(step, x, attention, cache)


def mlp(kind, sizes=TILE_ROWS, dtype=BF16, rank=0):
    adapters = (empty(4, rank, 4096, dtype=dtype), empty(4, 28672, rank, dtype=dtype)) if rank else ()
    matrix = Matrix([weight(kind, 28672, 4096, dtype=dtype)], None, True, *adapters)
    for count in sizes:
        x = replace(rows(count, 4096, torch.float32), addend=empty(count, 4096, dtype=dtype))
        tuned(dtype).project(x, matrix, norm=rms(4096), activation="silu")


def split_product(kind, sizes=TILE_ROWS):
    for count in sizes:
        tuned().project(rows(count, 14336), Matrix([weight(kind, 4096, 14336)], None, False))


def table(kind):
    tuned().embed(batch([8]), Matrix([weight(kind, 128256, 4096)], None, False))


def experts(kind, routing, hidden, inner, sizes, activation="silu"):
    count = routing.experts
    up = Matrix([weight(kind, count, 2 * inner, hidden)], empty(count, 2 * inner, dtype=BF16), True)
    down = Matrix([weight(kind, count, hidden, inner)], empty(count, hidden, dtype=BF16), False)
    for size in sizes:
        tuned().experts(rows(size, hidden), rows(size, count), routing, up, down, activation=activation)


def recurrent(counts=(1, 200)):
    rule, convolution = (
        DeltaRule(16, 32, 128, 128, empty(32), empty(32), rms(128)),
        Convolution(empty(4, 8192), None, "silu"),
    )
    qkv = tuned().convolve(batch(counts), rows(sum(counts), 8192), convolution, empty(9, convolution.keeps.size))
    tuned().delta_rule(batch(counts), qkv, rows(sum(counts), 64), rule, empty(9, rule.keeps.size))


def scan(heads=64, size=64, groups=8, state_size=128, counts=(1, 200)):
    width = heads * size
    space = StateSpace(
        heads, size, groups, state_size, empty(heads), empty(heads), empty(heads), (0.0, math.inf), rms(width)
    )
    xbc, gates = rows(sum(counts), width + 2 * groups * state_size), rows(sum(counts), width + heads)
    tuned().scan(batch(counts), xbc, gates, space, empty(9, space.keeps.size))


def sample(width, count=1):
    ops, draws = tuned(), SamplingBatch.of([SamplingRow(length=count, logprobs=count % 9)] * count, history=[0] * count)
    ops.sample(empty(count, width), width - 256, draws)
    ops.upload(Step([Chunk(0, [-1], 0, 1, [0])] * count))


def other_options():
    """Branches that no case above takes."""
    ops, x, layer_norm = tuned(), rows(8, 2560), Norm(empty(2560), empty(2560), 1e-5, True)
    for activation in get_args(Activation):
        combine(x.values, BF16, activation=activation, gate=x.values)
    ops.add(x, x, norm=layer_norm, scale=0.5)
    ops.add(x, x, scale=0.5)
    ops.multiply(x, rows(8, 1))
    ops.convolve(batch([8]), x, Convolution(empty(3, 2560), empty(2560), None), empty(9, 2 * 2560))
    for options in ({"rotary": None}, {"query_scales": empty(2048), "shares_cache": True}):
        attention = replace(Attention(32, 8, 64, 0.1, 0, empty(2048, 2, 16)), **options)
        ops.attend(batch([8]), rows(8, 48 * 64), attention, empty(2, 2048, 8, 64, dtype=BF16))


def other_sizes():
    """Compiles nothing, after the cases of Llama and of the other mixers."""
    for counts in ((1,), (16,), (1, 1, 3, 16, 64), (1,) * 300):
        attend(32, 8, 128, counts=counts)
        mlp("plain", [sum(counts)])
        recurrent(counts)
        scan(counts=counts)
        sample(128256, len(counts))


TESTED = {
    "Llama 3 8B: attention": partial(attend, 32, 8, 128),
    "Llama 3 8B: bfloat16": partial(mlp, "plain"),
    "Llama 3 8B: int4": partial(mlp, "quantize int4"),
    "Llama 3 8B: bfloat16, split": partial(split_product, "plain"),
    "Llama 3 8B: int4, split": partial(split_product, "quantize int4"),
    "Llama 3 8B: FP8": partial(mlp, "FP8 in blocks", [1]),
    "Llama 3 8B: IQ4_NL": partial(mlp, "IQ4_NL", [4096]),
    "Llama 3 8B: Q6_K, split": partial(split_product, "GGUF Q6_K", [4096]),
    "Llama 3 8B: IQ2_XS": partial(mlp, "GGUF IQ2_XS", [1]),
    "Llama 3 8B: a table in Q5_K": partial(table, "GGUF Q5_K"),
    "Llama 3 8B: adapters": partial(mlp, "plain", [1], rank=32),
    "Llama 3 8B: sampler": partial(sample, 128256),
    "Gemma 2 9B: attention": partial(attend, 16, 8, 256, soft_cap=50.0),
    "Gemma 3: sampler": partial(sample, 262144),
    "Gemma 4 31B: attention": partial(attend, 32, 4, 512, query_norm=rms(512), key_norm=rms(512), value_norm=rms(512)),
    "gpt-oss-20b: experts": partial(experts, "safetensors MXFP4", Routing(32, 4), 2880, 2880, [1], "clamped_swiglu"),
    "Qwen3.5 35B: attention": partial(attend, 16, 2, 256, query_norm=rms(256), key_norm=rms(256)),
    "Qwen3-Next: recurrent layers": recurrent,
    "Nemotron 3 Nano: Mamba-2": scan,
    "GLM-4.7-Flash: latent attention": attend_latent,
    "Llama 3 8B, int8 cache: attention": partial(attend, 32, 8, 128, int8=True),
    "Qwen3.5 35B, int8 cache: attention": partial(attend, 16, 2, 256, int8=True),
    "GLM-4.7-Flash, int8 cache: latent attention": partial(attend_latent, int8=True),
    "Qwen3-VL: the encoder": partial(encoder, 16, 72, 1536),
    "other sizes": other_sizes,
}
CASES = TESTED | {
    "gpt-oss-20b: attention": partial(attend, 64, 8, 64, sinks=empty(64)),
    "gpt-oss-20b: experts, prefill": partial(
        experts, "safetensors MXFP4", Routing(32, 4), 2880, 2880, [512, 4096], "clamped_swiglu"
    ),
    "Qwen2.5 7B: attention": partial(attend, 28, 4, 128),
    "Phi-3 mini: attention": partial(attend, 32, 32, 96),
    "GPT-J: attention": partial(attend, 16, 16, 256, torch.float16),
    "Qwen3-Next: experts": partial(experts, "plain", Routing(512, 10), 2048, 512, [1, 4096]),
    "GLM-4.5-Air: experts": partial(
        experts, "plain", Routing(128, 8, "sigmoid", True, empty(128), 8, 4), 4096, 1408, [4096]
    ),
    "Granite 3B-A800M: experts": partial(experts, "plain", Routing(40, 8), 1536, 512, [1, 256]),
    "Granite 4 H Small: Mamba-2": partial(scan, 128, 64, 1),
    "Nemotron-H 56B: Mamba-2": partial(scan, 256, 64, 8, 256),
    "Nemotron Nano 9B v2: Mamba-2": partial(scan, 128, 80),
    "DeepSeek-V3: latent attention": partial(attend_latent, 128, 128, 128),
    "float32: latent attention": partial(attend_latent, dtype=torch.float32),
    "Llama 4 Scout: attention": partial(attend, 40, 8, 128, window=8192, chunked=True),
    "gpt-oss-20b, int8 cache: attention": partial(attend, 64, 8, 64, int8=True, sinks=empty(64)),
    "Qwen2.5 7B, int8 cache: attention": partial(attend, 28, 4, 128, int8=True),
    "Phi-3 mini, int8 cache: attention": partial(attend, 32, 32, 96, int8=True),
    "Gemma 2 9B, int8 cache: attention": partial(attend, 16, 8, 256, int8=True, soft_cap=50.0),
    "Gemma 4 31B, int8 cache: attention": partial(attend, 32, 4, 512, int8=True),
    "Qwen2.5-VL: the encoder": partial(encoder, 16, 80, 1184),
    "Pixtral: the encoder": partial(encoder, 16, 64, 608),
    "other options": other_options,
    **{f"{kind}, all tiles": partial(mlp, kind) for kind in KINDS},
    **{f"{kind}, all tiles, in pieces": partial(split_product, kind) for kind in KINDS},
    **{f"{kind}, as a table": partial(table, kind) for kind in KINDS},
    **{f"float32: heads of {size}": partial(attend, 8, 2, size, torch.float32) for size in (64, 128, 256, 512)},
    **{f"float32: {kind}": partial(mlp, kind, [1], torch.float32) for kind in ("plain", "Q4_K")},
}


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    used = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    code = kernel.asm["ttgir"]
    return {
        "shared": kernel.metadata.shared,
        "registers": used["REG"],
        "spilled": used["STACK"] + used["LOCAL"],
        # The matrix unit's instruction, and how a thread's inputs are laid out for it, decide the order of a sum.
        "order": sorted({*re.findall(r"versionMajor = \d|kWidth = \d+", code)}),
    }


def main(capability, cases):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    launch, seen = JITFunction.run, set()

    def compile_only(self, *args, grid, warmup, case, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            facts = {"case": case, "kernel": kernel.name}
            print(json.dumps(facts | resources(kernel)), flush=True)

    for case in cases:
        JITFunction.run = partialmethod(compile_only, case=case)
        CASES[case]()


if __name__ == "__main__":
    torch.manual_seed(0)
    wanted = sys.argv[2:]
    main(int(sys.argv[1]), [case for case in CASES if any(word in case for word in wanted)] if wanted else TESTED)
