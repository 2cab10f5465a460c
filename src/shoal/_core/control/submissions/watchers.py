"""The clients that wait for more of a job's log, or for its end."""

from collections.abc import Callable

from shoal._core.control.submissions.logs import SubmissionLogs
from shoal._core.control.submissions.states import SubmissionState, SubmittedJob
from shoal._core.control.submissions.table import SubmissionTable
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    DescribeSubmission,
    LogPiece,
    ReadSubmissionLog,
    SubmissionReport,
)

_Question = DescribeSubmission | ReadSubmissionLog
_Asker = tuple[str, int]
"""A client's address, and the number of its question."""


class JobWatchers:
    """Answers each question when there is news for it, or when its wait is over."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        table: SubmissionTable,
        logs: SubmissionLogs,
        report: Callable[[SubmittedJob], SubmissionReport],
    ) -> None:
        self._outbox = outbox
        self._clock = clock
        self._table = table
        self._logs = logs
        self._report = report
        # By the job or, for a run, by its array: the run may end without getting a record.
        self._waiting: dict[SubmittedJob, dict[_Asker, _Question]] = {}

    def watch(self, peer: str, job: SubmittedJob, question: _Question) -> None:
        if not question.wait_s or self._has_news(job, question):
            self._answer(peer, job, question)
        else:
            asker = peer, question.number
            self._waiting.setdefault(job.whole, {})[asker] = question
            self._clock.after(question.wait_s, self._end_wait, job.whole, asker)

    def wake(self, changed: SubmittedJob) -> None:
        for asker, question in list(self._waiting.get(changed.whole, {}).items()):
            if changed.runs is not None or question.submission_id == changed.id:
                if self._has_news(self._job_of(question), question):
                    self._end_wait(changed.whole, asker)

    def peer_lost(self, peer: str) -> None:
        for whole, questions in list(self._waiting.items()):
            for asker in [asker for asker in questions if asker[0] == peer]:
                self._remove(whole, asker)

    def _has_news(self, job: SubmittedJob, question: _Question) -> bool:
        if job.state is SubmissionState.ENDED:
            return True
        if isinstance(question, DescribeSubmission):
            return False
        return self._logs.end_of(job.id) > question.offset

    def _job_of(self, question: _Question) -> SubmittedJob:
        job = self._table.find(question.submission_id)
        assert job is not None, "a job that has not ended is never forgotten"
        return job

    def _end_wait(self, whole: SubmittedJob, asker: _Asker) -> None:
        if asker in self._waiting.get(whole, ()):
            question = self._remove(whole, asker)
            self._answer(asker[0], self._job_of(question), question)

    def _remove(self, whole: SubmittedJob, asker: _Asker) -> _Question:
        question = self._waiting[whole].pop(asker)
        if not self._waiting[whole]:
            del self._waiting[whole]
        return question

    def _answer(self, peer: str, job: SubmittedJob, question: _Question) -> None:
        if isinstance(question, DescribeSubmission):
            self._outbox[peer].append(question.answer(self._report(job)))
        else:
            offset, data = self._logs.read(job.id, question.offset)
            self._outbox[peer].append(question.answer(LogPiece(offset, data, self._report(job))))
