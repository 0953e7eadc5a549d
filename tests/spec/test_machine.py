"""Threads and memory follow the container's limits, not the host's size."""

import os
from types import SimpleNamespace

import psutil
import pytest

from runtime_host.spec import available_bytes, available_threads, cache_folder

HOST_BYTES = 10**6


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes the root folder of a 64-core host, from a cgroup listing and the files under /sys/fs/cgroup."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_BYTES))

    def make(listing, files):
        for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return make


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


THREADS = {
    "v2 rounds down": ("0::/", {"cpu.max": "150000 100000"}, 1),
    "v2 below one core": ("0::/", {"cpu.max": "20000 100000"}, 1),
    "v2 unlimited": ("0::/", {"cpu.max": "max 100000"}, 64),
    "v2 above the affinity": ("0::/", {"cpu.max": "9000000 100000"}, 64),
    "v2 bound by a parent": ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
    "v1": ("2:cpuset:/\n1:cpu:/a\n0::/", v1_quota("cpu/a", 450000), 4),
    "v1 unlimited": ("1:cpu:/", v1_quota("cpu", -1), 64),
    "v1 shared mount": ("4:cpu,cpuacct:/a", v1_quota("cpu,cpuacct/a", 200000), 2),
    "v1 mount reached by its link": ("4:cpuacct,cpu:/a", v1_quota("cpu/a", 200000), 2),
    "v1 group mounted as the root": ("4:cpu,cpuacct:/docker/f00d", v1_quota("cpu,cpuacct", 500000), 5),
}


@pytest.mark.parametrize(("listing", "files", "threads"), THREADS.values(), ids=THREADS)
def test_threads(machine, listing, files, threads):
    assert available_threads(machine(listing, files)) == threads


V1_MEMORY = {
    "memory/a/memory.limit_in_bytes": 1000,
    "memory/a/memory.usage_in_bytes": 700,
    "memory/a/memory.stat": "inactive_file 1\ntotal_inactive_file 30\ntotal_active_file 20",
}
V2_MEMORY = {"a/memory.max": 1000, "a/memory.current": 700, "a/memory.stat": "anon 600\nactive_file 5\ninactive_file 9"}
MEMORY = {
    "v2": ("0::/a", V2_MEMORY, 314),
    "v2 bound by a parent": ("0::/a/b", V2_MEMORY | {"a/b/memory.max": "max", "a/b/memory.current": 5}, 314),
    "v2 unlimited": ("0::/a", V2_MEMORY | {"a/memory.max": "max"}, HOST_BYTES),
    "v2 over its limit": ("0::/a", V2_MEMORY | {"a/memory.current": 2000}, 0),
    "v1": ("3:memory:/a\n0::/", V1_MEMORY, 350),
    "v1 unlimited": ("3:memory:/a", V1_MEMORY | {"memory/a/memory.limit_in_bytes": 2**63 - 4096}, HOST_BYTES),
}


@pytest.mark.parametrize(("listing", "files", "free"), MEMORY.values(), ids=MEMORY)
def test_memory(machine, listing, files, free):
    assert available_bytes(machine(listing, files)) == free


def test_a_system_without_cgroups(machine, tmp_path):
    assert (available_threads(tmp_path), available_bytes(tmp_path)) == (64, HOST_BYTES)


def test_the_cache_lives_under_the_chosen_home(monkeypatch, tmp_path):
    monkeypatch.setenv("RUNTIME_HOST_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "cache"
