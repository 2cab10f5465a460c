"""Takes one measurement of a node at a time, in a thread that ends with it.

Reading a large process's memory takes milliseconds, and a disk or a GPU's driver may hang. The
agent's loop must wait for neither.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from shoal._core.agent.utilization import WhenMeasured
from shoal._core.protocol.messages.utilization import (
    GpuUtilization,
    NodeUtilization,
    ProcessUtilization,
)
from shoal._runtime.linux.processes import boot_id
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.node.utilization import machine
from shoal._runtime.node.utilization.process_memory import ProcessMemoryReader
from shoal._runtime.node.utilization.processes import (
    Charge,
    NodeProcesses,
    ProcessCounters,
    measure_processes,
    read_processes,
)

# A rate needs two readings. The last measurement's is the first of them, unless it is too old.
_SHORTEST_INTERVAL_S = 0.3
_LONGEST_INTERVAL_S = 5.0
_GPU_SAMPLE_PERIOD_S = 1.0  # At most, by NVML's manual.

_log = logging.getLogger("shoal")


class _Reading(NamedTuple):
    """All the kernel's totals at one time."""

    time: float
    machine: machine.MachineCounters
    processes: ProcessCounters


class UtilizationSampler:
    """`folders` are those whose disks matter to the node, and `gpu_count` the GPUs it offers."""

    def __init__(
        self,
        loop: EventLoop,
        known_processes: Callable[[], NodeProcesses],
        folders: list[str],
        gpu_count: int,
    ) -> None:
        self._loop = loop
        self._known_processes = known_processes
        self._folders = folders
        self._gpu_count = gpu_count
        self._machine = machine.MachineMeter()
        self._process_memory = ProcessMemoryReader()
        self._last: _Reading | None = None

    def start(self, then: WhenMeasured) -> None:
        """`then` is called in the loop. Until it has been, no other may be started."""
        known = self._known_processes()
        thread = threading.Thread(
            target=self._run, args=(known, then), name="shoal-utilization", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:  # The system allows no more threads.
            self._loop.post(then, None, 0.0)

    def _run(self, known: NodeProcesses, then: WhenMeasured) -> None:
        measurement = None
        try:
            measurement = self._measure(known)
        except OSError as error:
            _log.warning("The node could not measure what it uses: %s", error)
        finally:
            self._loop.post(then, measurement, time.thread_time())

    def _measure(self, known: NodeProcesses) -> NodeUtilization:
        before = self._last
        if before is None or time.monotonic() - before.time > _LONGEST_INTERVAL_S:
            before = self._read(known)
        time.sleep(max(0.0, before.time + _SHORTEST_INTERVAL_S - time.monotonic()))
        after = self._last = self._read(known)
        interval_s = after.time - before.time
        shares = self._process_memory.read(after.processes.node_stats())
        processes = measure_processes(before.processes, after.processes, shares, interval_s)
        gpus = self._measure_gpus(processes, after.processes, interval_s) if self._gpu_count else []
        memory, machine_memory = self._machine.memory()
        return NodeUtilization(
            machine=boot_id(),
            machine_cpus=len(after.machine.cpus),
            machine_memory=machine_memory,
            cpu=self._machine.cpu(before.machine, after.machine, interval_s),
            memory=memory,
            disks=machine.disk_space(self._folders),
            disk_traffic=machine.disk_traffic(before.machine, after.machine, interval_s),
            network=machine.network_traffic(before.machine, after.machine, interval_s),
            gpus=gpus,
            processes=list(processes.values()),
            interval_s=interval_s,
        )

    def _read(self, known: NodeProcesses) -> _Reading:
        return _Reading(time.monotonic(), self._machine.read(), read_processes(known))

    def _measure_gpus(
        self,
        processes: dict[Charge, ProcessUtilization],
        counters: ProcessCounters,
        interval_s: float,
    ) -> list[GpuUtilization]:
        """Also fills in what each of `processes` uses of them."""
        from shoal._runtime.node.utilization.gpus import read_gpus, total_of  # Only for GPUs.

        since = time.time() - max(interval_s, 2 * _GPU_SAMPLE_PERIOD_S)
        readings = read_gpus(self._gpu_count, since, counters.node_stats())
        for charge, process in processes.items():
            pids = counters.trees[charge].stats
            process.gpu_memory = total_of(pids, [each.memory_by_pid for each in readings])
            process.gpu_percent = total_of(pids, [each.percent_by_pid for each in readings])
        return [each.device for each in readings]
