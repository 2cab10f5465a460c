"""Pages of the list of jobs. Only the jobs on a page get reports, so a long queue is cheap."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable

from shoal._core.control.submissions.reports import JobReporter, is_of_wanted_owner
from shoal._core.control.submissions.states import SubmissionState, SubmittedJob
from shoal._core.control.submissions.table import SubmissionTable, by_rank, set_member
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import PageSubmissions, SubmissionPage, SubmissionStatus

_PENDING, _RUNNING = SubmissionStatus.PENDING, SubmissionStatus.RUNNING

_Counts = dict[SubmissionStatus, int]


def _waited_s(job: SubmittedJob, now: float) -> float:
    progress = job.progress
    return (progress.began_at or progress.ended_at or now) - progress.submitted_at


def _ran_s(job: SubmittedJob, now: float) -> float | None:
    progress = job.progress
    return None if progress.began_at is None else (progress.ended_at or now) - progress.began_at


SORT_KEYS: dict[str, Callable[[SubmittedJob, float], float | None]] = {
    "priority": lambda job, now: job.spec.priority or 0,
    "submitted": lambda job, now: job.progress.submitted_at,
    "waited": _waited_s,
    "ran": _ran_s,
}


class JobPages:
    """Reads the table, and changes nothing."""

    def __init__(
        self, outbox: Outbox, clock: Clock, table: SubmissionTable, reporter: JobReporter
    ) -> None:
        self._outbox = outbox
        self._clock = clock
        self._table = table
        self._reporter = reporter

    def on_page_submissions(self, peer: str, message: PageSubmissions) -> None:
        array = self._table.all.get(message.wanted.array)
        counts, jobs = self._jobs(message) if array is None else self._runs(array, message)
        total = sum(counts.get(status, 0) for status in message.wanted.statuses or counts)
        start = min(message.start, max(0, total - 1) // message.limit * message.limit)
        end = min(start + message.limit, total)
        shown = self._first(jobs, end, message)[start:]
        if array is not None:
            shown += self._unrecorded(array, max(0, start - len(jobs)), end - start - len(shown))
        reports = self._reporter.listing(enumerate(shown, start))
        for job, report in zip(shown, reports, strict=True):
            if (
                job.runs is not None
                and job.state is SubmissionState.RUNNING
                and job.runs.waiting_count
            ):
                report.place = self._table.jobs_ahead_of(job) + 1  # That of its waiting runs.
        page = SubmissionPage(reports, start, counts, dict(self._table.queued_accounts))
        self._outbox[peer].append(message.answer(page))

    def _jobs(self, question: PageSubmissions) -> tuple[_Counts, list[SubmittedJob]]:
        table = self._table
        queued = table.queued.copy()
        for job in table.running.values():
            if job.runs is not None:  # An array may be in the queue too.
                set_member(queued, job, False)
        running = _matching(sorted(table.running.values(), key=by_rank), question)
        pending = _matching([*queued, *table.held.values()], question)
        ended = _matching(list(reversed(table.ended.values())), question)
        counts = {_RUNNING: len(running), _PENDING: len(pending)}
        counts |= Counter(job.status for job in ended)
        statuses = question.wanted.statuses or list(SubmissionStatus)
        jobs = running if _RUNNING in statuses else []
        if _PENDING in statuses:
            jobs += pending
        return counts, jobs + [job for job in ended if job.status in statuses]

    def _runs(
        self, array: SubmittedJob, question: PageSubmissions
    ) -> tuple[_Counts, list[SubmittedJob]]:
        """The list has only the runs with a record. The others are all alike, and come last."""
        recorded = array.runs.by_index if array.runs else {}
        runs = [recorded[index] for index in sorted(recorded)]
        if statuses := question.wanted.statuses:
            runs = [run for run in runs if run.status in statuses]
        return self._reporter.brief_report(array).run_counts, runs

    def _unrecorded(self, array: SubmittedJob, skipped: int, count: int) -> list[SubmittedJob]:
        if array.runs is None:
            return []
        indexes = itertools.filterfalse(array.runs.by_index.__contains__, array.runs.indexes())
        wanted = itertools.islice(indexes, skipped, skipped + count) if count else ()
        return [self._table.run_of(array, index) for index in wanted]

    def _first(
        self, jobs: list[SubmittedJob], count: int, question: PageSubmissions
    ) -> list[SubmittedJob]:
        """In the wanted order, in which jobs that have no value come last."""
        if not question.sort_by:
            return jobs[:count]
        value_of, now = SORT_KEYS[question.sort_by], self._clock.date()
        sign = -1 if question.is_descending else 1

        def key(job: SubmittedJob) -> float:
            value = value_of(job, now)
            return float("inf") if value is None else sign * value

        return heapq.nsmallest(count, jobs, key)


def _matching(jobs: list[SubmittedJob], question: PageSubmissions) -> list[SubmittedJob]:
    wanted, text = question.wanted, question.text
    if wanted.user or wanted.account:
        jobs = [job for job in jobs if is_of_wanted_owner(job.spec, wanted)]
    if text:
        jobs = [
            job for job in jobs if text in job.id.lower() or text in job.spec.entrypoint.lower()
        ]
    return jobs
