"""The history of tasks: failures, totals, what each owner has last reported, and workers."""

from shoal._core.control.records import SavedTaskOwner, SavedTaskTotals
from shoal._core.ids import ActorId, ProcessId, TaskId
from shoal._core.protocol.messages import (
    CountKey,
    ErrorSummary,
    ExitReason,
    ExitStatus,
    KeptAttempt,
    TaskKind,
    TaskOutcome,
    UnfinishedTask,
    UnfinishedTasks,
    WorkerExit,
    WorkerRecord,
)
from shoal._formats import control_2
from shoal._formats.conversion.scheduling import restore_request, store_request


def store_failure(attempt: KeptAttempt) -> control_2.TaskAttempt:
    return control_2.TaskAttempt(
        serial=attempt.serial,
        batch=attempt.batch,
        owner_id=attempt.owner,
        number=attempt.number,
        function=_store_kind(attempt.kind),
        actor_id=attempt.actor_id,
        worker=attempt.worker,
        began_at=attempt.began,
        took_s=attempt.took_s,
        is_estimate=attempt.is_estimate,
        outcome=attempt.outcome.name,
        attempt=attempt.attempt,
        parent_id=attempt.parent,
        error=store_error(attempt.error) if attempt.error else None,
    )


def restore_failure(stored: control_2.TaskAttempt) -> KeptAttempt:
    return KeptAttempt(
        serial=stored.serial,
        batch=stored.batch,
        owner=ProcessId(stored.owner_id),
        number=stored.number,
        kind=_restore_kind(stored.function),
        actor_id=ActorId(stored.actor_id),
        worker=stored.worker,
        began=stored.began_at,
        took_s=stored.took_s,
        is_estimate=stored.is_estimate,
        outcome=TaskOutcome[stored.outcome],
        attempt=stored.attempt,
        parent=TaskId(stored.parent_id),
        error=restore_error(stored.error) if stored.error else None,
    )


def store_error(error: ErrorSummary) -> control_2.ErrorText:
    return control_2.ErrorText(
        kind=error.kind,
        text=error.text,
        exception=error.exception,
        headline=error.headline,
        raised_by_constructor=error.raised_by_constructor,
    )


def restore_error(stored: control_2.ErrorText) -> ErrorSummary:
    return ErrorSummary(
        kind=stored.kind,
        text=stored.text,
        exception=stored.exception,
        headline=stored.headline,
        raised_by_constructor=stored.raised_by_constructor,
    )


def store_totals(totals: SavedTaskTotals) -> list[control_2.TaskCount]:
    return [
        control_2.TaskCount(key.name, key.is_actor_call, key.is_internal, key.outcome.name, count)
        for key, count in totals.counts
    ]


def restore_totals(stored: list[control_2.TaskCount]) -> SavedTaskTotals:
    def key_of(row: control_2.TaskCount) -> CountKey:
        return CountKey(row.name, row.is_actor_call, row.is_internal, TaskOutcome[row.outcome])

    return SavedTaskTotals([(key_of(row), row.count) for row in stored])


def store_owner(owner: SavedTaskOwner) -> control_2.TaskOwner:
    unfinished = owner.unfinished or UnfinishedTasks([], [], [])
    return control_2.TaskOwner(
        next_batch=owner.next_batch,
        reported_at=owner.reported_at,
        functions=[_store_kind(kind) for kind in unfinished.kinds],
        unfinished_counts=unfinished.counts,
        unfinished=[
            control_2.UnfinishedTask(
                number=task.number,
                function=task.kind,
                actor_id=task.actor_id,
                worker=task.worker,
                attempt=task.attempt,
                parent_id=task.parent,
                began_at=task.began,
            )
            for task in unfinished.listed
        ],
    )


def restore_owner(stored: control_2.TaskOwner) -> SavedTaskOwner:
    listed = [
        UnfinishedTask(
            number=task.number,
            kind=task.function,
            actor_id=ActorId(task.actor_id),
            worker=task.worker,
            attempt=task.attempt,
            parent=TaskId(task.parent_id),
            began=task.began_at,
        )
        for task in stored.unfinished
    ]
    kinds = [_restore_kind(function) for function in stored.functions]
    unfinished = UnfinishedTasks(kinds, stored.unfinished_counts, listed)
    return SavedTaskOwner(stored.next_batch, stored.reported_at, unfinished)


def store_worker(worker: WorkerRecord) -> control_2.Worker:
    end = None
    if (exit := worker.exit) is not None:
        status = exit.status or ExitStatus()
        end = control_2.WorkerEnd(exit.reason.name, status.code, status.signal, exit.detail)
    return control_2.Worker(worker.name, worker.pid, worker.began_at, worker.ended_at, end)


def restore_worker(stored: control_2.Worker) -> WorkerRecord:
    exit = None
    if (end := stored.end) is not None:
        has_status = end.code is not None or end.signal is not None
        status = ExitStatus(end.code, end.signal) if has_status else None
        exit = WorkerExit(ExitReason[end.reason], status, detail=end.detail)
    return WorkerRecord(stored.name, stored.pid, stored.began_at, stored.ended_at, exit)


def _store_kind(kind: TaskKind) -> control_2.TaskFunction:
    return control_2.TaskFunction(
        name=kind.name,
        function=kind.function,
        requirements=store_request(kind.request) if kind.request else None,
        is_internal=kind.is_internal,
    )


def _restore_kind(stored: control_2.TaskFunction) -> TaskKind:
    return TaskKind(
        name=stored.name,
        function=stored.function,
        request=restore_request(stored.requirements) if stored.requirements else None,
        is_internal=stored.is_internal,
    )
