"""A job client that reads the state folder of a cluster that is not running."""

from collections.abc import Iterable

from msgspec.structs import replace

from shoal._core.protocol.messages import Question, ReplyT, SubmissionStatus
from shoal._core.protocol.questions import Ask
from shoal.job_submission._client import JobSubmissionClient
from shoal.job_submission._details import JobDetails, JobStatus, details_of
from shoal.job_submission._head import TIMEOUT_S, HeadConnection


class StoredJobClient(JobSubmissionClient):
    """Only for listing jobs, and for reading their statuses and logs."""

    def __init__(self, ask: Ask) -> None:
        self._head = _StoredHead(ask)

    def get_job_info(self, job_id: str) -> JobDetails:
        return _as_last_saved(super().get_job_info(job_id))

    def list_jobs(
        self,
        *,
        status: str | Iterable[str] | None = None,
        user: str | None = None,
        account: str | None = None,
        array: str | None = None,
    ) -> list[JobDetails]:
        wanted = self._filter(status, user, account, array)
        statuses = {JobStatus(each) for each in wanted.statuses} or set(JobStatus)
        if JobStatus.RUNNING in statuses:
            statuses.add(JobStatus.UNKNOWN)
        if SubmissionStatus.PENDING in wanted.statuses:  # It may be an array that has begun.
            wanted = replace(wanted, statuses=[*wanted.statuses, SubmissionStatus.RUNNING])
        jobs = (_as_last_saved(details_of(report)) for report in self._list(wanted))
        return [job for job in jobs if job.status in statuses]


class _StoredHead(HeadConnection):
    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def ask(self, question: Question[ReplyT], timeout_s: float = TIMEOUT_S) -> ReplyT:
        return self._ask(question)


def _as_last_saved(job: JobDetails) -> JobDetails:
    """Takes back whatever only a running head could know."""
    counts = job.run_counts or {}
    is_between_runs = JobStatus.PENDING in counts and JobStatus.RUNNING not in counts
    if job.status is JobStatus.RUNNING and is_between_runs:
        job.status, job.run_time = JobStatus.PENDING, None
        job.message = (
            "None of its runs was running when the head last saved its state. Those that had "
            "not ended were in the queue."
        )
    elif job.status is JobStatus.RUNNING:
        job.status = JobStatus.UNKNOWN
        job.message = (
            "It was running when the head last saved its state. What has become of it is known "
            "only to a running head."
        )
    elif job.status is JobStatus.PENDING and job.place:
        where = "had run before, and was back in" if job.attempts else "was in"
        job.message = f"It {where} the queue when the head last saved its state."
    if job.run_counts and (count := job.run_counts.pop(JobStatus.RUNNING, 0)):
        job.run_counts[str(JobStatus.UNKNOWN)] = count
    return job
