"""Attempts at tasks as rows, under the names of Ray's fields."""

import time
from collections.abc import Iterable
from typing import Any

from shoal._core.ids import NO_TASK, TaskId, creation_task_id, driver_task_id
from shoal._core.protocol.addresses import name_of
from shoal._state.attempts import Attempt
from shoal._state.fields import milliseconds, request_fields, worker_id
from shoal._state.reader import Row, StateReader
from shoal._support.redaction import redact_error

# Ray's `error_type` for each class of error.
_ERROR_TYPES = {
    "RayTaskError": "TASK_EXECUTION_EXCEPTION",
    "TaskTimeoutError": "TASK_TIMED_OUT",
    "TaskCancelledError": "TASK_CANCELLED",
    "WorkerCrashedError": "WORKER_DIED",
    "WorkerLostWithNodeError": "NODE_DIED",
    "NodeDiedError": "NODE_DIED",
    "OutOfMemoryError": "OUT_OF_MEMORY",
    "ActorOutOfMemoryError": "OUT_OF_MEMORY",
    "LocalRayletDiedError": "LOCAL_RAYLET_DIED",
    "ObjectFetchTimedOutError": "OBJECT_FETCH_TIMED_OUT",
    "OutOfDiskError": "OUT_OF_DISK_ERROR",
    "OwnerDiedError": "OWNER_DIED",
    "ObjectLostError": "OBJECT_LOST",
    "ActorDiedError": "ACTOR_DIED",
    "ActorUnavailableError": "ACTOR_UNAVAILABLE",
    "RuntimeEnvSetupError": "RUNTIME_ENV_SETUP_FAILED",
    "TaskUnschedulableError": "TASK_UNSCHEDULABLE_ERROR",
    "ActorUnschedulableError": "ACTOR_UNSCHEDULABLE_ERROR",
    "TaskPlacementGroupRemoved": "TASK_PLACEMENT_GROUP_REMOVED",
    "ActorPlacementGroupRemoved": "ACTOR_PLACEMENT_GROUP_REMOVED",
}


class TaskRow:
    """The row of one attempt.

    Each field is worked out only when it is read, since a filter reads one field of many rows.
    """

    __slots__ = ("attempt", "_cluster")

    language = "PYTHON"

    def __init__(self, attempt: Attempt, cluster: StateReader) -> None:
        self.attempt = attempt
        self._cluster = cluster

    def get(self, field: str) -> Any:
        if hasattr(TaskRow, field):
            return getattr(self, field)
        return request_fields(self.attempt.kind.request).get(field)

    @property
    def task_id(self) -> str:
        return self.attempt.task_id.hex()

    @property
    def attempt_number(self) -> int:
        return self.attempt.attempt

    @property
    def name(self) -> str:
        return self.attempt.kind.name

    @property
    def state(self) -> str:
        return self.attempt.state

    @property
    def job_id(self) -> str:
        return self.attempt.job_id

    @property
    def actor_id(self) -> str | None:
        return self.attempt.actor_id.hex() or None

    @property
    def type(self) -> str:
        return type_of(self.attempt)

    @property
    def func_or_class_name(self) -> str:
        attempt = self.attempt
        if not attempt.actor_id or attempt.is_creation:
            return attempt.kind.function
        actor = self._cluster.actors.get(attempt.actor_id)
        return f"{actor.info.class_name}.{attempt.kind.function}" if actor else attempt.kind.name

    @property
    def parent_task_id(self) -> str:
        """As in Ray, the parent of a task that a driver submitted has an id made from the job."""
        attempt, cluster = self.attempt, self._cluster
        owner = attempt.owner.hex()
        if attempt.is_creation:
            owner = name_of(cluster.actors[attempt.actor_id].creator)
        actor = cluster.actors_by_worker.get(owner)
        if attempt.parent:
            return attempt.parent.hex()
        if actor:
            return creation_task_id(actor.info.actor_id).hex()
        return driver_task_id(attempt.job_id).hex()

    @property
    def node_id(self) -> str | None:
        return self._cluster.node_id_of(self.attempt.worker)

    @property
    def worker_id(self) -> str | None:
        return worker_id(self.attempt.worker)

    @property
    def worker_pid(self) -> int | None:
        return self._cluster.pid_of(self.attempt.worker)

    @property
    def error_type(self) -> str | None:
        return error_type_of(self.attempt)

    @property
    def error_message(self) -> str | None:
        return self._redact(self.attempt.error.text) if self.attempt.error else None

    @property
    def error_summary(self) -> str | None:
        return self._redact(self.attempt.error.headline) if self.attempt.error else None

    @property
    def exception_type(self) -> str | None:
        return self.attempt.error.exception if self.attempt.error else None

    @property
    def outcome(self) -> str | None:
        return self.attempt.outcome.value if self.attempt.outcome else None

    @property
    def is_internal(self) -> bool:
        return self.attempt.kind.is_internal

    @property
    def duration_s(self) -> float | None:
        """So far, for one that is running."""
        return elapsed_s(self.attempt, time.time())

    @property
    def is_estimate(self) -> bool:
        return self.attempt.is_estimate

    @property
    def is_debugger_paused(self) -> bool:
        attempt, pauses = self.attempt, self._cluster.pauses
        task = NO_TASK if attempt.is_creation else attempt.task_id
        is_there = any((each.worker, each.task) == (attempt.worker, task) for each in pauses)
        return is_there and not attempt.has_ended

    @property
    def runtime_env_info(self) -> Row:
        return {"serialized_runtime_env": self.get("serialized_runtime_env")}

    @property
    def start_time_ms(self) -> int | None:
        return milliseconds(self.attempt.start_time)

    @property
    def end_time_ms(self) -> int | None:
        return milliseconds(self.attempt.end_time)

    @property
    def events(self) -> list[Row]:
        times = [("RUNNING", self.start_time_ms), (self.state, self.end_time_ms)]
        return [{"state": state, "created_ms": ms} for state, ms in times if ms]

    def _redact(self, text: str) -> str:
        request = self.attempt.kind.request
        if request is None and (actor := self._cluster.actors.get(self.attempt.actor_id)):
            request = actor.request
        return redact_error(text, request.environment if request else "")


def elapsed_s(attempt: Attempt, now: float) -> float | None:
    """How long it ran, or has been running. None if that is not known."""
    if attempt.has_ended:
        return attempt.duration_s
    return max(0.0, now - attempt.began) if attempt.began else None


def error_type_of(attempt: Attempt) -> str | None:
    if attempt.error is None:
        return None
    if attempt.is_creation and attempt.error.raised_by_constructor:
        return "TASK_EXECUTION_EXCEPTION"
    return _ERROR_TYPES.get(attempt.error.kind, "SYSTEM_ERROR")


def type_of(attempt: Attempt) -> str:
    if not attempt.actor_id:
        return "NORMAL_TASK"
    return "ACTOR_CREATION_TASK" if attempt.is_creation else "ACTOR_TASK"


def task_rows(cluster: StateReader, only: TaskId = NO_TASK) -> Iterable[TaskRow]:
    return (TaskRow(attempt, cluster) for attempt in cluster.attempts(only))
