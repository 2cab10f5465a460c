"""The state query: the one way to ask what the nodes and their processes are doing.

The asker names the parts that it wants, and nothing else is gathered. `fanout.py` describes how a
query travels, and what happens when somebody does not answer.
"""

import enum

import msgspec

from shoal._core.ids import NO_ACTOR, NO_TASK, ActorId, ObjectId, TaskId
from shoal._core.protocol.messages.base import Part, Question
from shoal._core.protocol.messages.debugging import Pause
from shoal._core.protocol.messages.exits import WorkerExit
from shoal._core.protocol.messages.history import TaskKind
from shoal._core.protocol.messages.values import BlobLocation
from shoal._core.protocol.messages.waits import WaitQuery, WaitReport
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import Devices, Shape


class StatePart(enum.Flag):
    """The parts of the cluster's state that a query can ask for."""

    # Agents answer these by themselves.
    LEASES = enum.auto()  # Each node's view, its leases, and the requests in its queue.
    WORKERS = enum.auto()
    LOGS = enum.auto()  # An agent answers once the head has what its workers have printed.
    # Every driver and worker answers these, once its ended tasks have reached the history.
    ACTIVITY = enum.auto()  # Only how many tasks are pending, and which are running.
    TASKS = enum.auto()
    TASK_COUNTS = enum.auto()  # The pending tasks by kind, and a list of those that may be running.
    OBJECTS = enum.auto()
    # Only the processes named in `StateQuery.waits` answer this.
    WAITS = enum.auto()
    # Agents measure this when they are asked.
    UTILIZATION = enum.auto()


class StateQuery(Part):
    """The parts that an asker wants, and what narrows them."""

    parts: StatePart
    node_id: str = ""  # The only node to ask.
    task: TaskId = NO_TASK  # For TASKS: the only one to list.
    waits: dict[str, WaitQuery] = {}  # For WAITS: by the address of the process.


# What a driver or a worker reports


class PendingTask(Part):
    """A task that its owner has not yet seen end."""

    number: int
    kind: int  # A position in `ProcessReport.kinds`.
    actor_id: ActorId
    attempt: int
    parent: TaskId
    lacks_arguments: bool
    worker: str
    is_first: bool  # Among those that its owner has sent to that worker.
    is_for_concurrent_actor: bool = False


def pending_state(lacks_arguments: bool, is_sent: bool) -> str:
    """Ray's name for the state of a task that is not known to be running."""
    if is_sent:
        return "SUBMITTED_TO_WORKER"
    return "PENDING_ARGS_AVAIL" if lacks_arguments else "PENDING_NODE_ASSIGNMENT"


class ObjectInfo(Part):
    """An object that a process knows of, and what keeps it alive there."""

    object_id: ObjectId
    owner: str
    size: int = -1
    stored: BlobLocation | None = None
    maker: str = ""  # The name of the task that is making it.
    status: str = ""  # That task's state, or "FINISHED" or "FAILED".
    attempt: int = 0
    handles: int = 0  # The program's `ObjectRef`s, generators and actor handles.
    variables: list[str] = []  # Globals of `__main__` that hold one of those.
    actor_id: ActorId = NO_ACTOR  # Set if this is the object that keeps an actor alive.
    tasks: dict[str, int] = {}  # How many pending tasks take it as an argument, by name.
    containers: list[ObjectId] = []
    borrowers: list[str] = []


class ProcessReport(Part):
    """A driver's or a worker's answer to a state query."""

    pid: int = 0
    pending_count: int = 0
    running: list[tuple[TaskId, float]] = []  # The calls that this worker has begun, and when.
    kinds: list[TaskKind] = []
    pending: list[PendingTask] = []
    pending_by_kind: list[int] = []  # For TASK_COUNTS: how many there are of each of `kinds`.
    omitted_tasks: int = 0
    objects: list[ObjectInfo] = []
    omitted_objects: int = 0
    waits: WaitReport | None = None


class QueryProcess(Question[bytes], tag=152):
    """From an agent. The reply is an encoded `ProcessReport`, which only the asker decodes."""

    query: StateQuery


# What an agent reports


class LeaseRequestRecord(Part):
    """A lease request that waits in an agent's queue."""

    holder: str
    job_id: str
    job_policy: JobPolicy
    request: Request
    count: int


class LeaseRecord(Part):
    """A lease that an agent has granted."""

    holder: str
    queue: int
    job_policy: JobPolicy
    request: Request
    held: Shape
    devices: Devices
    bundle: int  # -1 outside a placement group.
    worker: str  # Empty while the worker is starting.
    is_stalled: bool
    is_stopping: bool
    actor_id: ActorId
    actor_title: str


class BlobRecord(Part):
    """A blob in a node's store."""

    key: bytes
    size: int
    is_spilled: bool
    readers: list[str]


class WorkerRecord(Part):
    """An entry of an agent's worker registry."""

    name: str
    pid: int
    began_at: float
    ended_at: float = 0.0
    exit: WorkerExit | None = None  # Once it has ended.


class NodeReport(Part):
    """An agent's answer to a state query. The parts that were not asked for are left empty."""

    node_id: str
    processes: dict[str, bytes] = {}  # Encoded `ProcessReport`s, by address.
    silent_processes: list[str] = []  # The agent may report the running calls of these.
    pauses: list[Pause] = []  # Whatever was asked for.
    # LEASES
    view: NodeView | None = None
    leases: list[LeaseRecord] = []
    lease_requests: list[LeaseRequestRecord] = []
    # WORKERS
    workers: list[WorkerRecord] = []
    # OBJECTS
    blobs: list[BlobRecord] = []
    # UTILIZATION
    utilization: bytes = b""  # An encoded `NodeUtilization`, if the node has one.
    utilization_age_s: float = 0.0
    # LOGS
    has_unsent_logs: bool = False


class QueryNode(Question[NodeReport], tag=151):
    """Asks an agent, which first asks its processes if the query concerns them."""

    query: StateQuery


# The whole answer


class ClusterReport(Part):
    """The reports of all the nodes that answered."""

    nodes: list[NodeReport]
    silent_nodes: list[str]  # Their ids.

    def silent_processes(self) -> list[str]:
        return [address for node in self.nodes for address in node.silent_processes]

    def decode_processes(self) -> dict[str, ProcessReport]:
        """The processes' reports, by address."""
        return {
            address: msgspec.msgpack.decode(encoded, type=ProcessReport)
            for node in self.nodes
            for address, encoded in node.processes.items()
        }


class QueryCluster(Question[ClusterReport], tag=150):
    """Has the control service put a query to the agents on the asker's behalf."""

    query: StateQuery
