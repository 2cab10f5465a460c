"""What a node measures of its machine and its processes, on files and tables that stand in."""

import mmap
import os
from types import SimpleNamespace

import pytest
from support import run_python

from shoal._core.protocol.messages.utilization import ProcessRole, Scope
from shoal._runtime.linux import counters
from shoal._runtime.linux.counters import CpuTicks, ProcessStat
from shoal._runtime.linux.process_memory import memory_shares
from shoal._runtime.node.utilization import process_memory, processes
from shoal._runtime.node.utilization.machine import MachineCounters, MachineMeter
from shoal._runtime.node.utilization.processes import (
    Charge,
    NodeProcesses,
    ProcessCounters,
    ProcessTree,
)

MIB = 2**20
WORKER = Charge(ProcessRole.WORKER, "w")


def test_nothing_is_imported_for_it_until_somebody_asks():
    program = """
        import sys, shoal._api.lifecycle, shoal._runtime.node.agent_process
        import shoal._runtime.worker.fork_server
        print([name for name in sys.modules if "utilization" in name or "counters" in name])
    """
    assert run_python(program).stdout == "[]\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("membership", "limits", "after_one_cpu_second"),
    [
        (
            "0::/pod/box",
            {
                "pod/cpu.max": "150000 100000",
                "pod/cpu.stat": "usage_usec 0",
                "pod/memory.max": str(200 * MIB),
                "pod/memory.current": str(190 * MIB),
                "pod/box/memory.max": str(100 * MIB),
                "pod/box/memory.current": str(70 * MIB),
                "pod/box/memory.stat": f"inactive_file {30 * MIB}",
            },
            {"pod/cpu.stat": "usage_usec 1000000"},
        ),
        (
            "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x",
            {
                "cpu/cpu.cfs_quota_us": "150000",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/cpu.stat": "nr_periods 7",
                "cpuacct/cpuacct.usage": "0",
                "memory/memory.limit_in_bytes": str(100 * MIB),
                "memory/memory.usage_in_bytes": str(70 * MIB),
                "memory/memory.stat": f"total_inactive_file {30 * MIB}",
            },
            {"cpuacct/cpuacct.usage": "1000000000"},
        ),
    ],
)
def test_a_container_is_measured_against_its_own_limits(
    tmp_path, monkeypatch, membership, limits, after_one_cpu_second
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    write(tmp_path, {"membership": membership, **limits})
    meter = MachineMeter(str(tmp_path), str(tmp_path / "membership"))
    before = meter.read()
    write(tmp_path, after_one_cpu_second)
    cpu = meter.cpu(before, meter.read(), interval_s=2)
    memory, of_machine = meter.memory()
    assert (cpu.used, cpu.total, cpu.scope) == (0.5, 1.5, Scope.CGROUP)
    assert (memory.used, memory.total, memory.scope) == (40 * MIB, 100 * MIB, Scope.CGROUP)
    assert of_machine.total > memory.total


@pytest.mark.parametrize(
    ("allowed", "ticks", "expected"),
    [
        ({0, 1}, [(100, 0), (0, 100)], (1, 2, Scope.MACHINE)),
        ({1}, [(100, 0), (25, 75)], (0.25, 1, Scope.CPUSET)),
        ({0, 1}, [(0, 0), (0, 0)], (None, 2, Scope.MACHINE)),
    ],
)
def test_only_the_cpus_that_a_node_may_use_count(monkeypatch, allowed, ticks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)
    before = MachineCounters(dict.fromkeys((0, 1), CpuTicks(0, 0)), None, None, None)
    after = before._replace(cpus={cpu: CpuTicks(*each) for cpu, each in enumerate(ticks)})
    cpu = MachineMeter("/absent", "/absent").cpu(before, after, interval_s=1)
    assert (cpu.used, cpu.total, cpu.scope) == expected


def test_traffic_that_passes_several_devices_counts_once(tmp_path):
    assert counters.disk_counters(str(tmp_path)) is None
    assert counters.network_counters(str(tmp_path)) is None
    disks = [f"8 0 {name} 3 0 10 0 5 0 20 0 0 0 0" for name in ("sda", "sda1", "dm-0")]
    interfaces = [f"{name}:700 0 0 0 0 0 0 0 900 0 0 0 0 0 0 0" for name in ("lo", "eth0", "br0")]
    write(tmp_path, {"proc/diskstats": "\n".join(disks), "sys/block/sda/device": ""})
    write(tmp_path, {"proc/net/dev": "\n".join(["Inter-|", " face |", *interfaces])})
    assert counters.disk_counters(str(tmp_path)) == (10 * 512, 20 * 512, 3, 5)
    assert counters.network_counters(str(tmp_path)) == (1400, 1800, False)
    write(tmp_path, {"sys/class/net/eth0/device": ""})
    assert counters.network_counters(str(tmp_path)) == (700, 900, True)


def stat(parent=0, group=0, session=0, start=0, own=0, reaped=0, pages=0):
    return ProcessStat(parent, group, session, start, own, reaped, pages, is_zombie=False)


def test_each_process_is_charged_once_and_another_node_not_at_all(monkeypatch):
    commands = {2: ["shoal-node"], 4: ["shoal-control"], 9: ["shoal-node"]}
    monkeypatch.setattr(processes, "command_line", lambda pid: commands.get(pid, []))
    monkeypatch.setattr(processes, "initial_variable", lambda pid, _: "w" if pid == 8 else "")
    stats = {
        1: stat(),  # A driver, which has started this node and another.
        2: stat(parent=1, session=2),
        3: stat(parent=2),  # The fork server.
        4: stat(parent=2, session=4),
        5: stat(parent=3, group=5),  # A worker.
        6: stat(parent=5, group=5),  # Its command, which is a driver too.
        7: stat(parent=3, group=5),  # Its orphan.
        8: stat(parent=3, group=8, session=8),  # Its daemon.
        9: stat(parent=1, session=9),
        10: stat(parent=9),
        11: stat(parent=1),
        12: stat(),
    }
    known = NodeProcesses(agent=2, workers={5: "w", 99: "ended"}, drivers={1: "d", 6: "inner"})
    assert {c: sorted(pids) for c, pids in processes.sort_processes(stats, known).items()} == {
        WORKER: [5, 6, 7, 8],
        Charge(ProcessRole.AGENT): [2],
        Charge(ProcessRole.FORK_SERVERS): [3],
        Charge(ProcessRole.CONTROL): [4],
        Charge(ProcessRole.DRIVER, "d"): [1, 11],
    }


@pytest.mark.parametrize(
    ("charge", "before", "after", "ticks"),
    [
        (WORKER, {1: stat(own=10)}, {1: stat(own=15, reaped=70)}, 75),  # Children came and went.
        (WORKER, {1: stat(), 2: stat(own=500)}, {1: stat(reaped=520)}, 20),
        (WORKER, {1: stat(), 2: stat(own=500)}, {1: stat(own=30)}, 30),  # An orphan ended.
        (WORKER, {1: stat(), 2: stat(own=500)}, {1: stat(), 2: stat(start=9, own=4)}, 4),
        (Charge(ProcessRole.FORK_SERVERS), {1: stat()}, {1: stat(own=1, reaped=9000)}, 1),
    ],
)
def test_cpu_time_is_counted_when_it_is_used(charge, before, after, ticks):
    readings = [
        ProcessCounters({charge: ProcessTree(stats, None)}, stats) for stats in (before, after)
    ]
    measured = processes.measure_processes(*readings, shares={}, interval_s=1)[charge]
    assert measured.cpus == ticks / counters.TICKS_PER_S
    assert (measured.read_per_s, measured.memory) == (None, None)


def test_with_many_processes_memory_is_read_in_turns_and_never_outdated(monkeypatch):
    read = []

    def memory_shares(pid):
        read.append(pid)
        return pid, pid

    monkeypatch.setattr(process_memory, "memory_shares", memory_shares)
    monkeypatch.setattr(process_memory, "time", SimpleNamespace(monotonic=lambda: 0.3 * len(read)))
    stats = {pid: stat(pages=1000 * pid) for pid in range(1, 6)}
    reader = process_memory.ProcessMemoryReader()
    assert sorted(reader.read(stats)) == [3, 4, 5]
    assert sorted(reader.read(stats)) == [1, 2, 3, 4, 5]
    assert read == [5, 4, 3, 2, 1, 5]
    grown = {pid: stat(pages=2000 * pid) for pid in stats}
    assert sorted(reader.read(grown)) == [3, 4, 5]


def test_shared_memory_of_a_processs_own_counts_for_it():
    before, _ = memory_shares(os.getpid())
    with mmap.mmap(-1, 64 * MIB) as shared:
        for _ in range(64):
            shared.write(bytes(MIB))
        held, resident = memory_shares(os.getpid())
    assert before + 50 * MIB < held <= resident
