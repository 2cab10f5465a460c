"""Measures the CPUs, memory, disks and network of a node's machine or container."""

import contextlib
import os
from typing import NamedTuple

from shoal._core.protocol.messages.utilization import (
    DiskSpace,
    DiskTraffic,
    Flow,
    Level,
    NetworkTraffic,
    Scope,
)
from shoal._runtime.linux import cgroups, counters
from shoal._runtime.linux.memory import MACHINE, MemoryGauge
from shoal._runtime.linux.processes import network_namespace


class MachineCounters(NamedTuple):
    """The kernel's totals at one time. Rates come from two of these."""

    cpus: dict[int, counters.CpuTicks]
    cgroup_cpu_s: float | None
    disks: counters.DiskCounters | None
    network: counters.NetworkCounters | None


class _CpuQuota(NamedTuple):
    cpus: float
    folder: str


class MachineMeter:
    """The limits are read each time, since a container's can be changed while it runs."""

    def __init__(
        self, cgroup_root: str = cgroups.ROOT, membership: str = cgroups.MEMBERSHIP
    ) -> None:
        self._cgroups = (cgroup_root, membership)

    def read(self) -> MachineCounters:
        quota = self._cpu_quota()
        return MachineCounters(
            counters.cpu_ticks(),
            counters.cgroup_cpu_s(quota.folder, *self._cgroups) if quota else None,
            counters.disk_counters(),
            counters.network_counters(),
        )

    def cpu(self, before: MachineCounters, after: MachineCounters, interval_s: float) -> Level:
        if quota := self._cpu_quota():
            used = None
            if before.cgroup_cpu_s is not None and after.cgroup_cpu_s is not None:
                # A quota holds for each period, so a short interval may see a little more.
                used = min(quota.cpus, (after.cgroup_cpu_s - before.cgroup_cpu_s) / interval_s)
            return Level(used, quota.cpus, Scope.CGROUP, _cgroup_id(quota.folder))
        allowed = os.sched_getaffinity(0)
        counted = allowed & before.cpus.keys() & after.cpus.keys()
        busy = sum(after.cpus[cpu].busy - before.cpus[cpu].busy for cpu in counted)
        idle = sum(after.cpus[cpu].idle - before.cpus[cpu].idle for cpu in counted)
        # Sandboxes such as gVisor count no time at all.
        used = len(allowed) * busy / (busy + max(0, idle)) if busy + idle > 0 else None
        if allowed >= after.cpus.keys():
            return Level(used, len(allowed))
        return Level(used, len(allowed), Scope.CPUSET, ",".join(map(str, sorted(allowed))))

    def memory(self) -> tuple[Level, Level]:
        """Under the node's lowest limit, and of the whole machine."""
        readings = MemoryGauge(*self._cgroups).read_each()
        whole = Level(*readings.pop(MACHINE))
        levels = [
            Level(max(0, used), limit, Scope.CGROUP, _cgroup_id(folder))
            for folder, (used, limit) in readings.items()
        ]
        return min([whole, *levels], key=lambda level: level.total), whole

    def _cpu_quota(self) -> _CpuQuota | None:
        """The lowest, unless the node's CPUs are too few to reach it."""
        quotas = cgroups.cpu_quotas(*self._cgroups).items()
        quota = min((_CpuQuota(cpus, folder) for folder, cpus in quotas), default=None)
        return quota if quota and quota.cpus <= len(os.sched_getaffinity(0)) else None


def disk_space(folders: list[str]) -> list[DiskSpace]:
    """Each file system once, under the first of the folders that is on it."""
    by_device: dict[int, DiskSpace] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            device, space = os.stat(folder).st_dev, os.statvfs(folder)
            used = (space.f_blocks - space.f_bfree) * space.f_frsize
            name = os.fsencode(folder).decode(errors="replace")
            if space.f_blocks:
                disk = DiskSpace(name, device, used, space.f_bavail * space.f_frsize)
                by_device.setdefault(device, disk)
    return list(by_device.values())


def disk_traffic(
    before: MachineCounters, after: MachineCounters, interval_s: float
) -> DiskTraffic | None:
    if before.disks is None or after.disks is None:
        return None
    pairs = zip(before.disks, after.disks, strict=True)
    return DiskTraffic(*(_flow(first, last, interval_s) for first, last in pairs))


def network_traffic(
    before: MachineCounters, after: MachineCounters, interval_s: float
) -> NetworkTraffic | None:
    first, last = before.network, after.network
    if first is None or last is None:
        return None
    received = _flow(first.received_bytes, last.received_bytes, interval_s)
    sent = _flow(first.sent_bytes, last.sent_bytes, interval_s)
    if last.is_hardware:
        return NetworkTraffic(received, sent, Scope.MACHINE)
    return NetworkTraffic(received, sent, Scope.NETWORK_NAMESPACE, network_namespace())


def _flow(before: int, after: int, interval_s: float) -> Flow:
    """A total falls when a device is removed."""
    return Flow(after, max(0, after - before) / interval_s)


def _cgroup_id(folder: str) -> str:
    """Not its path, which is the same in every container."""
    return str(os.stat(folder).st_ino)
