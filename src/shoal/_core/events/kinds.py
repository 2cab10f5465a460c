"""The kinds of cluster event. Their names are shown to users and stored, so never change one."""

import enum


class Severity(enum.StrEnum):
    """How grave an event is, the mildest first."""

    INFO = "INFO"
    WARNING = "WARNING"  # Work was disturbed, and may recover.
    ERROR = "ERROR"  # Something has failed or is lost.


class EventSource(enum.StrEnum):
    """Who has recorded an event. The values are Ray's."""

    CONTROL = "GCS"
    JOB_QUEUE = "JOBS"
    AGENT = "RAYLET"
    AUTOSCALER = "AUTOSCALER"


class EventKind(enum.Enum):
    """What has happened."""

    HEAD_STARTED = enum.auto()
    HEAD_STOPPED = enum.auto()
    HEAD_RESTARTED = enum.auto()
    HEAD_RECOVERED = enum.auto()  # It has started again after an end that was not clean.
    CONTROL_RESTARTED = enum.auto()
    HEAD_UNREACHABLE = enum.auto()
    HEAD_REACHABLE = enum.auto()

    NODE_JOINED = enum.auto()
    NODE_DRAINING = enum.auto()
    NODE_LEFT = enum.auto()
    NODE_DIED = enum.auto()
    NODE_REJOINING = enum.auto()
    NODE_CORDONED = enum.auto()
    NODE_UNCORDONED = enum.auto()
    NODE_INCOMPATIBLE = enum.auto()

    WORKER_CRASHED = enum.auto()
    WORKER_KILLED = enum.auto()
    WORKER_START_FAILED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    PREEMPTED = enum.auto()
    TIME_LIMIT = enum.auto()
    TASK_INTERRUPTED = enum.auto()  # Its worker died under it, or was preempted.

    ACTOR_RESTARTING = enum.auto()
    ACTOR_DIED = enum.auto()
    GROUP_DAMAGED = enum.auto()
    GROUP_REPAIRED = enum.auto()

    JOB_SUBMITTED = enum.auto()
    JOB_SUCCEEDED = enum.auto()
    JOB_FAILED = enum.auto()
    JOB_RUN_FAILED = enum.auto()
    JOB_STOPPED = enum.auto()
    JOB_CANCELLED = enum.auto()
    JOB_RETRIED = enum.auto()
    JOB_RERUN = enum.auto()
    JOB_DELETED = enum.auto()
    ACCOUNT_CHANGED = enum.auto()

    INSTANCE_LAUNCHED = enum.auto()
    INSTANCE_LAUNCH_FAILED = enum.auto()
    INSTANCE_DRAINING = enum.auto()
    INSTANCE_REMOVED = enum.auto()
    AUTOSCALER_FAILED = enum.auto()
    AUTOSCALER_RECOVERED = enum.auto()

    EVENTS_DROPPED = enum.auto()

    @property
    def severity(self) -> Severity:
        if self in _ERRORS:
            return Severity.ERROR
        return Severity.WARNING if self in _WARNINGS else Severity.INFO


_ERRORS = {
    EventKind.HEAD_RECOVERED,
    EventKind.CONTROL_RESTARTED,
    EventKind.NODE_DIED,
    EventKind.NODE_INCOMPATIBLE,
    EventKind.WORKER_CRASHED,
    EventKind.WORKER_START_FAILED,
    EventKind.OUT_OF_MEMORY,
    EventKind.ACTOR_DIED,
    EventKind.JOB_FAILED,
    EventKind.JOB_RUN_FAILED,
    EventKind.INSTANCE_LAUNCH_FAILED,
    EventKind.AUTOSCALER_FAILED,
}
_WARNINGS = {
    EventKind.HEAD_UNREACHABLE,
    EventKind.NODE_REJOINING,
    EventKind.WORKER_KILLED,
    EventKind.PREEMPTED,
    EventKind.TIME_LIMIT,
    EventKind.TASK_INTERRUPTED,
    EventKind.ACTOR_RESTARTING,
    EventKind.GROUP_DAMAGED,
    EventKind.JOB_CANCELLED,
    EventKind.JOB_RETRIED,
    EventKind.EVENTS_DROPPED,
}
