"""The operations in C: packed weights, a fixed order for every sum, and one call for a whole forward pass."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloom.host import free_memory
from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.packing import FORMATS, Packed, Packer, pages, round_up
from tokenloom.kernels.cpu.program import Program, Slot
from tokenloom.kernels.ops import HOST_CACHE_SHARE, Activation, Attention, Norm
from tokenloom.kernels.step import BLOCK, Draw, Pick, Step


def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first; none if the extension was not built."""
    return list(native.instruction_sets())


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _norm(norm: Norm | None) -> Any:
    return native.Norm(_address(norm.weight), _address(norm.bias), norm.eps, norm.centered) if norm else native.Norm()


def _draw(draw: Draw) -> tuple[Any, ...]:
    arrays = [None if each is None else each.ctypes.data for each in (draw.edit_ids, draw.edits, draw.mask)]
    edits = 0 if draw.edit_ids is None else len(draw.edit_ids)
    return (
        *arrays,
        draw.uniform,
        draw.top_p,
        draw.temperature,
        draw.min_p,
        draw.token,
        edits,
        draw.top_k,
        draw.logprobs,
    )


class CpuKernels:
    """For one thread at a time. torch takes no part in a step, as its threads would compete with ours."""

    repeatable = True
    device = torch.device("cpu")

    def __init__(self, name: str, dtype: torch.dtype, threads: int, quantize: bool = False) -> None:
        self.name = name
        self.dtype = dtype
        self._quantize = quantize
        isa = native.instruction_sets()[name]
        self._packer = Packer(isa, dtype)
        self._context = native.library().tl_open(isa, threads)
        if not self._context:
            raise MemoryError("The kernels could not start.")
        weakref.finalize(self, native.library().tl_close, self._context).atexit = False  # a step may be running then

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, table: bool = False) -> Packed:
        return self._packer.pack(weight, bias, gated, self._quantize and not table)

    def allocate(self, layers: int, kv_heads: int, head_size: int, blocks: int) -> Sequence[Tensor]:
        block_bytes = BLOCK * round_up(head_size, 16) * self.dtype.itemsize
        shape = torch.Size((-(-blocks // native.SHELF), layers, 2, kv_heads, native.SHELF, block_bytes))
        return pages(shape.numel()).view(shape).unbind(1)

    def free_memory(self) -> int:
        return free_memory()

    def cache_room(self, rehearse: Callable[[], object]) -> int:
        return int(free_memory() * HOST_CACHE_SHARE)

    def compile(self, forward: Callable[[Program], Slot]) -> Callable[[Step], Tensor]:
        program = Program(self._context, owner=self)
        program.finish(forward(program))
        return program

    def embed(self, batch: Program, tokens: Packed, positions: Packed | None) -> Slot:
        target = Slot(batch, tokens.matrix.inputs, False)
        tables = {"matrix": tokens.matrix, "positions": positions.matrix if positions else native.Matrix()}
        return batch.record(native.EMBED, None, target, tokens, positions, **tables)

    def project(
        self,
        x: Slot,
        matrix: Packed,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Slot | None = None,
    ) -> Slot:
        target = residual or Slot(x.program, matrix.outputs, x.outputs_only)
        fields = {"activation": native.ACTIVATIONS.index(activation), "residual": residual is not None}
        return x.program.record(
            native.PROJECT, x, target, matrix, norm, matrix=matrix.matrix, norm=_norm(norm), **fields
        )

    def attend(self, batch: Program, qkv: Slot, attention: Attention, cache: Tensor) -> Slot:
        described = native.Attention(
            keys=_address(cache[0, 0]),
            values=_address(cache[0, 1]),
            rotary=_address(attention.rotary),
            query_norm=_norm(attention.query_norm),
            key_norm=_norm(attention.key_norm),
            shelf_stride=cache.stride(0) // cache.shape[-1],
            format=FORMATS[self.dtype],
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_size=attention.head_size,
            rotated=0 if attention.rotary is None else 2 * attention.rotary.shape[2],
            window=attention.window,
            scale=attention.scale,
        )
        target = Slot(batch, attention.heads * attention.head_size, False)
        return batch.record(native.ATTEND, qkv, target, attention, cache, attention=described)

    def outputs(self, batch: Program, x: Slot) -> Slot:
        return batch.record(native.OUTPUTS, x, Slot(batch, x.width, True))

    def sample(self, logits: Tensor, size: int, draws: Sequence[Draw]) -> list[Pick]:
        count = len(draws)
        packed, picks = (native.Draw * count)(*map(_draw, draws)), (native.Pick * count)()
        rows = (logits.data_ptr(), logits.stride(0), logits.shape[1])
        if not native.library().tl_sample(self._context, *rows, size, packed, picks, count):
            raise MemoryError("The kernels could not allocate their scratch space.")
        results = []
        for draw, pick in zip(draws, picks, strict=True):
            if draw.logprobs < 0 or pick.token < 0:
                results.append(Pick(pick.token))
            else:
                top = min(draw.logprobs, size)
                results.append(
                    Pick(pick.token, pick.logprob, list(zip(pick.top_ids[:top], pick.top_logprobs[:top], strict=True)))
                )
        return results
