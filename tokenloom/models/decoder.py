"""The one decoder that runs every family."""

from collections.abc import Sequence

from torch import Tensor

from tokenloom.kernels.ops import Batch, Cache, Kernels, Rows
from tokenloom.kernels.step import BLOCK, Chunk, Step
from tokenloom.models.families import Architecture
from tokenloom.models.weights import Weights


class Decoder:
    paged = True

    def __init__(
        self, architecture: Architecture, weights: Weights, kernels: Kernels, context: int, bidirectional: bool = False
    ) -> None:
        self.architecture = architecture
        self.weights = weights
        self.kernels = kernels
        self.width = architecture.width
        self.context = context
        self.bidirectional = bidirectional
        self.chunkable = not bidirectional
        per_layer = 2 * architecture.kv_heads * architecture.head_size * kernels.dtype.itemsize
        self.token_bytes = len(weights.layers) * per_layer

    def _forward(self, batch: Batch) -> Rows:
        ops, weights, shape = self.kernels, self.weights, self.architecture
        x = ops.embed(batch, weights.tokens, weights.positions)  # [rows, hidden]
        for layer, cache in zip(weights.layers, self._caches, strict=True):
            qkv = ops.project(x, layer.qkv, norm=layer.attention_norm)
            mixed = ops.attend(batch, qkv, layer.attention, cache)  # [rows, heads * head size]
            if layer is weights.layers[-1]:
                # With the last keys and values cached, only the rows that need logits matter.
                x, mixed = ops.outputs(batch, x), ops.outputs(batch, mixed)
            if not shape.parallel:
                x = ops.project(mixed, layer.out, residual=x)
            inner = ops.project(x, layer.up, norm=layer.mlp_norm, activation=shape.activation)
            if shape.parallel:
                x = ops.project(mixed, layer.out, residual=x)
            x = ops.project(inner, layer.down, residual=x)
        return ops.project(x, weights.head, norm=weights.final_norm)  # [output rows, width]

    def cache_room(self, rows: int, outputs: int) -> int:
        def rehearse() -> Tensor:
            length = min(rows, self.context)
            blocks, count = range(-(-length // BLOCK)), -(-rows // length)
            self.allocate(len(blocks))
            wanted = min(length, -(-outputs // count))
            return self.extend([Chunk(i, [0] * length, 0, length, blocks, outputs=wanted) for i in range(count)])

        return self.kernels.cache_room(rehearse)

    def allocate(self, blocks: int) -> None:
        shape = self.architecture
        self._caches: Sequence[Cache] = ()  # a rehearsal's cache makes way first
        self._caches = self.kernels.allocate(len(self.weights.layers), shape.kv_heads, shape.head_size, blocks)
        self._run = self.kernels.compile(self._forward)

    def extend(self, chunks: Sequence[Chunk]) -> Tensor:
        return self._run(Step(chunks))

    def release(self, sequence: int) -> None:
        """Everything is in the blocks."""
