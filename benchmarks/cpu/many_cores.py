"""How well a step divides among many cores. This is a simulation, and needs only one core.

A step is planned for each number of threads, and its tasks are timed one after another. They are then dealt out as the
pool deals them. The critical path is the work between jobs, plus each job's last thread, plus a fixed cost a job.
Efficiency is the time of a step planned for one thread, over the threads times the critical path.

It leaves out the memory bandwidth that cores share, which bounds real decoding long before 96 of them, and the time
that activations take to move between their caches. It times the forward pass in C, without sampling or Python.
"""

import argparse
import heapq
import random
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.harness.comparison import heading, row
from tokenloom.config import EngineConfig
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.threads import ThreadPool, shared_pool
from tokenloom.kernels.step import BLOCK, Chunk, Step

# The first four layers of Qwen3.5-35B-A3B, with a small vocabulary.
EXPERTS = {
    "vocab_size": 49152,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# Assumed, in nanoseconds: to start a job and see its end, to take another thread's task, and to look for one in vain.
JOB, THEFT, LOOK = 2000, 200, 500
KINDS = ("EMBED", "PROJECT", "EXPERTS", "ATTEND", "ATTEND_LATENT", "CONVOLVE", "DELTA_RULE", "SCAN")
_NAMES = {getattr(native, name): name.lower().replace("_", " ") for name in KINDS}
_MOST_TASKS = 1 << 21


class Timing(NamedTuple):
    tasks: NDArray[Any]  # of native.TIMED_TASK, in the order in which they ran
    nanoseconds: NDArray[np.int64]  # each task's
    gaps: NDArray[np.int64]  # before each task


def time_tasks(pool: ThreadPool, threads: int, run: Callable[[], object]) -> Timing:
    room = np.zeros(_MOST_TASKS, native.TIMED_TASK)
    timeline = native.Timeline(native.address(room), len(room), threads=threads)
    pool.call(native.library().tl_time_tasks, timeline)
    try:
        run()
    finally:
        pool.call(native.library().tl_time_tasks, None)
    if timeline.count > len(room):
        raise SystemExit(f"A step has more than {len(room):,} tasks.")
    tasks = room[: timeline.count].copy()
    edges = np.diff(np.r_[tasks["start"][0], np.c_[tasks["start"], tasks["end"]].ravel()])
    return Timing(tasks, edges[1::2], edges[::2])


def least(repeats: Sequence[Timing]) -> Timing:
    """Each time is the least of the repeats, since whatever else the machine does can only add to it."""
    tasks, nanoseconds, gaps = zip(*repeats, strict=True)
    return Timing(tasks[0], np.min(nanoseconds, 0), np.min(gaps, 0))


def last_thread(lanes: Sequence[int], nanoseconds: Sequence[int], threads: int) -> int:
    """When a job ends. A thread does its own run of tasks, and then takes from the ends of the nearest runs."""
    runs: list[deque[int]] = [deque() for _ in range(threads)]
    for lane, cost in zip(lanes, nanoseconds, strict=True):
        runs[lane].append(cost)
    free, left, end = [(0, thread, 0) for thread in range(threads)], len(lanes), 0
    while left:
        clock, thread, looks = heapq.heappop(free)
        if run := runs[(thread + ((looks + 1) // 2 if looks % 2 else -looks // 2)) % threads]:
            clock += run.pop() + THEFT if looks else run.popleft()
            left, end = left - 1, max(end, clock)
        else:
            clock, looks = clock + LOOK, looks + 1
        heapq.heappush(free, (clock, thread, looks))
    return end


def critical_path(timing: Timing, threads: int) -> Iterator[tuple[int, int, int]]:
    """For each job: its operation, its work, and what it adds to the path. Both include the serial work before it."""
    firsts = np.flatnonzero(np.diff(timing.tasks["job"], prepend=-1)).tolist()
    for first, end in zip(firsts, [*firsts[1:], len(timing.tasks)], strict=True):
        costs, serial = timing.nanoseconds[first:end].tolist(), int(timing.gaps[first])
        shared = threads > 1 and len(costs) > 1
        length = JOB + last_thread(timing.tasks["lane"][first:end].tolist(), costs, threads) if shared else sum(costs)
        yield int(timing.tasks["operation"][first]), serial + sum(costs), serial + length


def workloads(depth: int, prompt: int, vocabulary: int) -> dict[str, list[Chunk]]:
    """Each sequence has its own blocks and states."""
    blocks = -(-(depth + prompt) // BLOCK)

    def chunk(number: int, rows: int) -> Chunk:
        tokens = random.Random(number).choices(range(vocabulary), k=depth + rows)
        own, saves = range(number * blocks, (number + 1) * blocks), [(depth + rows, 2 * number + 1)]
        return Chunk(number, tokens, depth, depth + rows, own, state=2 * number, saves=saves)

    return {
        "a prompt": [chunk(0, prompt)],
        "one answer": [chunk(0, 1)],
        "eight answers": [chunk(i, 1) for i in range(8)],
    }


def simulate(config: EngineConfig, arguments: argparse.Namespace) -> None:
    from tokenloom.models.loading import load_model
    from tokenloom.models.prepared.cache import WeightCache

    model: Any = (
        WeightCache(config).open(lambda: load_model(config)) if config.weight_cache else load_model(config)
    ).model
    model = model.traced() if hasattr(model, "traced") else model
    blocks = 8 * -(-(arguments.depth + arguments.prompt) // BLOCK)
    caches = model.kernels.allocate(model.cache_specs, CacheSize(blocks, blocks, 16))
    for cache in caches:  # untouched pages would all be one page of zeros, which the processor's cache holds
        cache.view(np.uint8).fill(0x3C)
    program, pool = model.kernels.link(model.image, caches)[0], shared_pool(model.kernels.name, 1)
    for operation in program.code:  # a few layers stand for many, of which only the last can leave rows out
        operation.spared = 0
    heading(
        f"simulated, at a depth of {arguments.depth:,}", "threads", "critical path, ms", "efficiency", "most is lost in"
    )
    for name, chunks in workloads(arguments.depth, arguments.prompt, model.width).items():
        step, alone, counts = Step(chunks), 0, (1, *arguments.threads)
        repeats = arguments.repeats * (1 if len(step.tokens) > 8 else 5)
        # The plans take turns, so that a spell in which the machine is slower meets them all.
        rounds = [[time_tasks(pool, threads, partial(program, step)) for threads in counts] for _ in range(repeats)]
        for threads, *timings in zip(counts, *rounds, strict=True):
            jobs = list(critical_path(least(timings), threads))
            path, lost = sum(length for _, _, length in jobs), Counter[str]()
            for operation, work, length in jobs:
                lost[_NAMES.get(program.code[operation].kind, "rows")] += length - work // threads
            alone = alone or path
            causes = ", ".join(f"{kind} {each / path:.0%}" for kind, each in lost.most_common(3) if each)
            row(name, threads, path / 1e6, f"{alone / threads / path:.0%}", causes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="default: random weights in the shape of Qwen3.5-35B-A3B, in int4")
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 32, 96])
    parser.add_argument("--depth", type=int, default=16_000)
    parser.add_argument("--prompt", type=int, default=256, help="tokens in a step of a prompt")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with nullcontext(arguments.model) if arguments.model else _random_experts() as model:
        own = {} if arguments.model else {"quantize": "int4", "weight_cache": False}
        context = arguments.depth + arguments.prompt
        simulate(EngineConfig(model=model, device="cpu", threads=1, context_length=context, **own), arguments)


def _random_experts() -> Any:
    from transformers import AutoConfig

    from benchmarks.cpu.limit_share import random_checkpoint

    return random_checkpoint(AutoConfig.for_model("qwen3_5_moe_text", **EXPERTS))


if __name__ == "__main__":
    main()
