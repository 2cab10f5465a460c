"""Pages of the list of jobs. Unless it is filtered or sorted, a long queue costs nothing."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable

from shoal._core.control.submissions.reports import JobReporter, is_of_wanted_owner
from shoal._core.control.submissions.states import SubmittedJob
from shoal._core.control.submissions.table import SubmissionTable, by_rank
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import PageSubmissions, SubmissionPage, SubmissionStatus

_PENDING, _RUNNING = SubmissionStatus.PENDING, SubmissionStatus.RUNNING

_Counts = dict[SubmissionStatus, int]


def _waited_s(job: SubmittedJob, now: float) -> float:
    progress = job.progress
    return (progress.began_at or progress.ended_at or now) - progress.submitted_at


def _ran_s(job: SubmittedJob, now: float) -> float:
    progress = job.progress
    return -1.0 if progress.began_at is None else (progress.ended_at or now) - progress.began_at


SORT_KEYS: dict[str, Callable[[SubmittedJob, float], float]] = {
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
        counts, jobs = (self._runs if message.wanted.array else self._jobs)(message)
        total = sum(counts.get(status, 0) for status in message.wanted.statuses or counts)
        start = min(message.start, max(0, total - 1) // message.limit * message.limit)
        end = start + message.limit
        if key := SORT_KEYS.get(message.sort_by):
            now, first = (
                self._clock.date(),
                heapq.nlargest if message.is_descending else heapq.nsmallest,
            )
            jobs = first(end, jobs, key=lambda job: key(job, now))
        reports = self._reporter.listing(enumerate(itertools.islice(jobs, start, end), start))
        page = SubmissionPage(reports, start, counts, dict(self._table.queued_accounts))
        self._outbox[peer].append(message.answer(page))

    def _jobs(self, question: PageSubmissions) -> tuple[_Counts, Iterable[SubmittedJob]]:
        table, wanted, text = self._table, question.wanted, question.text
        running = sorted(table.running.values(), key=by_rank)
        queued = table.queued.copy()
        for array in (job for job in running if job.runs):  # It may be in the queue too.
            position = table.jobs_ahead_of(array)
            if table.queued[position : position + 1] == [array]:
                queued.remove(array)
        parts = [running, queued + list(table.held.values()), list(reversed(table.ended.values()))]
        if wanted.user or wanted.account:
            parts = [
                [job for job in part if is_of_wanted_owner(job.spec, wanted)] for part in parts
            ]
        if text:
            parts = [[job for job in part if _has_text(job, text)] for part in parts]
        running, pending, ended = parts
        counts = {_RUNNING: len(running), _PENDING: len(pending)}
        counts |= Counter(job.status for job in ended)
        statuses = wanted.statuses or list(SubmissionStatus)
        return counts, itertools.chain(
            running if _RUNNING in statuses else (),
            pending if _PENDING in statuses else (),
            (job for job in ended if job.status in statuses),
        )

    def _runs(self, question: PageSubmissions) -> tuple[_Counts, Iterable[SubmittedJob]]:
        """Runs that have no record are all alike, so they are left unsorted, at the end."""
        array = self._table.all.get(question.wanted.array)
        if array is None or array.runs is None:
            return {}, ()
        runs, statuses = array.runs, question.wanted.statuses or list(SubmissionStatus)
        recorded = [run for _, run in sorted(runs.by_index.items()) if run.status in statuses]
        counts = self._reporter.brief_report(array).run_counts
        unrecorded = sum(counts.get(status, 0) for status in statuses) - len(recorded)
        indexes = (index for index in runs.indexes() if index not in runs.by_index)
        needed = min(unrecorded, question.start + question.limit)
        others = (self._table.run_of(array, i) for i in itertools.islice(indexes, needed))
        return counts, itertools.chain(recorded, others)


def _has_text(job: SubmittedJob, text: str) -> bool:
    return text in job.id.lower() or text in job.spec.entrypoint.lower()
