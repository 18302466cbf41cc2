"""The most that torch gets out of the machine, and how much of that one user of a real server gets."""

import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from tokenloom.cli.selftest.answers import attempts, start_server, started
from tokenloom.cli.selftest.models import Costs, checkpoint, file_bytes
from tokenloom.cli.selftest.report import Finding
from tokenloom.cli.selftest.shapes import LLAMA_3_8B, Shape
from tokenloom.cli.served import Served
from tokenloom.config import EngineConfig
from tokenloom.host import free_memory
from tokenloom.kernels.choose import card_memory

CHAT = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
_BURST_SECONDS = 0.15


class Scale(NamedTuple):
    shape: Shape  # with the most layers. Its weights are far larger than a processor's caches.
    prompt: int
    answer: int
    read_bytes: int  # for the bandwidth
    side: int  # of the matrices, for the arithmetic


_CPU_SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
_FEWER = {"tie_word_embeddings": True, "num_hidden_layers": 8}
SCALES = {
    "cuda": Scale(LLAMA_3_8B | _FEWER, 2048, 256, 2**30, 8192),
    "cpu": Scale(LLAMA_3_8B | _FEWER | _CPU_SHAPE | {"vocab_size": 16384}, 256, 32, 2**29, 2048),
}


class Limits(NamedTuple):
    bandwidth: float  # bytes a second
    flops: float

    @classmethod
    def measure(cls, device: str) -> "Limits":
        """The better of a sum and a copy, and large products in the faster of bfloat16 and float32."""
        scale = SCALES[device]
        data = torch.rand(scale.read_bytes // 4, device=device)
        copy = partial(torch.empty_like(data).copy_, data)
        bandwidth = data.nbytes * max(_rate(data.sum, device), 2 * _rate(copy, device))
        del data, copy

        def flops(side: int, dtype: torch.dtype) -> float:
            a, b = torch.randn(2, side, side, device=device).to(dtype)
            return 2 * side**3 * _rate(lambda: a @ b.T, device)

        # A CPU without bfloat16 would take minutes over a large product in it.
        narrow = device == "cuda" or flops(256, torch.bfloat16) > flops(256, torch.float32)
        return cls(bandwidth, flops(scale.side, torch.bfloat16 if narrow else torch.float32))

    def finding(self) -> Finding:
        return Finding("limits", "measured", f"torch reaches {_bandwidth(self.bandwidth)} and {_flops(self.flops)}")


def _rate(run: Callable[[], object], device: str) -> float:
    """Runs a second, in the best of three bursts."""

    def burst(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            run()
        torch.get_device_module(device).synchronize()
        return count / (time.perf_counter() - start)

    burst(1)  # libraries load at the first call
    count = 1 + int(_BURST_SECONDS * burst(1))
    return max(burst(count) for _ in range(3))


def _bandwidth(rate: float) -> str:
    return f"{rate / 1e9:,.1f} GB/s"


def _flops(rate: float) -> str:
    return f"{rate / 1e12:,.1f} TFLOP/s" if rate >= 1e13 else f"{rate / 1e9:,.0f} GFLOP/s"


@dataclass(frozen=True)
class OneUser:
    """A server that runs with --no-speculation, since random weights repeat themselves, which flatters drafts."""

    server: Served
    costs: Costs
    limits: Limits
    rounds: int = 3

    def _times(self, prompt: int, answer: int) -> tuple[float, float]:
        """Seconds to the first token, and from there to the last. Every prompt is new to the prefix cache."""
        tokens, times = range(self.server.json("/info")["vocabulary_size"] - 1), []
        for _ in range(self.rounds):
            body = {"prompt": random.choices(tokens, k=prompt), "max_length": answer, "eos": [], **CHAT}
            timing = self.server.json("/generate", body)["timing"]
            times.append((timing["first_token_ms"] / 1000, (timing["total_ms"] - timing["first_token_ms"]) / 1000))
        first, rest = map(statistics.median, zip(*times, strict=True))
        return first, rest

    def decode(self, prompt: int, answer: int) -> tuple[float, str]:
        """Tokens a second, and what share of the bandwidth that takes."""
        seconds, four_bits = self._times(prompt, answer)[1], self.server.json("/info")["quantize"] == "int4"
        read = ((answer - 1) * self.costs.weight_bytes(four_bits) + self.costs.cache_bytes(prompt, answer)) / seconds
        return (answer - 1) / seconds, f"{_bandwidth(read)}, {read / self.limits.bandwidth:.0%} of the bandwidth"

    def prefill(self, prompt: int) -> tuple[float, str]:
        """Tokens a second, and what share of the arithmetic that takes."""
        seconds = self._times(prompt, 1)[0]
        done = self.costs.flop(prompt, 1) / seconds
        return prompt / seconds, f"{_flops(done)}, {done / self.limits.flops:.0%} of the arithmetic"


def _measured(load: Callable[[], tuple[float, str]], name: str) -> Iterator[Finding]:
    rate, share = load()
    yield Finding(name, "measured", f"{rate:,.1f} tokens/s, which is {share}")


def check_speed(config: EngineConfig) -> Iterator[Finding]:
    scale, limits = SCALES[config.device], Limits.measure(config.device)
    yield limits.finding()
    shape = _fitted(scale.shape, card_memory(config) if config.device == "cuda" else free_memory())
    name = f"{file_bytes(shape) / 2e9:.2f}B parameters"
    flags = "--no-speculation", "--cache-tokens", str(shape["max_position_embeddings"])
    with checkpoint(shape, config.device) as folder, start_server(folder, config, *flags) as server:
        yield started(name, server)
        user = OneUser(server, Costs.of(shape), limits)
        loads = {
            "decode": partial(_measured, partial(user.decode, 32, scale.answer)),
            f"prefill of {scale.prompt:,}": partial(_measured, partial(user.prefill, scale.prompt)),
        }
        yield from attempts(name, server, loads)


def _fitted(shape: Shape, memory: int) -> Shape:
    """With as many of its layers as leave room to serve it, and two at least."""
    room = min(memory / 2, 0.9 * shutil.disk_usage(tempfile.gettempdir()).free)
    shapes = [shape | {"num_hidden_layers": count} for count in range(shape["num_hidden_layers"], 1, -1)]
    return next((each for each in shapes if file_bytes(each) <= room), shapes[-1])
