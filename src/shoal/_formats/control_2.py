"""The records of control.db, format 2.

The file is SQLite, marked by `application_id` and `user_version`, with one table of kind, key,
value and checksum. `RECORD_TYPES` lists the kinds. A value is msgpack, in which each class below is
a map from the names of its fields. So those names are on users' disks: never change or remove one.
Add a field at the end of its class, with a default that is right for the records that lack it. Any
other change needs a new format, and a migration.

These classes repeat much of the wire's messages on purpose, so that the messages can change freely.
Times are Unix times. The pickles within name only public paths and `entry_points`.
"""

import enum
from typing import Any

from msgspec import Struct, field

FORMAT_VERSION = 2

Resources = dict[str, int]
"""Amounts by name, in units of 1/10,000."""


class LabelConstraint(Struct):
    """A node's label has one of the values (any value, if None), or the opposite if negated."""

    key: str
    values: list[str] | None
    negated: bool = False


LabelSelector = list[LabelConstraint]


class Policy(Struct):
    """The share of the cluster that a job gets."""

    account: str = ""  # The id of the job, despite its name.
    weight: float = 1.0
    quota: Resources = field(default_factory=dict)
    account_name: str = ""
    user: str = ""
    parent_jobs: list[str] = field(default_factory=list)


class Cluster(Struct):
    """The cluster's id, and how many times its control service has been started."""

    cluster_id: str
    incarnation: int


class NodeVersions(Struct):
    """What a node runs."""

    protocol: int
    python: str
    shoal: str = ""


class Node(Struct):
    """A node, dead or alive. Its load is not kept: a node that is alive reports it again."""

    node_id: str
    address: str
    labels: dict[str, str]
    resources: Resources
    gpu_units: list[int]  # For each device.
    report_number: int  # Of the latest report that this record reflects.
    is_guest: bool
    is_draining: bool
    ip: str
    hostname: str
    name: str
    is_head: bool
    versions: NodeVersions | None
    cause_of_death: str
    began_at: float
    ended_at: float
    gpu_bytes: list[int] = []  # The memory of each device, or 0 if unknown. Empty if all are.
    grace_s: float | None = None  # Of a relayed node: how long it may be silent.
    is_cordoned: bool = False
    has_left: bool = False  # It is dead because it was drained or stopped.


class Driver(Struct):
    """A program that has connected to the cluster."""

    job_id: str
    address: str
    namespace: str
    is_running: bool = True
    pid: int = 0
    entrypoint: str = ""
    policy: Policy = field(default_factory=Policy)
    began_at: float = 0.0
    ended_at: float = 0.0
    uncaught_exception: str = ""


# Actors


class ActorIdentity(Struct):
    """What never changes about an actor."""

    actor_id: bytes
    class_name: str
    name: str
    namespace: str
    detached: bool
    max_restarts: int
    interface: bytes  # Its methods, encoded as in a handle. Only for a named actor.
    is_library_helper: bool = False
    is_internal: bool = False


class ActorPhase(enum.Enum):
    """The state of an actor."""

    PENDING = "PENDING"
    ALIVE = "ALIVE"
    RESTARTING = "RESTARTING"
    DEAD = "DEAD"


class ActorLease(Struct):
    """Where an actor runs."""

    agent: str
    number: int
    worker: str


class KillRequest(Struct):
    """A request to kill an actor that has been carried out, and may be sent again."""

    sender: str
    number: int


class Actor(Struct):
    """An actor that has not died for good."""

    identity: ActorIdentity
    creator: str
    state: ActorPhase
    restarts: int
    lease: ActorLease | None
    kills: list[KillRequest] = field(default_factory=list)
    is_preempted: bool = False
    life: "ActorLife | None" = None


class ActorDeath(Struct):
    """What the callers of a dead actor are told."""

    restarts: int
    error: bytes  # Pickled.
    is_intended: bool = False
    life: "ActorLife | None" = None


class LogFormat(Struct):
    """A program's `LoggingConfig`."""

    encoding: str
    level: str
    attributes: list[str]


class SubmissionKey(Struct):
    """Names a submitted job."""

    submission_id: str
    key: str


class Program(Struct):
    """What a worker needs to know of the program that created its actor."""

    job_id: str
    driver: str
    namespace: str
    sys_path: list[str]
    cwd: str
    log_to_driver: bool
    as_ray: bool
    detach_actors: bool = False
    log_format: LogFormat | None = None
    policy: Policy = field(default_factory=Policy)
    submission: SubmissionKey | None = None


