"""How far each function's and each job's tasks have come, for progress bars and summaries.

Ended tasks come from the control service's totals, so they include what the history has dropped.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from shoal._core.ids import job_of
from shoal._core.protocol.addresses import process_id_of
from shoal._core.protocol.messages import (
    GetTaskTotals,
    StatePart,
    StateQuery,
    TaskCounts,
    TaskKind,
    TaskOutcome,
)
from shoal._state import history_notices
from shoal._state.attempts import FINISHED, RUNNING, creation_of, unfinished
from shoal._state.reader import Row, StateReader

TASK_COLUMNS = ("running", "waiting", "finished", "failed", "cancelled", "lost")
"""Each task is in one of these, and they add up to "total"."""

RERUN_COLUMNS = ("retried", "preempted")
"""These count earlier attempts."""


def function_progress(
    cluster: StateReader, job_id: str = "", with_internal: bool = False
) -> list[Row]:
    """A row for each name, of the cluster or of one job.

    Those with work left come first, then those with failures, then the others by size.
    """
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for job, kind, column, count in _not_in_totals(cluster):
        if job_id in ("", job) and (with_internal or not kind.is_internal):
            counts[kind.name][column] += count
    totals = cluster.ask(GetTaskTotals(by_job=bool(job_id)))
    for key, count in totals.by_job.get(job_id, []) if job_id else totals.of_cluster:
        if with_internal or not key.is_internal:
            counts[key.name][key.outcome.lower()] += count
    cluster.notices += history_notices.about_totals(cluster.history_gaps)
    rows = [_row(name, each) for name, each in counts.items()]
    return sorted(rows, key=_rank)


def job_progress(cluster: StateReader) -> dict[str, Row]:
    """By job id. A job has no row if it has had no task, or its totals have been dropped."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for job, kind, column, count in _not_in_totals(cluster):
        if not kind.is_internal:
            counts[job][column] += count
    for job, ended in cluster.ask(GetTaskTotals(by_job=True)).by_job.items():
        counts[job].update(_by_column(ended))
    cluster.notices += history_notices.about_totals(cluster.history_gaps)
    return {job: _row(job, each) for job, each in counts.items()}


def total_progress(rows: Iterable[Row], name: str = "") -> Row:
    counts: Counter[str] = Counter()
    for row in rows:
        counts.update({column: row[column] for column in (*TASK_COLUMNS, *RERUN_COLUMNS)})
    return _row(name, counts)


def constructor_counts(cluster: StateReader) -> Row:
    """Progress leaves these out, but the list of tasks has them."""
    states = Counter(
        creation_of(actor).state for actor in cluster.actors.values() if not actor.info.is_internal
    )
    return {"running": states[RUNNING], "finished": states[FINISHED]}


def ended_totals(cluster: StateReader) -> Counter[str]:
    """The cluster's ended attempts, by column. No process is asked."""
    return _by_column(cluster.task_counts())


def _by_column(ended: TaskCounts) -> Counter[str]:
    counts: Counter[str] = Counter()
    for key, count in ended:
        if not key.is_internal:
            counts[key.outcome.lower()] += count
    return counts


def _not_in_totals(cluster: StateReader) -> Iterator[tuple[str, TaskKind, str, int]]:
    """Unfinished tasks and failed constructors, as counts with their job, kind and column."""
    _, processes = cluster.query(StateQuery(StatePart.TASK_COUNTS))
    for address, report in processes.items():
        for kind, count in zip(report.kinds, report.pending_by_kind, strict=True):
            yield job_of(process_id_of(address)), kind, "waiting", count
    for attempt in unfinished(processes):
        if attempt.state == RUNNING:
            yield attempt.job_id, attempt.kind, "waiting", -1
            yield attempt.job_id, attempt.kind, "running", 1
    for actor in cluster.actors.values():
        if actor.has_failed and (creation := creation_of(actor)).outcome is TaskOutcome.FAILED:
            yield creation.job_id, creation.kind, "failed", 1


def _rank(row: Row) -> tuple[bool, bool, int]:
    has_ended = row["running"] + row["waiting"] == 0
    has_succeeded = row["failed"] + row["lost"] == 0
    return has_ended, has_succeeded, -row["total"]


def _row(name: str, counts: Counter[str]) -> Row:
    total = sum(counts[column] for column in TASK_COLUMNS)
    columns = {column: counts[column] for column in (*TASK_COLUMNS, *RERUN_COLUMNS)}
    return {"name": name, "total": total, **columns}
