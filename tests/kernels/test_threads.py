"""The pool, the plans that it is given, and where its threads and memory go."""

import mmap
import os
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.kernels.on_tensors import OnTensors
from tests.kernels.test_cpu import Attender, attention_case
from tests.kernels.test_matrices import REFERENCE, assert_near, linear, mixture, projection, rows, runner
from tokenloom.kernels.cpu import instruction_sets, memory, native, placement
from tokenloom.kernels.cpu.threads import ThreadPool
from tokenloom.kernels.ops import Routing
from tokenloom.kernels.step import Chunk, Step
from tokenloom.kernels.weights import Linear

ISA = next(iter(instruction_sets()), "the extension is missing")
MANY = [2, 8, 32, 96]
on_linux = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has an affinity mask")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("window", [0, 700])
def test_attention_has_the_same_bits_on_any_number_of_threads(window):
    table, attention = attention_case(10, 2, 16, window=window)
    tokens = random.Random(0).choices(range(97), k=1200)

    def steps(threads):
        attend = Attender(OnTensors(ISA, torch.bfloat16, threads), table, attention)
        spans = [[(0, 1200)], [(1199, 1200)], [(1150, 1200)], [(1100, 1101), (3, 60), (1020, 1030)]]
        return torch.cat([attend(*(Chunk(0, tokens, *each, range(75)) for each in step)) for step in spans])

    alone = steps(1)
    assert all(steps(threads).equal(alone) for threads in MANY)


@pytest.mark.parametrize("form", [None, "Q4_K"])
def test_projections_and_experts_have_the_same_bits_on_any_number_of_threads(form):
    table, parts = rows(110, 600), [linear(outputs, 600, form, ranks=[4]) for outputs in (70, 1, 130)]
    router, routing = linear(6, 600), Routing(6, 2, "softmax", True, None, 1, 1, None, False)
    ups = [[linear(40, 600, form), linear(40, 600, form)] for _ in range(6)]
    downs = [[linear(600, 40, form)] for _ in range(6)]

    def steps(threads):
        ops = OnTensors(ISA, torch.bfloat16, threads)
        runs = projection(ops, table, parts), mixture(ops, table, router, routing, ups, downs)
        return torch.cat([run((0, range(count)), (1, [7])).flatten() for run in runs for count in (1, 30, 110)])

    alone = steps(1)
    assert all(steps(threads).equal(alone) for threads in MANY)


@pytest.mark.parametrize("form", ["Q6_K", "Q4_0", "GPTQ, reordered"])
def test_a_table_has_the_same_bits_on_any_number_of_threads(form):
    table = replace(linear(40, 1100, form, ranks=[4]), bias=None)
    runs = [runner(OnTensors(ISA, torch.bfloat16, threads), table, lambda batch, x: x) for threads in (1, *MANY)]
    alone, *others = (torch.cat([run((1, [39])), run((0, [3, 17]), (1, [5]))]) for run in runs)
    assert all(other.equal(alone) for other in others)


def test_a_job_may_have_more_tasks_than_a_run_can_count():
    ops, table = OnTensors(ISA, torch.float32, 2), torch.randn(50, 1)
    packed, tokens = ops.pack([Linear(table)], table=True), random.Random(0).choices(range(50), k=2**17 + 5)
    run = ops.compile(lambda batch: ops.embed(batch, packed))
    assert run(Step([Chunk(0, tokens, 0, len(tokens), [])])).equal(table[tokens])


@pytest.mark.parametrize("seed", range(20))
def test_moving_projections_together_changes_no_result(seed):
    """Values of one width are made, overwritten and dropped at random, so that their slots are used again."""
    table, weights = rows(3, 20), [linear(20, 20) for _ in range(3)]

    def result(ops):
        matrices = [ops.pack([weight]) for weight in weights]

        def layer(batch, x):
            rng, values = random.Random(seed), [x, ops.project(x, matrices[0]), ops.project(x, matrices[1])]
            for _ in range(30):
                a, b, c = rng.sample(range(3), 3)
                if (kind := rng.random()) < 0.6:
                    values[b] = ops.project(values[a], rng.choice(matrices), activation="tanh")
                elif kind < 0.8:
                    values[b] = ops.project(values[a], rng.choice(matrices), residual=values[b], scale=0.5)
                else:
                    values[c] = ops.multiply(values[a], values[b])
            return ops.join(ops.join(values[0], values[1]), values[2])

        return runner(ops, table, layer)((0, range(3)))

    assert_near(result(OnTensors(ISA, torch.float32, 2)), result(REFERENCE), torch.float32, products=30)