class NodePreference(Struct):
    """A `NodeAffinitySchedulingStrategy`."""

    node_id: str
    soft: bool
    spill_on_unavailable: bool = False
    fail_on_unavailable: bool = False


class GroupBundle(Struct):
    """A `PlacementGroupSchedulingStrategy`."""

    group_id: str
    bundle_index: int
    captures_children: bool


class Requirements(Struct):
    """All that decides where and when an actor runs."""

    resources: Resources
    label_selectors: list[LabelSelector]  # The first choice, then the fallbacks.
    preferred_labels: LabelSelector
    spread: bool
    node_affinity: NodePreference | None
    group_bundle: GroupBundle | None
    for_actor: bool
    needs_cpu_node: bool
    depth: int
    runtime_env: str  # JSON.
    priority: int = 0
    preemption_grace_s: float | None = None
    priority_ceiling: int | None = None
    time_limit_s: float | None = None
    is_command: bool = False
    awaited_by: list[str] = field(default_factory=list)


class Blob(Struct):
    """Where a large value lies in the object store."""

    key: bytes
    size: int
    agent: str
    owner: str


class ObjectReference(Struct):
    """An object, and the process that owns it."""

    object_id: bytes
    owner: str


class ErrorKind(enum.Enum):
    """Whether a value is an error, and whose."""

    NONE = "NONE"
    USER = "USER"
    SYSTEM = "SYSTEM"


class ReferenceBackup(Struct):
    """The value behind one of a value's references, in case its owner does not answer."""

    position: int
    data: bytes | Blob


class RichValue(Struct):
    """A value that is more than a plain pickle."""

    data: bytes | Blob
    references: list[ObjectReference] = field(default_factory=list)
    error_kind: ErrorKind = ErrorKind.NONE
    source: ObjectReference | None = None
    backups: list[ReferenceBackup] = field(default_factory=list)


class ResolvedArgument(Struct):
    """The value of an argument that was given as a reference."""

    position_or_keyword: int | str
    value: bytes | RichValue


class Constructor(Struct):
    """How to build an actor."""

    code: bytes | RichValue
    arguments: bytes | RichValue
    resolved_arguments: list[ResolvedArgument] | None
    interface: bytes
    is_async: bool
    concurrency_limits: dict[str, int]  # By concurrency group; "" is the default one.


class ActorPlacement(Struct):
    """All that is needed to start an actor again."""

    program: Program
    requirements: Requirements
    constructor: Constructor
    agent: str  # The one to ask first.
    is_anchored: bool


# History


class ErrorText(Struct):
    """An error, as the lists show it."""

    kind: str
    text: str
    exception: str
    headline: str
    raised_by_constructor: bool


class ActorLife(Struct):
    """An actor, as the lists show it. A time that is not known is 0."""

    identity: ActorIdentity  # Without its interface.
    creator: str
    state: ActorPhase
    restarts: int
    requirements: Requirements | None
    workers: list[str]
    has_worker: bool
    is_constructed: bool
    created_at: float
    started_at: float
    constructed_at: float
    ended_at: float
    death: ErrorText | None
    death_reason: str
    has_failed: bool


class TaskFunction(Struct):
    """What the calls of one function or method have in common."""

    name: str
    function: str
    requirements: Requirements | None  # None for a method.
    is_internal: bool


class TaskAttempt(Struct):
    """An attempt that did not finish, or was a retry."""

    serial: int
    batch: int
    owner_id: bytes
    number: int
    function: TaskFunction
    actor_id: bytes
    worker: str
    began_at: float  # If `took_s` is negative, it never ran, and this is when it ended.
    took_s: float
    is_estimate: bool
    outcome: str  # FINISHED, FAILED, CANCELLED, LOST, RETRIED or PREEMPTED.
    attempt: int
    parent_id: bytes
    error: ErrorText | None


class TaskCount(Struct):
    """How many attempts of one name have had one outcome."""

    name: str
    is_actor_call: bool
    is_internal: bool
    outcome: str
    count: int


class UnfinishedTask(Struct):
    """A task that its owner had not seen end."""

    number: int
    function: int  # A position in `TaskOwner.functions`.
    actor_id: bytes
    worker: str
    attempt: int
    parent_id: bytes
    began_at: float


class TaskOwner(Struct):
    """How many of a live process's batches have been counted, and what it had yet to finish."""

    next_batch: int
    reported_at: float
    functions: list[TaskFunction]
    unfinished_counts: list[int]  # For each of the functions.
    unfinished: list[UnfinishedTask]  # The oldest ones.


# Placement groups


