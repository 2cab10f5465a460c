"""What the control service keeps of the past: task events, users' metrics, and actors' lives."""

import enum

from msgspec import Struct

from shoal._core.ids import ActorId, ProcessId, TaskId
from shoal._core.protocol.messages.actors import ActorInfo, ActorState
from shoal._core.protocol.messages.base import Message, Part, Question
from shoal._core.scheduling.request import Request

HISTORY_LIMIT = 100_000
"""The most ended tasks that are remembered, and the most pending ones that an owner lists."""

OTHER_NAMES = "(others)"
"""The name under which tasks are counted once there are too many names."""

NO_DURATION = -1.0
"""In place of the duration of an attempt that is not known to have run."""


class TaskOutcome(enum.StrEnum):
    """How an attempt ended. Ray's state of it is FAILED for all but the first."""

    FINISHED = "FINISHED"
    FAILED = "FAILED"  # For good.
    CANCELLED = "CANCELLED"
    LOST = "LOST"  # Its owner died first.
    RETRIED = "RETRIED"  # It failed, and its task went on to another attempt.
    PREEMPTED = "PREEMPTED"  # It was stopped, to be run again under the same attempt number.


class TaskKind(Struct, array_like=True, frozen=True, cache_hash=True, gc=False):
    """What the task events of one function or method have in common."""

    name: str
    function: str  # The name that it would have without the `name` option.
    request: Request | None  # None for an actor call.
    is_internal: bool = False  # It is a method of an internal actor.


class ErrorSummary(Struct, array_like=True, frozen=True, cache_hash=True, gc=False):
    """An error, as text."""

    kind: str  # The class of the runtime's exception.
    text: str
    exception: str  # The class of what user code raised, or else the same as `kind`.
    headline: str  # That class, and the first line of its message.
    raised_by_constructor: bool = False  # The actor died because its constructor raised.


class AttemptDetail(Part):
    """More about an attempt that is a retry, was submitted by a task, or did not finish."""

    position: int  # In its batch.
    attempt: int
    parent: TaskId
    error_summary: int  # A position in `TaskEventBatch.error_summaries`, or -1.
    outcome: TaskOutcome
    is_estimate: bool = False  # Its worker never answered, so its times are its owner's estimate.


class TaskEventBatch(Part):
    """Ended attempts, by column. Kinds, actors and workers are positions in the first lists."""

    all_kinds: list[TaskKind]
    all_actors: list[bytes]
    all_workers: list[str]
    error_summaries: list[ErrorSummary]
    numbers: list[int]
    kinds: list[int]
    actors: list[int]
    workers: list[int]
    began: list[float]  # For one that has no duration: when it ended.
    took_s: list[float]
    details: list[AttemptDetail]


class CountKey(Struct, array_like=True, frozen=True, cache_hash=True, gc=False):
    """What attempts are counted by."""

    name: str
    is_actor_call: bool
    is_internal: bool
    outcome: TaskOutcome

    @classmethod
    def of(cls, kind: TaskKind, outcome: TaskOutcome) -> "CountKey":
        return cls(kind.name, kind.request is None, kind.is_internal, outcome)


TaskCounts = list[tuple[CountKey, int]]


class UnfinishedTask(Part):
    """What the history is to say of a task if its owner dies."""

    number: int
    kind: int  # A position in `UnfinishedTasks.kinds`.
    actor_id: ActorId
    worker: str
    attempt: int
    parent: TaskId
    began: float  # An estimate, or 0 if it is not thought to be running.


class UnfinishedTasks(Part):
    """An owner's pending tasks: how many there are of each kind, and the oldest ones."""

    kinds: list[TaskKind]
    counts: list[int]
    listed: list[UnfinishedTask]


class AddTaskEvents(Question[None], tag=144):
    """An owner's next batch. It is answered once it has been saved."""

    serial: int  # An owner numbers its batches from 0.
    batch: bytes  # An encoded `TaskEventBatch`.
    listed: dict[TaskOutcome, int]  # How many attempts that has.
    has_failures: bool  # Whether any of them is a retry, or did not finish.
    counts: TaskCounts  # Of those attempts, and of any that had to be left out.
    unfinished: UnfinishedTasks | None = None  # None if they are as last reported.
    is_last: bool = False  # The owner is ending, and could not send it again.
    is_first_unanswered: bool = False  # So no earlier batch will come again.


