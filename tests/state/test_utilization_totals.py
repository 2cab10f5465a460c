"""The cluster's totals count once what several nodes have measured."""

import pytest

from shoal._core.protocol.messages.utilization import (
    DiskSpace,
    GpuUtilization,
    Level,
    NodeUtilization,
    Scope,
)
from shoal._state.utilization import utilization_totals

WHOLE = Level(6, 8)


def container(name, used, limit):
    return Level(used, limit, Scope.CGROUP, name)


def node(machine, level, gpus=()):
    disks = [DiskSpace("/tmp", device=1, used=30, free=70)]
    return NodeUtilization(machine, 8, WHOLE, level, level, disks, None, None, list(gpus), [], 1.0)


def totals_of(*nodes):
    return utilization_totals({str(i): each for i, each in enumerate(nodes)}, len(nodes) + 1)


@pytest.mark.parametrize(
    ("nodes", "used", "total"),
    [
        ([("a", WHOLE), ("a", WHOLE)], 6, 8),
        ([("a", WHOLE), ("b", WHOLE)], 12, 16),
        ([("a", container("x", 1, 2)), ("a", container("x", 1, 2))], 1, 2),
        ([("a", container("x", 1, 2)), ("a", container("y", 2, 3))], 3, 5),
        ([("a", container("x", 1, 2)), ("a", WHOLE)], 6, 8),
        ([("a", container("x", 1, 6)), ("a", container("y", 2, 6))], 3, 8),
        ([("a", Level(None, 8)), ("b", WHOLE)], 6, 8),
    ],
)
def test_machines_and_containers(nodes, used, total):
    totals = totals_of(*(node(*each) for each in nodes))
    assert totals["cpu"] == totals["memory"] == {"used": used, "total": total}
    assert totals["disk"]["total"] == 100 * totals["machines"]
    assert totals["unmeasured_nodes"] == 1


def test_what_nobody_knows_is_not_zero():
    totals = totals_of(node("a", Level(None, 8), [GpuUtilization(problem="No NVML.")]))
    unknown = ("cpu", "gpu", "gpu_memory", "disk_read_per_s", "network_sent_per_s")
    assert [totals[name] for name in unknown] == [None] * len(unknown)


def test_a_gpu_that_two_nodes_offer_counts_once():
    gpu = GpuUtilization("GPU-0", "H100", busy_percent=50, memory_used=1, memory_total=4)
    totals = totals_of(node("a", WHOLE, [gpu]), node("a", WHOLE, [gpu]))
    assert totals["gpu"] == {"used": 0.5, "total": 1}
    assert totals["gpu_memory"] == {"used": 1, "total": 4}
