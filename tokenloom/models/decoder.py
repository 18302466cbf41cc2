"""The one decoder that runs every family."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, cast

from tokenloom.errors import PredictionHeadError, StartupError
from tokenloom.kernels.cache import CacheLayout, CacheSize, CacheSpec, LayerCache, State
from tokenloom.kernels.cpu import CpuKernels
from tokenloom.kernels.cpu.image import image_of
from tokenloom.kernels.cpu.program import Program
from tokenloom.kernels.ops import Batch, Cache, DeviceArray, Kernels, Matrix, Norm, Rows
from tokenloom.kernels.precision import Precision
from tokenloom.kernels.step import BLOCK, Chunk, Step
from tokenloom.kernels.weights import Linear
from tokenloom.models.architecture import Architecture, Head
from tokenloom.models.layers.part import ForwardPass
from tokenloom.models.layers.prediction import Predictor
from tokenloom.models.model import Task
from tokenloom.models.reader import Projection, Reader, TensorSource
from tokenloom.models.traced import TracedDecoder
from tokenloom.weak import weakly


class Decoder(Generic[Batch, Rows, Matrix, Cache]):
    paged = chunkable = True
    task: Task = "generate"

    def __init__(
        self,
        architecture: Architecture,
        source: TensorSource,
        kernels: Kernels[Batch, Rows, Matrix, Cache],
        context: int,
        *,
        bidirectional: bool = False,
        quantize: str | None = None,
        int8_cache: bool = False,
    ) -> None:
        """`quantize` is what the kernels do to the matrices that they pack."""
        self.architecture = architecture
        self.kernels = kernels
        self.width = architecture.width
        self.context = context
        self.bidirectional = bidirectional
        switch = architecture.rotary_switch
        self.rotary_switch = switch if switch and switch < context else None

        for pattern in architecture.unread:
            source.ignore(pattern)
        top = Reader(source, kernels, architecture.hidden, context)
        read = top.under(_root(architecture, source))
        self._final_norm = read.optional_norm(architecture.final_norm)
        self._tokens, head_after = _load_ends(architecture, top, read, quantize)
        self._head = head_after(self._final_norm)
        self._positions = None
        if architecture.positions:
            self._positions = kernels.pack(read.linears([architecture.positions], read.hidden), table=True)
        self._embedding_norm = read.optional_norm(architecture.embedding_norm)
        self._layer_inputs = architecture.layer_inputs.load(read) if architecture.layer_inputs else None
        count, prediction_head = len(architecture.layers), architecture.prediction_head
        last = None if prediction_head else count - 1  # a prediction head reads every row's result
        self._layers = [
            layer.load(read.under(f"{architecture.layer_prefix}.{index}.", index), last=index == last)
            for index, layer in enumerate(architecture.layers)
        ]
        self.sparsity = max(read.sparsities)
        recurrent = any(isinstance(spec, State) for spec in read.cache_specs)
        try:
            self._predictor = Predictor(prediction_head, top, count) if prediction_head else None
        except StartupError as error:
            raise PredictionHeadError(str(error)) from error
        self._draft_head = head_after(self._predictor.final_norm) if self._predictor else self._head
        self._cache_specs = [
            spec if isinstance(spec, State) else replace(spec, int8=int8_cache) for spec in read.cache_specs
        ]
        layout = _cache_layout(self._cache_specs, kernels.precision)
        self.cache_layout = replace(layout, optional_state=bool(prediction_head) and not recurrent)
        self.token_bytes = self.cache_layout.token_bytes + self.cache_layout.window_token_bytes

    def _forward(self, batch: Batch) -> Rows:
        ops = self.kernels
        x = ops.embed(batch, self._tokens, self._positions, scale=self.architecture.embedding_scale)  # [rows, hidden]
        if self._embedding_norm:
            x = ops.normalize(x, self._embedding_norm)
        parts = 1 + self.architecture.deep_inputs
        x = ops.overlay(batch, x, 0, parts)
        step = ForwardPass(batch, self._caches, self._layer_inputs(batch, x) if self._layer_inputs else ())
        tokens = self._predictor.token_rows(x) if self._predictor else x
        for part, layer in enumerate(self._layers, 1):
            x = layer(step, x)
            if part < parts:
                x = ops.overlay(batch, x, part, parts)
        if self._predictor and self._final_norm:
            self._predictor.follow(step, tokens, ops.normalize(x, self._final_norm))
            x = ops.outputs(batch, x)
        return self._head(x)  # [output rows, width]

    def _draft(self, batch: Batch) -> Rows:
        assert self._predictor
        x = self.kernels.embed(batch, self._tokens, scale=self.architecture.embedding_scale)
        return self._draft_head(self._predictor.draft(ForwardPass(batch, self._caches), self._predictor.token_rows(x)))

    def cache_room(self, rows: int, outputs: int) -> int:
        def rehearse() -> DeviceArray:
            length = min(rows, self.context)
            blocks, count = range(-(-length // BLOCK)), -(-rows // length)
            self.allocate(CacheSize(len(blocks), len(blocks), 1))
            wanted = min(length, -(-outputs // count))
            return self.extend([Chunk(i, [0] * length, 0, length, blocks, outputs=wanted) for i in range(count)])

        return self.kernels.cache_room(rehearse)

    def allocate(self, size: CacheSize) -> Sequence[LayerCache]:
        self._caches: Sequence[Cache] = ()  # a rehearsal's cache makes way first
        self._caches = self.kernels.allocate(self._cache_specs, size)
        self._drafting = [self.kernels.compile_drafting(weakly(self._draft))] if self._predictor else []
        self._run = self.kernels.compile(weakly(self._forward))
        return list(map(LayerCache, self._cache_specs, self._caches))

    def extend(self, chunks: Sequence[Chunk]) -> DeviceArray:
        return self._run(Step(chunks))

    def predict(self, chunks: Sequence[Chunk]) -> DeviceArray:
        return self._drafting[0](Step(chunks))

    def release(self, sequence: int) -> None:
        """Nothing to free: the cache manager owns this model's blocks and states."""

    def traced(self) -> TracedDecoder:
        """The same model as plain data, if it is on the C kernels. The two share their weights."""
        self.allocate(CacheSize(1, 1, 1))
        return TracedDecoder(
            kernels=cast(CpuKernels, self.kernels),
            image=image_of(cast(list[Program], [self._run, *self._drafting]), cast(Sequence[Any], self._caches)),
            cache_specs=self._cache_specs,
            cache_layout=self.cache_layout,
            token_bytes=self.token_bytes,
            width=self.width,
            context=self.context,
            rotary_switch=self.rotary_switch,
            sparsity=self.sparsity,
            bidirectional=self.bidirectional,
        )


