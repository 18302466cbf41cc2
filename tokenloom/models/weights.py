"""Read a family's weights into the one layout that the decoder runs."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from tokenloom.errors import StartupError
from tokenloom.kernels.ops import Attention, Kernels, Matrix, Norm
from tokenloom.models.families import Architecture


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def tensor(self, name: str) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    out: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Weights:
    tokens: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix


class WeightReader:
    """Shapes are checked against the config here, because the kernels trust them."""

    def __init__(self, source: TensorSource, architecture: Architecture, kernels: Kernels, context: int) -> None:
        self.source = source
        self.shape = architecture
        self.names = architecture.names
        self.kernels = kernels
        self.root = self.names.root if f"{self.names.root}{self.names.final_norm}.weight" in source else ""
        self.rotary = None
        if rotary := architecture.rotary:
            if (size := 2 * len(rotary.frequencies)) > architecture.head_size:
                raise StartupError(f"The config rotates {size} dimensions, and a head has {architecture.head_size}.")
            angles = (torch.arange(context, dtype=torch.float32)[:, None] * rotary.frequencies).double().numpy()
            # Not torch's cosine: with MKL, a process's first call now and then gives one thread's share an error of
            # 1e-4, and answers would differ from one start to the next.
            table = np.stack([np.cos(angles), np.sin(angles)], 1) * rotary.gain
            self.rotary = torch.from_numpy(table).float().to(kernels.device)

    def read(self, *, quantized: bool = False) -> Weights:
        shape, names, pack = self.shape, self.names, self.kernels.pack
        head_name = next((name for name in names.head if f"{name}.weight" in self.source), None)
        table_name = self.root + names.tokens
        if shape.tied and head_name and f"{table_name}.weight" not in self.source:
            table_name = head_name  # a tied matrix is stored once, under either name
        embedding = self._tensor(f"{table_name}.weight", shape.width, shape.hidden)
        tokens = pack(embedding, table=True)
        weight = embedding
        if head_name or not shape.tied:
            weight = self._tensor(f"{head_name or names.head[0]}.weight", shape.width, shape.hidden)
        bias = self._tensor(f"{names.head[0]}.bias", shape.width) if "head" in shape.biased else None
        shared = shape.tied and bias is None and not quantized and (weight is embedding or weight.equal(embedding))
        head = tokens if shared else pack(weight, bias)
        del embedding, weight
        positions = None
        if names.positions:
            table = self._tensor(f"{self.root}{names.positions}.weight", shape.context, shape.hidden)
            positions = pack(table, table=True)
        progress = tqdm(range(len(shape.scales)), "Loading layers", leave=False, disable=None)
        layers = [self._layer(index) for index in progress]
        return Weights(tokens, positions, layers, self._norm(self.root + names.final_norm, shape.hidden), head)

    def _layer(self, index: int) -> Layer:
        shape, names, pack = self.shape, self.names, self.kernels.pack
        at = f"{self.root}{names.layer}.{index}."
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size

        def linear(parts: tuple[str, ...], outputs: list[int], inputs: int, role: str) -> list[Tensor]:
            """The weight, and the bias if there is one, of several projections stacked."""
            sizes = list(zip(parts, outputs if len(parts) > 1 else [sum(outputs)], strict=True))
            weights = [self._tensor(f"{at}{part}.weight", n, inputs, transposed=names.transposed) for part, n in sizes]
            biases = [self._tensor(f"{at}{part}.bias", n) for part, n in sizes if role in shape.biased]
            return [torch.cat(each) if len(each) > 1 else each[0] for each in (weights, biases) if each]

        attention = Attention(
            shape.heads,
            shape.kv_heads,
            shape.head_size,
            shape.scales[index],
            shape.windows[index],
            self.rotary,
            self._norm(at + names.query_norm, shape.head_size) if names.query_norm else None,
            self._norm(at + names.key_norm, shape.head_size) if names.key_norm else None,
        )
        return Layer(
            self._norm(at + names.attention_norm, shape.hidden),
            pack(*map(self._arrange_qkv, linear(names.qkv, [queries, keys, keys], shape.hidden, "qkv"))),
            attention,
            pack(*linear((names.out,), [shape.hidden], queries, "out")),
            self._norm(at + names.mlp_norm, shape.hidden),
            pack(*linear(names.up, [shape.inner] * len(names.up), shape.hidden, "mlp"), gated=len(names.up) > 1),
            pack(*linear((names.down,), [shape.hidden], shape.inner, "mlp")),
        )

    def _arrange_qkv(self, rows: Tensor) -> Tensor:
        shape = self.shape
        if self.names.qkv_by_head:
            rows = rows.unflatten(0, (shape.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        if shape.rotary and shape.rotary.interleaved:
            # Reordering a head's dimensions alike in queries and keys leaves their products as they were.
            size = 2 * len(shape.rotary.frequencies)
            order = torch.arange(len(rows)).view(-1, shape.head_size)
            rotated = order[: shape.heads + shape.kv_heads, :size]
            rotated.copy_(torch.cat([rotated[:, 0::2], rotated[:, 1::2]], 1))
            rows = rows[order.flatten()]
        return rows

    def _norm(self, name: str, size: int) -> Norm:
        def vector(kind: str) -> Tensor:
            return self._tensor(f"{name}.{kind}", size).to(self.kernels.device, torch.float32, copy=True)

        centered = self.shape.norm == "layer"
        return Norm(vector("weight"), vector("bias") if centered else None, self.shape.eps, centered)

    def _tensor(self, name: str, *shape: int, transposed: bool = False) -> Tensor:
        tensor = self.source.tensor(name)
        expected = shape[::-1] if transposed else shape
        if tensor.shape != expected:
            raise StartupError(f"The weight {name} has shape {tuple(tensor.shape)}, and the config implies {expected}.")
        return tensor.T if transposed else tensor
