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
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16, 64),
    ],
)
def test_a_containers_limits_bound_the_threads_and_the_memory(machine, files, cores, memory):
    for name, content in files.items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(f"{content}\n")
    assert (host.usable_cores(), host.free_memory()) == (cores, memory * GB)
