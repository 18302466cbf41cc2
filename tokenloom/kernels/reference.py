"""The operations in plain torch: what the tuned kernels are tested against, and what serves without them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.host import free_memory
from tokenloom.kernels.ops import HOST_CACHE_SHARE, Activation, Attention, Norm
from tokenloom.kernels.reference_sampler import sample
from tokenloom.kernels.step import BLOCK, Chunk, Draw, Pick, Step

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True)
class Dense:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    gated: bool


class RaggedBatch:
    """A step's indices as tensors."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.chunks = step.chunks
        self.tokens = torch.tensor(step.tokens, dtype=torch.long, device=device)
        self.outputs = torch.tensor(step.outputs, dtype=torch.long, device=device)
        self.positions = torch.cat([torch.arange(chunk.start, chunk.stop) for chunk in self.chunks]).to(device)
        self.read = [_slots(chunk).to(device) for chunk in self.chunks]
        self.write = torch.cat([slots[chunk.start :] for chunk, slots in zip(self.chunks, self.read, strict=True)])


def _slots(chunk: Chunk) -> Tensor:
    return (torch.tensor(chunk.blocks)[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[: chunk.stop]


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.centered:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].unbind(2)  # [rows, 1, r / 2]
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


class ReferenceKernels:
    """Activations are float32 between operations; products and the cache are in `dtype`."""

    name = "reference"
    repeatable = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, table: bool = False) -> Dense:
        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

        return Dense(copy(weight), None if bias is None else copy(bias), gated)

    def allocate(self, layers: int, kv_heads: int, head_size: int, blocks: int) -> Sequence[Tensor]:
        shape = (2, blocks * BLOCK, kv_heads, head_size)
        return [torch.empty(shape, dtype=self.dtype, device=self.device) for _ in range(layers)]

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else free_memory()

    def cache_room(self, rehearse: Callable[[], object]) -> int:
        return int(self.free_memory() * HOST_CACHE_SHARE)

    def compile(self, forward: Callable[[RaggedBatch], Tensor]) -> Callable[[Step], Tensor]:
        return lambda step: forward(RaggedBatch(step, self.device))

    def embed(self, batch: RaggedBatch, tokens: Dense, positions: Dense | None) -> Tensor:
        x = tokens.weight[batch.tokens].float()
        return x if positions is None else x + positions.weight[batch.positions]

    def project(
        self,
        x: Tensor,
        matrix: Dense,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = functional.linear(normalize(x, norm).to(self.dtype), matrix.weight, matrix.bias).float()
        if activation and matrix.gated:
            gate, up = y.chunk(2, -1)
            y = ACTIVATIONS[activation](gate) * up
        elif activation:
            y = ACTIVATIONS[activation](y)
        return y if residual is None else residual + y

    def attend(self, batch: RaggedBatch, qkv: Tensor, attention: Attention, cache: Tensor) -> Tensor:
        heads = [attention.heads, attention.kv_heads, attention.kv_heads]
        q, k, v = qkv.unflatten(1, (-1, attention.head_size)).split(heads, 1)  # [rows, heads, head size]
        q, k = normalize(q, attention.query_norm), normalize(k, attention.key_norm)
        if attention.rotary is not None:
            angles = attention.rotary[batch.positions]
            q, k = _rotate(q, angles), _rotate(k, angles)
        cache[:, batch.write] = torch.stack([k, v]).to(self.dtype)
        results = []
        queries = q.to(self.dtype).split([chunk.stop - chunk.start for chunk in batch.chunks])
        for chunk, slots, query in zip(batch.chunks, batch.read, queries, strict=True):
            j = torch.arange(chunk.stop, device=self.device)
            i = j[chunk.start :, None]
            visible = (j <= i) | (j < chunk.prefix)
            if attention.window:
                visible &= j > i - attention.window
            keys, values = cache[:, slots].transpose(1, 2)[:, None]  # [1, key heads, positions, head size]
            mixed = functional.scaled_dot_product_attention(
                query.transpose(0, 1)[None], keys, values, visible, scale=attention.scale, enable_gqa=True
            )
            results.append(mixed[0].transpose(0, 1).flatten(1))
        return torch.cat(results).float()

    def outputs(self, batch: RaggedBatch, x: Tensor) -> Tensor:
        return x[batch.outputs]

    def sample(self, logits: Tensor, size: int, draws: Sequence[Draw]) -> list[Pick]:
        return sample(logits, size, draws)