def test_projections_of_one_input_are_one_job_with_a_task_for_each_of_many_threads():
    ops = OnTensors(ISA, torch.float32, 1)
    first, second = (ops.pack([linear(1024, 64)]) for _ in range(2))

    def layer(batch, x):
        return ops.multiply(ops.clamp(ops.project(x, first), -1, 1), ops.project(x, second))

    run, tasks = runner(ops, rows(1, 64), layer), np.zeros(1000, native.TIMED_TASK)
    untimed, timeline = run((0, [0])), native.Timeline(native.address(tasks), len(tasks), threads=32)
    ops._pool.call(native.library().tl_time_tasks, timeline)
    try:
        assert run((0, [0])).equal(untimed)
    finally:
        ops._pool.call(native.library().tl_time_tasks, None)
    tasks = tasks[: timeline.count]
    lanes = [len({*tasks["lane"][tasks["job"] == job]}) for job in range(timeline.jobs)]
    assert lanes == [1, 1, 32, 1, 1]  # embed, stage the row for both, multiply both, clamp, gate


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Two nodes of four cores. CPUs n and n + 8 are one core, and even cores are on node 0."""
    (tmp_path / "online").write_text("0-15\n")
    for cpu in range(16):
        for folder in (f"node{cpu % 2}", "topology", "cache/index3"):
            (tmp_path / f"cpu{cpu}" / folder).mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
        sharing = ",".join(map(str, range(cpu % 4, 16, 4)))
        (tmp_path / f"cpu{cpu}/cache/index3/shared_cpu_list").write_text(f"{sharing}\n")
    monkeypatch.setattr(placement, "CPUS", tmp_path)

    def confine(cpus, usable):
        monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(cpus), raising=False)
        monkeypatch.setattr(placement, "usable_cores", lambda: usable)

    return confine


@pytest.mark.parametrize(
    ("cpus", "usable", "threads", "pin", "expected"),
    [
        (range(16), 8, 8, None, [(n, n + 8) for n in (0, 4, 2, 6, 1, 5, 3, 7)]),
        (range(16), 8, 8, False, []),
        (range(16), 4, 4, None, []),  # a quota
        (range(16), 8, 4, None, []),  # perhaps one of two servers
        (range(16), 8, 2, True, [(0, 8), (1, 9)]),
        ([2, 4, 12], 3, 2, None, [(4, 12), (2,)]),
        ([2, 10], 2, 2, None, [(2, 10), (2, 10)]),
        ([2, 4], 2, 3, None, []),
    ],
)
def test_threads_are_pinned_only_to_cores_that_are_theirs(server, cpus, usable, threads, pin, expected):
    server(cpus, usable)
    assert [core.cpus for core in placement.cores_to_pin(threads, pin)] == expected


def test_a_whole_machine_of_one_node_is_left_to_the_system(server):
    server([0, 2], 2)
    (placement.CPUS / "online").write_text("0,2\n")
    assert placement.cores_to_pin(2, None) == []


@pytest.mark.parametrize(("cpus", "usable", "nodes"), [(range(16), 8, [0, 1]), (range(16), 4, []), ([1, 3, 5], 3, [])])
def test_memory_is_interleaved_only_if_the_threads_need_several_nodes(server, cpus, usable, nodes):
    server(cpus, usable)
    assert placement.nodes_to_interleave() == nodes


@on_linux
def test_pinned_threads_run_on_their_cores_and_the_caller_gets_its_mask_back():
    before, others, cores = os.sched_getaffinity(0), set(os.listdir("/proc/self/task")), placement.cores_to_pin(2, True)
    pool = ThreadPool(ISA, 2, pin=True)
    (helper,) = set(os.listdir("/proc/self/task")) - others
    masks = [pool.call(lambda context: os.sched_getaffinity(0)), os.sched_getaffinity(int(helper))]
    assert masks == [set(core.cpus) for core in cores]
    assert os.sched_getaffinity(0) == before


@on_linux
def test_pages_are_interleaved_or_else_a_warning_says_why(monkeypatch, caplog):
    monkeypatch.setattr(memory, "nodes_to_interleave", lambda: [0, 1])  # the system drops a node that it lacks
    monkeypatch.setattr(memory, "interleaved_nodes", memory.interleaved_nodes.__wrapped__)
    if not memory.interleaved_nodes():
        assert "Cannot spread memory" in caplog.text
        pytest.skip("this system refuses mbind")
    array = memory.pages((mmap.PAGESIZE,))
    regions = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
    policy = [policy for start, policy, *_ in regions if int(start, 16) <= array.ctypes.data][-1]
    assert policy.startswith("interleave:0")
