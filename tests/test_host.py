import pytest

from tokenloom import host

GB = 10**9


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """32 cores and 64 GB, under whatever control group files the test writes."""
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 64 * GB}))
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    return tmp_path


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, 16, 64),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 16, 64),
        ({"cpu.max": "50000 100000", "memory.max": 4 * GB, "memory.stat": f"anon {GB}\nfile {GB}"}, 1, 3),
        ({"membership": "0::/pod/app", "pod/cpu.max": "350000 100000", "pod/app/memory.max": 2 * GB}, 3, 2),
        ({"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": GB}, 2, 1),
        ({"membership": "0::/app", "app/memory.max": 8 * GB, "app/memory.high": 5 * GB}, 16, 5),
        ({"membership": "0::/pod/app", "pod/memory.high": 3 * GB, "pod/app/memory.high": "max"}, 16, 3),
        (
            {
                "membership": "5:memory:/jobs/7/step\n3:cpu,cpuacct:/jobs/7\n0::/",
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/jobs/7/memory.limit_in_bytes": 6 * GB,
                "memory/jobs/7/memory.stat": f"total_rss {2 * GB}",
                "memory/jobs/7/step/memory.limit_in_bytes": 2**63 - 4096,
                "cpu/jobs/7/cpu.cfs_quota_us": 400000,
                "cpu/jobs/7/cpu.cfs_period_us": 100000,
            },
            4,
            4,
        ),
        # A container that sees its own group as the root, and runs the server in a group under that.
        ({"membership": "5:memory:/docker/abc/inner", "memory/inner/memory.limit_in_bytes": 2 * GB}, 16, 2),
        ({"membership": "5:memory:/pod/app", "memory/memory.stat": f"hierarchical_memory_limit {7 * GB}"}, 16, 7),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16, 64),
    ],
)
def test_a_containers_limits_bound_the_threads_and_the_memory(machine, files, cores, memory):
    for name, content in files.items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(f"{content}\n")
    assert (host.usable_cores(), host.free_memory()) == (cores, memory * GB)