class Bundles(Struct):
    """One way to place a group: the resources and the label selector of each bundle."""

    resources: list[Resources]
    label_selectors: list[LabelSelector]


class GroupDefinition(Struct):
    """A placement group as it was asked for."""

    group_id: str
    name: str
    namespace: str
    detached: bool
    strategy: str
    domain_label: str
    choices: list[Bundles]  # The first choice, then the fallbacks.
    creator: str
    priority: int = 0
    policy: Policy = field(default_factory=Policy)
    priority_ceiling: int | None = None
    preferred_node_id: str = ""
    time_limit_s: float | None = None
    is_command: bool = False
    awaited_by: list[str] = field(default_factory=list)


class Group(Struct):
    """A placement group, and where it is."""

    definition: GroupDefinition
    state: str  # PENDING, CREATED, RESCHEDULING or REMOVED.
    choice: int
    node_ids: list[str]  # For each bundle; empty while it has no node.


class RequestedBundles(Struct):
    """Some equal bundles of `request_resources`."""

    resources: Resources
    label_selector: LabelSelector
    copies: int


# Submitted jobs


class JobArray(Struct):
    """The runs of an array."""

    ranges: list[list[int]]  # Each is a start, a stop that is left out, and a step.
    throttle: int


class SubmittedJob(Struct):
    """A job as it was submitted."""

    submission_id: str
    key: str
    entrypoint: str
    command: list[bytes]
    submitter_folder: str
    runtime_env: str  # JSON.
    resources: Resources
    label_selector: LabelSelector
    metadata: dict[str, str]
    priority: int | None
    weight: float | None
    quota: Resources
    time_limit_s: float | None
    max_kept_bytes: int | None = None
    user: str = ""
    account: str = ""
    array: JobArray | None = None
    after: list[str] = field(default_factory=list)
    retries: int = 0
    gang_size: int = 0
    output: str = ""
    parent_jobs: list[str] = field(default_factory=list)


class Outcome(Struct):
    """How a submitted job ended."""

    status: str
    message: str
    error_type: str = ""
    exit_code: int | None = None
    is_node_lost: bool = False


class FirstDriver(Struct):
    """The first of a submitted job's programs to connect."""

    job_id: str
    pid: int


class ArchiveState(enum.Enum):
    """What has become of the files that a job wrote on one node."""

    OPEN = "OPEN"
    SENDING = "SENDING"
    KEPT = "KEPT"
    LOST = "LOST"
    DROPPED = "DROPPED"


class FilesNotKept(Struct):
    """Files that a job wrote, and that are not in its archive."""

    reason: str
    count: int
    size: int
    examples: list[str]


class Archive(Struct):
    """The files that a job wrote in one copy of its folder. See `job_archives`."""

    node_id: str
    upload_digest: str
    is_main: bool
    state: ArchiveState
    size: int
    file_count: int
    not_kept: list[FilesNotKept]
    problem: str
    was_in_use: bool
    unsent_path: str
    rerun: int = 0


class SubmittedJobStatus(Struct):
    """What has become of a submitted job."""

    submitted_at: float
    supervisor_id: bytes  # Empty, except in what was upgraded from format 1.
    node_id: str
    node_ip: str
    began_at: float | None
    ended_at: float | None
    is_stopping: bool
    outcome: Outcome | None
    first_driver: FirstDriver | None
    archives: list[Archive] = field(default_factory=list)
    pending_outcome: Outcome | None = None  # Becomes the outcome when its files have come.
    attempts: int = 0
    retries_used: int = 0
    reruns: int = 0
    stopped_by: str = ""
    gang_node_ids: list[str] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)
    failure: Outcome | None = None  # Of a part of it, while others may still run.


class GivenRun(Struct):
    """A run that a supervisor has been given."""

    index: int | None
    attempt: int
    rank: int | None
    peers: list[str]
    port: int


class JobSupervisor(Struct):
    """A worker that runs a submitted job's command."""

    submission_id: str
    agent: str
    lease: int
    last_report: int
    runs: list[GivenRun]


class JobDeletion(Struct):
    """Who has deleted another user's job."""

    owner: str
    deleted_by: str
    deleted_at: float


# Accounts


class Account(Struct):
    """What has been set for an account."""

    weight: float
    quota: Resources


class PastUse(Struct):
    """An account's CPU and GPU seconds, faded by the half-life up to a time."""

    faded_at: float
    cpu_s: float
    gpu_s: float
    contested_cpu_s: float  # The part for which another account's work was waiting.
    contested_gpu_s: float


