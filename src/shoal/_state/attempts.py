"""Attempts at tasks, put together from the task history, process reports and the actors' table."""

from collections import Counter, deque
from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple

import msgspec

from shoal._core.ids import (
    NO_TASK,
    ActorId,
    JobId,
    ProcessId,
    TaskId,
    creation_task_id,
    job_of,
    make_task_id,
    task_number_of,
)
from shoal._core.protocol.addresses import process_id_of
from shoal._core.protocol.messages import (
    NO_DURATION,
    ActorProfile,
    ActorState,
    ErrorSummary,
    KeptAttempt,
    PendingTask,
    ProcessReport,
    TaskEventBatch,
    TaskHistory,
    TaskKind,
    TaskOutcome,
    pending_state,
)

QUEUED_AT_ACTOR = "PENDING_ACTOR_TASK_ORDERING_OR_CONCURRENCY"
RUNNING = "RUNNING"
FINISHED = "FINISHED"
FAILED = "FAILED"

_AT_WORKER = pending_state(lacks_arguments=False, is_sent=True)


class Attempt(NamedTuple):
    """One run of a task, an actor call or an actor's constructor, whether or not it has ended."""

    owner: ProcessId  # With the number, this makes the task's id.
    number: int
    kind: TaskKind
    actor_id: ActorId
    worker: str
    began: float  # If `took_s` is negative, this is when it ended.
    took_s: float  # Negative if it is not known to have run.
    state: str
    attempt: int = 0
    parent: TaskId = NO_TASK
    error: ErrorSummary | None = None
    outcome: TaskOutcome | None = None  # Once it has ended.
    # Its worker has not answered. So its times, or whether it has begun, are its owner's estimate.
    is_estimate: bool = False

    @property
    def task_id(self) -> TaskId:
        return make_task_id(self.number, self.owner)

    @property
    def job_id(self) -> JobId:
        return job_of(self.owner)

    @property
    def is_creation(self) -> bool:
        return self.owner == ProcessId(self.actor_id)

    @property
    def has_ended(self) -> bool:
        return self.state in (FINISHED, FAILED)

    @property
    def may_be_running(self) -> bool:
        """Whether it is at an actor that has not said if it has begun."""
        return self.is_estimate and not self.has_ended

    @property
    def is_failure(self) -> bool:
        """Whether a program's task has failed for good."""
        return self.outcome is TaskOutcome.FAILED and not self.kind.is_internal

    @property
    def start_time(self) -> float | None:
        return self.began if self.began and self.took_s >= 0 else None

    @property
    def duration_s(self) -> float | None:
        """Of an attempt that has ended, and is known to have run."""
        return self.took_s if self.has_ended and self.start_time else None

    @property
    def end_time(self) -> float | None:
        return self.began + max(0.0, self.took_s) if self.has_ended else None


class TaskEventCache:
    """A decoded copy of the task history. It is brought up to date with only what is new."""

    def __init__(self) -> None:
        self.next_serial = 0
        self.next_older_serial = 0
        self._older: dict[int, Attempt] = {}  # What is left of dropped batches, by serial number.
        self._batches: deque[tuple[int, list[Attempt]]] = deque()  # With their serial numbers.

    def update(self, history: TaskHistory) -> None:
        while self._batches and self._batches[0][0] < history.oldest:
            self._batches.popleft()
        for serial, (owner, encoded) in enumerate(history.batches, history.first):
            self._batches.append((serial, _decode_batch(owner, encoded)))
        self.next_serial = history.first + len(history.batches)
        older = self._older | {each.serial: _from_kept(each) for each in history.older}
        self._older = {serial: older[serial] for serial in history.older_serials}
        if history.older:
            self.next_older_serial = history.older[-1].serial + 1

    def newest_first(self) -> list[Attempt]:
        recent = [attempt for _, batch in reversed(self._batches) for attempt in reversed(batch)]
        return [*recent, *reversed(self._older.values())]


def state_after(outcome: TaskOutcome) -> str:
    """Ray's state of an attempt that has ended."""
    return FINISHED if outcome is TaskOutcome.FINISHED else FAILED


def _from_kept(kept: KeptAttempt) -> Attempt:
    return Attempt(
        owner=kept.owner,
        number=kept.number,
        kind=kept.kind,
        actor_id=kept.actor_id,
        worker=kept.worker,
        began=kept.began,
        took_s=kept.took_s,
        state=state_after(kept.outcome),
        attempt=kept.attempt,
        parent=kept.parent,
        error=kept.error,
        outcome=kept.outcome,
        is_estimate=kept.is_estimate,
    )


