"""A container's limits, in made-up trees of control groups."""

import os

import pytest

from kogc.base import host
from tests.support.inputs import write

GB = 1 << 30


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        (None, {}, 16, 64 * GB),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, 64 * GB),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": GB}, 2, GB),
        ("0::/", {"cpu.max": "5000 100000"}, 1, 64 * GB),
        ("0::/a/b:c", {"a/cpu.max": "300 100", "a/b:c/cpu.max": "800 100", "a/b:c/memory.max": GB}, 3, GB),
        ("0::/a", {"b/cpu.max": "100 100"}, 16, 64 * GB),
        (
            "4:memory:/docker/1\n3:cpuset:/\n2:cpu,cpuacct:/docker/1",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 400,
                "cpu,cpuacct/cpu.cfs_period_us": 100,
                "memory/memory.limit_in_bytes": GB,
            },
            4,
            GB,
        ),
        (
            "4:memory:/job\n2:cpu:/job",
            {
                "cpu/job/cpu.cfs_quota_us": -1,
                "cpu/job/cpu.cfs_period_us": 100,
                "memory/job/memory.limit_in_bytes": 2**63,
            },
            16,
            64 * GB,
        ),
    ],
)
def test_the_tightest_limit_holds(tmp_path, monkeypatch, membership, files, cores, memory):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        write(tmp_path / name, f"{text}\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": GB, "SC_PHYS_PAGES": 64}.get)
    assert (host.usable_cores(), host.memory_bytes()) == (cores, memory)