class Usage(Struct):
    """The CPU and GPU seconds of one user under one account."""

    account: str
    user: str
    cpu_s: float
    gpu_s: float


class UsagePeriod(Struct):
    """All use of the cluster in one period. Periods of different lengths overlap."""

    start: int
    length_s: int
    totals: list[Usage]


class NodeUsage(Struct):
    """How much of a live node's use the periods contain."""

    reported_at: float
    totals: list[Usage]


# Events


class Event(Struct):
    """Something that has happened in the cluster."""

    event_id: str
    time: float
    kind: str
    severity: str
    source: str
    message: str
    subjects: dict[str, str]


class DroppedEvents(Struct):
    """How many events of a kind have made room for later ones, and the time of the latest."""

    kind: str
    count: int
    until: float


class Head(Struct):
    """The latest head, and when it was last known to be up."""

    node_id: str
    seen_at: float
    is_stopped: bool


class LogChunk(Struct):
    """Consecutive lines of a worker's output, or a gap where they were.

    `data` is msgpack: a list of [time, whether it is stderr, label, task id, text]. The causes of
    a gap are WORKER_BOUND, CLUSTER_BOUND, TOO_FAST, HEAD_AWAY and HEAD_LOST.
    """

    serial: int
    first_line: int
    lines: int
    began_at: float
    ended_at: float
    tasks: list[bytes] | None  # None if they are many.
    data: bytes
    gap_causes: list[str]  # Empty unless it is a gap.
    is_protected: bool


class LogSource(Struct):
    """A worker that has a log."""

    worker: str
    node_id: str
    pid: int
    actor_id: bytes
    actor_name: str
    actor_line: int
    unfinished: LogChunk | None


class NodeLogs(Struct):
    """How much of a node's output the head has had. Nodes of format 1 have no such record."""

    state: str  # OPEN, CLOSED, UNHEARD, LOST or NOT_KEPT.
    complete_until: float
    ended_at: float
    last_batch: int
    forgotten_until: float


class WorkerEnd(Struct):
    """How a worker ended."""

    reason: str  # Such as UNKNOWN, OUT_OF_MEMORY or NOT_NEEDED.
    code: int | None  # This and the signal are both None if its status is not known.
    signal: int | None
    detail: str


class Worker(Struct):
    """A worker process, as its agent last reported it."""

    name: str
    pid: int
    began_at: float
    ended_at: float
    end: WorkerEnd | None


RECORD_TYPES: dict[str, Any] = {
    "cluster": Cluster,  # Its key is empty.
    "node": Node,  # By node id.
    "job": Driver,  # By the driver's address.
    "actor": Actor,  # By actor id, in hex.
    "order": ActorPlacement,  # By actor id, in hex.
    "death": ActorDeath,  # By actor id, in hex.
    "dropped actors": int,  # How many dead actors have been forgotten. Its key is empty.
    "dropped jobs": int,  # How many ended drivers have been forgotten. Its key is empty.
    "history start": float,  # When tasks began to be counted, or 0 for always. Its key is empty.
    "task failure": TaskAttempt,  # By serial number.
    "task totals": list[TaskCount],  # By job id. The key of the cluster's is empty.
    "task owner": TaskOwner,  # By the process's address.
    "worker": Worker,  # By its address, without host and port.
    "group": Group,  # By group id.
    "floor": list[RequestedBundles],  # Its key is empty.
    "package": bytes,  # An uploaded zip file, by its digest.
    "job order": SubmittedJob,  # By submission id.
    "job progress": SubmittedJobStatus,  # By submission id.
    "job run": SubmittedJobStatus,  # Of a run of an array, by "submission id/index".
    "job supervisor": JobSupervisor,  # By the worker's address.
    "job deletion": JobDeletion,  # By submission id.
    "job log": bytes,  # A piece of a log, by "submission id/offset".
    "log source": LogSource,  # By the worker's name.
    "log chunk": LogChunk,  # By "worker's name/serial".
    "log node": NodeLogs,  # By the first 12 digits of the node's id.
    "account": Account,  # By name.
    "half-life": float,  # Of past use, in seconds. Its key is empty.
    "past use": PastUse,  # By account.
    "usage period": UsagePeriod,  # By "length/start".
    "node usage": NodeUsage,  # By node id.
    "event": Event,  # By its position in the order of arrival, from 1.
    "dropped events": DroppedEvents,  # By their kind.
    "head": Head,  # Its key is empty.
    "key-value": bytes,  # A value of the key-value store, by "namespace/key", both in hex.
    "key-value write": int,  # How many keys a recent write added or deleted, by the write's id.
}
