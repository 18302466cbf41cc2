"""Short programs that take their rows from the caller, as an encoder's are."""

from collections.abc import Callable, Sequence

from tokenloom.kernels.cpu.program import Program, Slot
from tokenloom.kernels.ops import Floats
from tokenloom.kernels.step import Step


class Stages(Program):
    """Only one runs at a time, so all of them share their activations' memory. Trace them all before the first run."""

    def trace(self, forward: Callable[..., Slot], widths: Sequence[int]) -> Callable[..., Floats]:
        slots = [Slot(self, width, False) for width in widths]
        self.finish(forward(self, *slots))
        code, result, sources, self._ops = self.code, self.result, [slot.index for slot in slots], []

        def run(step: Step, *inputs: Floats) -> Floats:
            self.code, self.result = code, result
            self._reserve(len(step.tokens), 0)
            for source, rows in zip(sources, inputs, strict=True):
                self._buffers[source][: len(step.tokens)] = rows
            return self(step)

        return run