def _root(architecture: Architecture, source: TensorSource) -> str:
    """A checkpoint with none of the roots gets the first, so that an error gives a weight's usual name."""
    norms = (architecture.final_norm, architecture.embedding_norm)
    names = [architecture.tokens.name, *(norm.name for norm in norms if norm)]
    found = (root for root in architecture.roots for name in names if f"{root}{name}.weight" in source)
    return next(found, architecture.roots[0])


def _load_ends(
    architecture: Architecture,
    top: Reader[Batch, Rows, Matrix, Cache],
    read: Reader[Batch, Rows, Matrix, Cache],
    quantize: str | None,
) -> tuple[Matrix, Callable[[Norm | None], Callable[[Rows], Rows]]]:
    """The token table and, for a given final norm, the head. The two may be one matrix."""
    ops, head = read.kernels, architecture.head
    if head is None:
        table = ops.pack(read.linears([architecture.tokens], read.hidden), table=True)
        return table, lambda norm: lambda x: ops.normalize(x, norm) if norm else x

    embedding, output = _read_tied(architecture, head, top, read)
    table = ops.pack([embedding], table=True)
    if quantize == "int8" and not output.quantized:  # it spares tables, and the head is worth quantizing
        matrix = ops.pack([output])
    else:  # int4 keeps tables in eight bits, which a head needs too
        matrix = table if output is embedding else ops.pack([output], table=True)

    def after(norm: Norm | None) -> Callable[[Rows], Rows]:
        if not head.soft_cap:
            return lambda x: ops.project(x, matrix, norm=norm, scale=head.scale)
        assert norm
        # The head is linear, so its result is divided by the cap if its input is.
        divided = replace(norm, weight=norm.weight * head.scale / head.soft_cap)
        return lambda x: ops.project(x, matrix, norm=divided, activation="tanh", scale=head.soft_cap)

    return table, after


def _read_tied(
    architecture: Architecture,
    head: Head,
    top: Reader[Batch, Rows, Matrix, Cache],
    read: Reader[Batch, Rows, Matrix, Cache],
) -> tuple[Linear, Linear]:
    """One object twice, if the table and the head are equal. A tied matrix is stored under either name, or both."""
    name = next((name for name in head.names if f"{name}.weight" in top), head.names[0])
    has_table, has_head = f"{architecture.tokens.name}.weight" in read, f"{name}.weight" in top
    if not head.tied or (has_table and has_head):
        (embedding,) = read.linears([architecture.tokens], read.hidden)
        (output,) = top.linears([Projection(name, architecture.width, head.bias)], read.hidden)
    else:
        owner, stored = (top, Projection(name, architecture.width)) if has_head else (read, architecture.tokens)
        weight = owner.linears([stored], read.hidden)[0].weight
        bias = top.tensor(f"{name}.bias", architecture.width) if head.bias else None
        embedding = Linear(weight, None, read.adapters(architecture.tokens, read.hidden))
        output = Linear(weight, bias, top.adapters(Projection(name, architecture.width), read.hidden))
    equal = embedding.weight is output.weight or (head.tied and embedding.has_values_of(output))
    plain = output.bias is None and not (embedding.adapters or output.adapters)
    return embedding, embedding if equal and plain else output


def _cache_layout(specs: Sequence[CacheSpec], precision: Precision) -> CacheLayout:
    paged = [spec for spec in specs if not isinstance(spec, State)]
    sizes = [(spec.window, spec.tensors * spec.slot_bytes(precision.size, precision.scale_size)) for spec in paged]
    return CacheLayout(
        token_bytes=sum(size for window, size in sizes if not window),
        window=max((spec.window for spec in paged), default=0),
        window_token_bytes=sum(size for window, size in sizes if window),
        state_bytes=sum(4 * spec.size for spec in specs if isinstance(spec, State)),
        abridges=any(isinstance(spec, State) and spec.abridges for spec in specs),
    )
