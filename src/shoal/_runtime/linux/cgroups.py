"""The CPUs and memory that this process may use, by its machine and its cgroups (v1 or v2)."""

import os
from collections.abc import Iterator

ROOT = "/sys/fs/cgroup"
MEMBERSHIP = "/proc/self/cgroup"


def usable_cpus(cgroup_root: str = ROOT, membership: str = MEMBERSHIP) -> int:
    quotas = cpu_quotas(cgroup_root, membership).values()
    return min([len(os.sched_getaffinity(0)), *(max(1, int(cpus)) for cpus in quotas)])


def cpu_quotas(cgroup_root: str = ROOT, membership: str = MEMBERSHIP) -> dict[str, float]:
    """How many CPUs' time each cgroup with a limit may use, by its folder."""
    quotas = {}
    for folder in cgroup_folders(cgroup_root, membership, "cpu"):
        quota_and_period = _words(folder, "cpu.max") or (
            _words(folder, "cpu.cfs_quota_us") + _words(folder, "cpu.cfs_period_us")
        )
        if len(quota_and_period) == 2 and quota_and_period[0].isdigit():
            quota, period = map(int, quota_and_period)
            quotas[folder] = quota / period
    return quotas


def usable_memory(cgroup_root: str = ROOT, membership: str = MEMBERSHIP) -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in cgroup_folders(cgroup_root, membership, "memory"):
        words = _words(folder, "memory.max") or _words(folder, "memory.limit_in_bytes")
        if words and words[0].isdigit():
            limits.append(int(words[0]))
    return min(limits)


def cgroup_folders(root: str, membership: str, controller: str) -> Iterator[str]:
    """This process's cgroup and all above it: a limit may be set on any of them."""
    try:
        with open(membership, "rb") as file:
            entries = [os.fsdecode(line).rstrip("\n").split(":", 2) for line in file]
    except OSError:
        return
    for _, controllers, path in entries:
        if not controllers:  # Version 2 has one tree for all controllers.
            base = root
        elif controller in controllers.split(","):
            base = os.path.join(root, controller)
        else:
            continue
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts) + 1):
            yield os.path.join(base, *parts[:depth])


def _words(folder: str, name: str) -> list[bytes]:
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return file.read().split()
    except OSError:
        return []
