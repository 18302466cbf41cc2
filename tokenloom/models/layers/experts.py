"""The sparse feed-forward: a router sends each row to a few of many MLPs."""

from dataclasses import dataclass
from typing import Literal

from tokenloom.errors import StartupError
from tokenloom.kernels.ops import Activation, Batch, Cache, Matrix, Routing, Rows
from tokenloom.kernels.weights import Linear
from tokenloom.models.layers.part import Forward, ForwardPass
from tokenloom.models.reader import AnyNorm, Projection, Reader


@dataclass(frozen=True, kw_only=True)
class Router:
    """The options that it shares with the kernels' `Routing` are explained there."""

    logits: Projection  # one output for each expert
    top_k: int
    norm: AnyNorm | None = None  # if it is not the experts' own
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    bias: str | None = None
    groups: int = 1
    top_groups: int = 1
    scale: float | str = 1.0  # of the final weights: a number, or the name of one for each expert
    weighs_inputs: bool = False

    def describe(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Routing:
        count, groups = self.logits.outputs, self.groups if self.top_groups < self.groups else 1
        eligible = count // groups * min(groups, self.top_groups)
        if count % groups or (groups > 1 and count < 2 * groups) or not 0 < self.top_k <= eligible:
            raise StartupError(f"The config cannot choose {self.top_k} of {count} experts in {self.groups} group(s).")
        scales = None
        if isinstance(self.scale, str):
            scales = read.floats(self.scale, count)
        elif self.scale != 1:
            scales = read.on_device([self.scale] * count)
        bias = read.floats(self.bias, count) if self.bias else None
        top_groups = min(groups, self.top_groups)
        read.sparsities.append(count // max(1, self.top_k))
        return Routing(
            count, self.top_k, self.scores, self.normalize, bias, groups, top_groups, scales, self.weighs_inputs
        )


@dataclass(frozen=True, kw_only=True)
class ExpertWeights:
    """A checkpoint has matrices for each expert, as `<prefix>.<n>.<name>.weight`, or stacks them in two tensors."""

    prefix: str
    size: int  # of an expert's inner layer
    names: tuple[str | None, str, str] = ("gate_proj", "up_proj", "down_proj")  # the gate may be missing
    stacked: tuple[str, str] | None = None  # `<prefix>.gate_up_proj` and `<prefix>.down_proj` if not given
    transposed: bool | None = False  # stacked as [experts, inputs, outputs]. If None, the shapes tell.
    interleaved: bool = False  # in a fused matrix, rows of the gate and of up take turns
    bias: bool = False

    def load(self, read: Reader[Batch, Rows, Matrix, Cache], count: int, width: int) -> tuple[Matrix, Matrix]:
        """All experts' gates and up projections, and their down projections, for rows of this width."""
        gate_name, up_name, down_name = self.names
        up_stack, down_stack = self.stacked or (f"{self.prefix}.gate_up_proj", f"{self.prefix}.down_proj")

        def has(expert: int, name: str) -> bool:
            return f"{self.prefix}.{expert}.{name}.weight" in read

        def own(expert: int, name: str, outputs: int, inputs: int) -> Linear:
            return read.linears([Projection(f"{self.prefix}.{expert}.{name}", outputs, self.bias)], inputs)[0]

        def from_stack(expert: int, name: str, stack: str, outputs: int, inputs: int) -> Linear:
            transposed = self.transposed
            if transposed is None:
                transposed = read.source.tensor(read.prefix + stack).shape[1:] != (outputs, inputs)
            shape = (inputs, outputs) if transposed else (outputs, inputs)
            weight = read.tensor(stack, count, *shape)[expert]
            bias = read.tensor(f"{stack}_bias", count, outputs)[expert] if self.bias else None
            adapters = read.adapters(Projection(f"{self.prefix}.{expert}.{name}", outputs), inputs)
            return Linear(weight.T if transposed else weight, bias, adapters)

        def alone(expert: int, name: str, stack: str, outputs: int, inputs: int) -> Linear:
            if has(expert, name):
                return own(expert, name, outputs, inputs)
            return from_stack(expert, name, stack, outputs, inputs)

        def gate_and_up(expert: int) -> list[Linear]:
            if gate_name is None:
                return [alone(expert, up_name, up_stack, self.size, width)]
            if has(expert, gate_name):
                return [own(expert, name, self.size, width) for name in (gate_name, up_name)]
            fused = alone(expert, "gate_up_proj", up_stack, 2 * self.size, width)
            return [fused[0::2], fused[1::2]] if self.interleaved else [fused[: self.size], fused[self.size :]]

        def down(expert: int) -> list[Linear]:
            return [alone(expert, down_name, down_stack, width, self.size)]

        pack, gated = read.kernels.pack_experts, gate_name is not None
        return pack(map(gate_and_up, range(count)), count, gated=gated), pack(map(down, range(count)), count)


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts:
    norm: AnyNorm
    router: Router
    experts: ExpertWeights
    activation: Activation
    output_scale: float = 1.0

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        ops, norm, routing = read.kernels, read.norm(self.norm), self.router.describe(read)
        router_norm = read.optional_norm(self.router.norm) or norm
        router = read.matrix([self.router.logits], read.hidden, precise=True)
        up, down = self.experts.load(read, routing.experts, read.hidden)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            logits = ops.project(x, router, norm=router_norm)
            return ops.experts(
                x,
                logits,
                routing,
                up,
                down,
                activation=self.activation,
                norm=norm,
                scale=self.output_scale,
                residual=residual,
            )

        return forward


@dataclass(frozen=True, kw_only=True)
class LatentExperts:
    """Experts that work on narrower rows than the router reads: widen(experts(narrow(x)))."""

    norm: AnyNorm
    router: Router
    narrow: Projection
    experts: ExpertWeights
    activation: Activation
    widen: Projection

    def load(self, read: Reader[Batch, Rows, Matrix, Cache]) -> Forward[Batch, Rows, Cache]:
        ops, norm, routing, width = read.kernels, read.norm(self.norm), self.router.describe(read), self.narrow.width
        router = read.matrix([self.router.logits], read.hidden, precise=True)
        narrow = read.matrix([self.narrow], read.hidden)
        up, down = self.experts.load(read, routing.experts, width)
        widen = read.matrix([self.widen], width)

        def forward(step: ForwardPass[Batch, Rows, Cache], x: Rows, residual: Rows | None) -> Rows:
            logits, latent = ops.project(x, router, norm=norm), ops.project(x, narrow, norm=norm)
            mixed = ops.experts(latent, logits, routing, up, down, activation=self.activation)
            return ops.project(mixed, widen, residual=residual)

        return forward