class KeptAttempt(Part):
    """A failure or a retry, which outlasts its batch. The fields are those of a batch."""

    serial: int
    batch: int  # That batch's serial number in the history.
    owner: ProcessId
    number: int
    kind: TaskKind
    actor_id: ActorId
    worker: str
    began: float
    took_s: float
    is_estimate: bool
    outcome: TaskOutcome
    attempt: int
    parent: TaskId
    error: ErrorSummary | None


class TaskHistory(Part):
    """The batches that the control service has, from `first` on, and what is left of older ones."""

    oldest: int  # The serial number of the oldest batch that is kept.
    first: int
    batches: list[tuple[str, bytes]]  # With their owners.
    older_serials: list[int]  # Of all the attempts that are kept from older batches.
    older: list[KeptAttempt]  # Those of them that were asked for.


class ListTaskEvents(Question[TaskHistory], tag=145):
    """Asks for the batches, and for the older attempts, from these serial numbers on."""

    first: int = 0
    first_older: int = 0


class TaskTotals(Part):
    """The attempts that have ended since the cluster's first start."""

    of_cluster: TaskCounts
    by_job: dict[str, TaskCounts]


class GetTaskTotals(Question[TaskTotals], tag=371):
    """Asks for the cluster's totals, and perhaps for each job's."""

    by_job: bool = False


class HistoryGaps(Part):
    """What the control service has not kept."""

    unlisted_attempts: dict[TaskOutcome, int]  # These are still in the totals.
    unlisted_at_restart: dict[TaskOutcome, int]  # Those of them that were gone at the last one.
    forgotten_actors: int
    forgotten_programs: int
    restarted_at: float  # 0 if the service has never been restarted.
    counted_since: float  # 0 unless a version that saved no history ran the cluster until then.


class GetHistoryGaps(Question[HistoryGaps], tag=372):
    """Asks what the lists lack."""


class MetricSeries(Struct, array_like=True, frozen=True, cache_hash=True, gc=False):
    """One of a user's metrics, with one set of tags."""

    kind: str  # "counter", "gauge" or "histogram".
    name: str
    description: str
    tags: tuple[tuple[str, str], ...]
    boundaries: tuple[float, ...] = ()


MetricReadings = list[tuple[MetricSeries, list[float]]]
"""For a gauge, its value. For a counter, its increase. For a histogram, the increase of each bucket
and then that of the sum."""


class AddMetrics(Message, tag=146):
    """What a process has recorded since it last sent this."""

    readings: MetricReadings


class MetricTotals(Part):
    """The totals of users' metrics."""

    readings: list[tuple[MetricSeries, str, list[float]]]  # The string is a gauge's process.
    dropped: int  # How many readings were left out, because there were too many series.


class ListMetrics(Question[MetricTotals], tag=147):
    """Asks for the totals of users' metrics."""


class ActorProfile(Part):
    """The life of an actor, as the lists show it."""

    info: ActorInfo
    creator: str
    created_at: float  # This time and those below are 0 if an earlier version did not save them.
    state: ActorState = ActorState.PENDING
    restarts: int = 0
    request: Request | None = None  # None until its arguments are ready, or if it was not saved.
    workers: list[str] = []  # The latest ones that it has had, oldest first.
    housed_at: float = 0.0
    constructed_at: float = 0.0
    ended_at: float = 0.0
    death: ErrorSummary | None = None
    death_reason: str = ""  # One of Ray's, such as "RAY_KILL".
    has_worker: bool = False  # The last of `workers`. A dead actor had it when it died.
    is_constructed: bool = False  # In that worker.
    has_failed: bool = False  # It died, and not because it was ended or its owner was.


class ProfileActors(Question[list[ActorProfile]], tag=148):
    """Asks for all actors, the dead ones included, or for `only` one."""

    only: ActorId | None = None
