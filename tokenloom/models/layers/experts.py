"""The sparse feed-forward: a router sends each row to a few of many gated MLPs."""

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
        return Routing(
            count, self.top_k, self.scores, self.normalize, bias, groups, min(groups, self.top_groups), scales
        )


@dataclass(frozen=True, kw_only=True)
class ExpertWeights:
    """A checkpoint has matrices for each expert, as `<prefix>.<n>.<name>.weight`, or stacks them in two tensors."""

    prefix: str
    size: int  # of an expert's inner layer
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacked: tuple[str, str] | None = None  # `<prefix>.gate_up_proj` and `<prefix>.down_proj` if not given
    transposed: bool = False  # stacked as [experts, inputs, outputs]
    interleaved: bool = False  # in a fused matrix, rows of the gate and of up take turns
    bias: bool = False

    def load(self, read: Reader[Batch, Rows, Matrix, Cache], count: int) -> tuple[Matrix, Matrix]:
        """All experts' gates and up projections, and their down projections."""
        gate_name, up_name, down_name = self.names
        up_stack, down_stack = self.stacked or (f"{self.prefix}.gate_up_proj", f"{self.prefix}.down_proj")

        def has(expert: int, name: str) -> bool:
            return f"{self.prefix}.{expert}.{name}.weight" in read

        def own(expert: int, name: str, outputs: int, inputs: int) -> Linear:
            return read.linears([Projection(f"{self.prefix}.{expert}.{name}", outputs, self.bias)], inputs)[0]

        def from_stack(expert: int, name: str, stack: str, outputs: int, inputs: int) -> Linear:
            shape = (inputs, outputs) if self.transposed else (outputs, inputs)
            weight = read.tensor(stack, count, *shape)[expert]
            bias = read.tensor(f"{stack}_bias", count, outputs)[expert] if self.bias else None
            adapters = read.adapters(Projection(f"{self.prefix}.{expert}.{name}", outputs), inputs)
            return Linear(weight.T if self.transposed else weight, bias, adapters)

        def gate_and_up(expert: int) -> list[Linear]:
            if has(expert, gate_name):
                return [own(expert, name, self.size, read.hidden) for name in (gate_name, up_name)]
            if has(expert, "gate_up_proj"):
                fused = own(expert, "gate_up_proj", 2 * self.size, read.hidden)
            else:
                fused = from_stack(expert, "gate_up_proj", up_stack, 2 * self.size, read.hidden)
            return [fused[0::2], fused[1::2]] if self.interleaved else [fused[: self.size], fused[self.size :]]

        def down(expert: int) -> list[Linear]:
            if has(expert, down_name):
                return [own(expert, down_name, read.hidden, self.size)]
            return [from_stack(expert, down_name, down_stack, read.hidden, self.size)]

        pack = read.kernels.pack_experts
        return pack(map(gate_and_up, range(count)), count, gated=True), pack(map(down, range(count)), count)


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
        up, down = self.experts.load(read, routing.experts)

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
