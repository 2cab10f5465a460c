"""The messages between a launcher and its node, and between an agent and its fork servers.

They go over a socket pair between two processes of one version, and so are no part of the protocol.
"""

from msgspec import Struct

from shoal._core.protocol.messages import Job, WorkerExit
from shoal._runtime.net.node_folder import NodeFile, PortRanges, Site, Tls

MAX_SETUP_BYTES = 200_000  # Of one such message.
SHORTAGE_STATUS = 100  # A worker that a limit keeps from starting exits with this plus errno.
CLUSTER_FILE = "cluster.yaml"  # In the folder of a head that has an autoscaler.
WORKER_VARIABLE = "SHOAL_WORKER"  # Tells whose a process is after it has left its group.
REJOIN_VARIABLE = "_SHOAL_REJOIN"  # Has the configuration of a node that restarts to rejoin.

# What `_runtime/node/launcher_variables.py` reads.
LABEL_VARIABLES = {
    "RAY_NODE_MARKET_TYPE": "ray.io/market-type",
    "RAY_NODE_TYPE_NAME": "ray.io/node-group",
    "RAY_NODE_ZONE": "ray.io/availability-zone",
    "RAY_NODE_REGION": "ray.io/availability-region",
}
OVERRIDE_LABELS = "RAY_OVERRIDE_LABELS"
OVERRIDE_RESOURCES = "RAY_OVERRIDE_RESOURCES"
NODE_VARIABLES = (*LABEL_VARIABLES, OVERRIDE_LABELS, OVERRIDE_RESOURCES)


class SidecarPorts(Struct):
    """Which listening sockets come with a head's `NodeConfig`, in this order."""

    has_dashboard: bool
    has_metrics: bool
    hosts: list[str]  # Names by which the dashboard may be reached.


class NodeConfig(Struct):
    """All that a node is told when it starts. Where a value is None, the node chooses."""

    # "init", "start" (the command), "cluster" (`cluster_utils` or `shoal slurm`), or "driver" for
    # the empty node of a driver on a machine outside the cluster.
    started_by: str
    head: str = ""  # The host:port to join, or empty to be the head.
    port: int | None = None  # Of a head. None: no TCP at all. 0: any free port.
    any_port_will_do: bool = False  # If `port` is taken, use a free one.
    client_port: int | None = None  # A second port of a head, which does all that the first does.
    tries_client_port: bool = False  # It takes Ray's usual second port, if that is free.
    agent_port: int | None = None
    ports: PortRanges = ()  # For its other processes, and for its agent if that has no port.
    insists_on_relay: bool = False  # Of a driver's node: even if it could do without the relay.
    ip: str = ""
    name: str = ""
    resources: dict[str, int] = {}  # CPU, GPU and memory default to what the machine has.
    gpu_memory: list[int] = []  # As stated: the bytes of each GPU, or one size for all.
    labels: dict[str, str] = {}
    store_bytes: int | None = None
    temp_dir: str | None = None
    overflow_dir: str | None = None
    token_file: str = ""
    token: bytes = b""  # One that is in no file, until the node has written its own copy.
    tls: Tls | None = None
    outlives_launcher: bool = False
    keeps_log: bool = False  # It logs to its folder, as one that outlives its launcher always does.
    state_dir: str = ""  # Of a head that can be started again.
    node_timeout_s: float = 10.0
    reconnect_grace_s: float = 30.0  # The node timeout of a relayed node.
    drain_deadline_s: float = 30.0  # After SIGTERM.
    memory_threshold: float = 0.95
    cluster_file: str = ""  # Of a head that is to have an autoscaler.
    sidecar: SidecarPorts | None = None  # Of a head that is to serve a dashboard or metrics.
    folder: str = ""  # Set only when rejoining: the new folder, which has the token.
    cluster_id: str = ""  # Set only when rejoining: the cluster that it was in.


class NodeStarted(Struct, tag=True):
    """The node has joined its cluster."""

    node_file: NodeFile


class NodeNotStarted(Struct, tag=True):
    """The node could not start, with the pickled exception."""

    error: bytes


class ForkServerSetup(Struct):
    """The first message to a fork server."""

    site: Site
    agent: str
    folders_to_remove: list[str] = []  # When the agent has gone.
    log_file: str = ""
    is_isolated: bool = False  # It runs in a virtual environment of its own.
    sees_drivers_packages: bool = True  # Not so for a `py_executable` or `conda`.


class Workplace(Struct, frozen=True):
    """The variables and folders with which a job's workers run in one runtime environment."""

    job: Job
    variables: tuple[tuple[str, str], ...] = ()
    working_dir: str = ""
    modules: tuple[str, ...] = ()  # Folders for `sys.path`.


class WorkerSetup(Struct, tag=True):
    """Asks a fork server for a new worker."""

    name: str
    environment: str
    workplace: Workplace


class ImportModules(Struct, tag=True):
    """Asks a fork server for a fork of itself that imports these, and serves the enclosed socket.

    The reply comes through that socket.
    """

    workplace: Workplace
    threads: int  # For numerical libraries.
    modules: list[str]


class ModulesImported(Struct, tag=True):
    is_new: bool  # If not, the server that was asked has them already, and there is no new one.
    packages: list[str]  # All the heavy ones that it has now.
    modification_times: dict[str, int] = {}  # One changes if a package is replaced on disk.


class ImportFailed(Struct, tag=True):
    reason: str


class KillWorker(Struct, tag=True):
    name: str


class WorkerForked(Struct, tag=True):
    name: str
    pid: int


class WorkerEnded(Struct, tag=True):
    name: str
    exit: WorkerExit
    shortage: int = 0  # If it had not become ready: the errno of the limit that it ran into.


ForkServerEvent = WorkerForked | WorkerEnded | ModulesImported | ImportFailed