def _decode_batch(owner: str, encoded: bytes) -> list[Attempt]:
    batch = msgspec.msgpack.decode(encoded, type=TaskEventBatch)
    # The history has up to 100,000 attempts. For speed, they are built without a Python-level loop
    # or constructor, from columns in the order of `Attempt`'s fields.
    rows = zip(
        repeat(process_id_of(owner)),
        batch.numbers,
        map(batch.all_kinds.__getitem__, batch.kinds),
        map(batch.all_actors.__getitem__, batch.actors),
        map(batch.all_workers.__getitem__, batch.workers),
        batch.began,
        batch.took_s,
        repeat(FINISHED),
        repeat(0),
        repeat(NO_TASK),
        repeat(None),
        repeat(TaskOutcome.FINISHED),
        repeat(False),
        strict=False,
    )
    attempts: list[Attempt] = list(map(tuple.__new__, repeat(Attempt), rows))
    for detail in batch.details:
        has_error = detail.error_summary >= 0
        attempts[detail.position] = attempts[detail.position]._replace(
            state=state_after(detail.outcome),
            attempt=detail.attempt,
            parent=detail.parent,
            error=batch.error_summaries[detail.error_summary] if has_error else None,
            outcome=detail.outcome,
            is_estimate=detail.is_estimate,
        )
    return attempts


def unfinished(processes: dict[str, ProcessReport]) -> Iterator[Attempt]:
    """The pending tasks of all owners. The workers' reports tell which of them are running."""
    started_at = {task: began for report in processes.values() for task, began in report.running}
    callers_at_silent = Counter(
        task.worker
        for report in processes.values()
        for task in report.pending
        if task.is_first and task.worker not in processes
    )
    for address, report in processes.items():
        owner = process_id_of(address)
        for task in report.pending:
            began, is_in_doubt = 0.0, False
            state = pending_state(task.lacks_arguments, is_sent=False)
            if task.worker in processes:
                began = started_at.get(make_task_id(task.number, owner), 0.0)
                state = RUNNING if began else _state_of_queued(task)
            elif task.worker:
                # A worker that does not answer is in some call. With one caller, it has the oldest.
                is_running = task.is_first and callers_at_silent[task.worker] == 1
                state = RUNNING if is_running else _AT_WORKER
                is_in_doubt = not is_running and (task.is_first or task.is_for_concurrent_actor)
            kind = report.kinds[task.kind]
            # By position, for speed: each process may list 100,000 of these.
            yield Attempt(
                owner,
                task.number,
                kind,
                task.actor_id,
                task.worker,
                began,
                0.0,
                state,
                task.attempt,
                task.parent,
                None,
                None,
                is_in_doubt,
            )


def _state_of_queued(task: PendingTask) -> str:
    return QUEUED_AT_ACTOR if task.is_for_concurrent_actor else _AT_WORKER


def creation_of(actor: ActorProfile) -> Attempt:
    """The latest run of an actor's constructor."""
    info = actor.info
    function = f"{info.class_name}.__init__"
    worker = current_worker(actor)
    began, took_s = actor.housed_at, 0.0
    outcome = None
    if actor.is_constructed:
        state, outcome = FINISHED, TaskOutcome.FINISHED
        took_s = actor.constructed_at - began if began else NO_DURATION
        began = began or actor.constructed_at
    elif actor.state is ActorState.DEAD:
        state = FAILED
        outcome = TaskOutcome.FAILED if actor.has_failed else TaskOutcome.CANCELLED
        took_s = actor.ended_at - began if began else NO_DURATION
        began = began or actor.ended_at
    elif worker:
        state = RUNNING
    else:
        state = pending_state(lacks_arguments=actor.request is None, is_sent=False)
    return Attempt(
        owner=ProcessId(info.actor_id),
        number=task_number_of(creation_task_id(info.actor_id)),
        kind=TaskKind(
            name=f"{info.name}:{function}" if info.name else function,
            function=function,
            request=actor.request,
            is_internal=info.is_internal,
        ),
        actor_id=info.actor_id,
        worker=worker,
        began=began,
        took_s=took_s,
        state=state,
        attempt=actor.restarts,
        error=actor.death if state == FAILED else None,
        outcome=outcome,
    )


def current_worker(actor: ActorProfile) -> str:
    """The address of the worker that the actor has, or died in. Empty while it waits for one."""
    return actor.workers[-1] if actor.has_worker else ""
