"""What a node and its processes really use, as measured. What work has reserved is in `NodeView`.

A figure that could not be measured is None. Nodes may share a machine, and then measure the same
things, so a figure that is not the node's alone says what it covers.

A `NodeUtilization` travels encoded, so that only those who measure or ask import this module.
"""

import enum

from shoal._core.protocol.messages.base import Part


class Scope(enum.StrEnum):
    """What a figure covers."""

    MACHINE = "machine"
    CGROUP = "cgroup"  # One with a limit, such as a container's.
    CPUSET = "cpuset"  # The CPUs on which the node may run, whoever uses them.
    NETWORK_NAMESPACE = "network namespace"


class Level(Part):
    """How much is used of a limited amount: CPUs, or bytes of memory."""

    used: float | None
    total: float
    scope: Scope = Scope.MACHINE
    scope_id: str = ""  # Tells apart the scopes of one machine.


class Flow(Part):
    """A counter of the kernel's, and how fast it rises."""

    total: int
    per_s: float


class DiskSpace(Part):
    """The file system of one of the node's folders, in bytes."""

    folder: str
    device: int
    used: int
    free: int  # For a user other than root.


class DiskTraffic(Part):
    """Of all the machine's disks."""

    read_bytes: Flow
    written_bytes: Flow
    reads: Flow
    writes: Flow


class NetworkTraffic(Part):
    """In bytes, without what goes over loopback."""

    received: Flow
    sent: Flow
    scope: Scope
    scope_id: str = ""


class GpuUtilization(Part):
    """One of the GPUs that the node offers."""

    uuid: str = ""
    name: str = ""
    busy_percent: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    power_mw: int | None = None
    temperature_c: int | None = None
    problem: str = ""  # Why nothing is known of it, for people.


class ProcessRole(enum.StrEnum):
    """What a group of processes is to its node."""

    WORKER = "worker"
    DRIVER = "driver"
    AGENT = "agent"
    CONTROL = "control service"
    AUTOSCALER = "autoscaler"
    DASHBOARD = "dashboard"
    FORK_SERVERS = "fork servers"  # With the commands that build runtime environments.


class ProcessUtilization(Part):
    """A process, together with those that it has started."""

    role: ProcessRole
    name: str  # Of a worker or a driver.
    pid: int
    process_count: int
    cpus: float | None
    # Pages that processes share are split among them, so that sums are right.
    memory: int | None  # What the kernel cannot drop, without the object store.
    resident: int | None  # With mapped files and the object store.
    read_per_s: float | None  # In bytes that reached a disk.
    written_per_s: float | None
    open_files: int | None
    gpu_memory: int | None = None
    gpu_percent: int | None = None  # Added up over the GPUs.


class NodeUtilization(Part):
    """One measurement of a node."""

    machine: str  # Equal for nodes that share a kernel.
    machine_cpus: int
    machine_memory: Level
    cpu: Level
    memory: Level
    disks: list[DiskSpace]
    disk_traffic: DiskTraffic | None
    network: NetworkTraffic | None
    gpus: list[GpuUtilization]  # In the order of the node's devices.
    processes: list[ProcessUtilization]
    interval_s: float  # Over which the rates were taken.
