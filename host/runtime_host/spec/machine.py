"""What this process may use of the machine, counting a container's limits."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_threads(root: Path = Path("/")) -> int:
    """The smaller of the affinity mask and the CPU quota, rounded down, and at least 1."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups(root, "cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(int(quota) // int(period))
    return max(1, min(limits))


def available_bytes(root: Path = Path("/")) -> int:
    """The memory that can be taken without swapping or passing a limit. Cached files count as free."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        match _words(group, "memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes"):
            case [limit, used] if limit.isdigit():
                words = _words(group, "memory.stat")
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                files = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file"))
                limits.append(int(limit) - int(used) + files)
    return max(0, min(limits))


def total_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit on this process."""
    limits = (
        word for group in _cgroups(root, "memory") for word in _words(group, "memory.max", "memory.limit_in_bytes")
    )
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups, v1 and v2, and their ancestors, whose limits bind it too."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            # Controllers that share a v1 mount are not always listed in the order of its name, but each has a link.
            for mount in {controllers, controller} if controllers else {""}:
                yield from (root / "sys/fs/cgroup" / mount / part for part in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names if (folder / name).exists() for word in (folder / name).read_text().split()]
