"""What the control service must remember across a restart: records, each with a kind and a key.

The machines save a record whenever it changes. The process around them writes the changes to disk
before it sends anything, so whatever anyone has been told survives. `shoal._formats.control_2`
lists the kinds, and says how each is stored.
"""

from typing import TypeVar

import msgspec

from shoal._core.protocol.messages import (
    ActorInfo,
    ActorProfile,
    ActorSpec,
    ActorState,
    Job,
    Part,
    RunAssignment,
    TaskCounts,
    UnfinishedTasks,
    Usage,
)
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import Shape

T = TypeVar("T")


class SavedCluster(Part):
    """The cluster's id, and how many times its control service has been started."""

    cluster_id: str
    incarnation: int


class SavedHead(Part):
    """The latest head, and when it was last known to be up."""

    node_id: str
    seen_at: float
    is_stopped: bool  # Whether it has ended cleanly.


class SavedActor(Part):
    """The state of an actor that has not died for good."""

    info: ActorInfo
    creator: str
    state: ActorState
    restarts: int
    lease: tuple[str, int, str] | None  # Agent, number and worker.
    kills: list[tuple[str, int]] = msgspec.field(default_factory=list)  # Asker and question.
    is_preempted: bool = False  # Why it is restarting.
    profile: ActorProfile | None = None  # An earlier version saved none.


class SavedPlacement(Part):
    """All that is needed to ask for a worker for an actor, and to build it there."""

    job: Job
    request: Request
    actor_spec: ActorSpec
    agent: str
    prefer_local: bool


class SavedDeath(Part):
    """What the callers of a dead actor are told."""

    restarts: int
    error: bytes
    is_intended: bool = False
    profile: ActorProfile | None = None  # An earlier version saved none.


class SavedTaskTotals(Part):
    """The ended attempts of the cluster, or of one job."""

    counts: TaskCounts


class SavedTaskOwner(Part):
    """A live process that has sent task events."""

    next_batch: int = 0
    reported_at: float = 0.0
    unfinished: UnfinishedTasks | None = None


class SavedAccount(Part):
    """What has been set for an account."""

    weight: float
    quota: Shape


class SavedPastUse(Part):
    """What is left of an account's use, as it was at a Unix time."""

    faded_at: float
    cpu_s: float = 0.0
    gpu_s: float = 0.0
    contested_cpu_s: float = 0.0  # The part for which another account's work was waiting.
    contested_gpu_s: float = 0.0


class SavedUsagePeriod(Part):
    """All use of the cluster in one period."""

    start: int  # A Unix time.
    length_s: int
    totals: list[Usage]


class SavedNodeUsage(Part):
    """The last totals of a node that have been counted."""

    reported_at: float
    totals: list[Usage]


class SavedSupervisor(Part):
    """A supervisor that has been given runs."""

    submission_id: str  # Of the job for which it is leased.
    agent: str
    lease: int
    serial: int  # Of the last report that was acted on.
    runs: list[RunAssignment]


class SavedDeletion(Part):
    """Tells who has deleted another user's job."""

    owner: str
    deleted_by: str
    deleted_at: float


class Records:
    """Keeps nothing, which suits a service that cannot be restarted. `DurableRecords` keeps all."""

    def restore(self, kind: str, record_type: type[T]) -> dict[str, T]:
        """The records of a kind by key, in the order of their first saving. Call it once a kind."""
        return {}

    def save(self, kind: str, key: str, value: object) -> None:
        """Keeps the value as it is now, in place of any earlier one."""

    def erase(self, kind: str, key: str) -> None:
        """Forgets a record, if there is one."""

    def next_incarnation(self, cluster_id: str) -> SavedCluster:
        """Counts this start of the service. The id is used only if none has been saved."""
        cluster = self.restore("cluster", SavedCluster).get("", SavedCluster(cluster_id, 0))
        cluster.incarnation += 1
        self.save("cluster", "", cluster)
        return cluster
