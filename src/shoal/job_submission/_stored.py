"""A job client that reads the state folder of a cluster that is not running."""

from typing import Any

from shoal._core.protocol.messages import Question, ReplyT
from shoal._core.protocol.questions import Ask
from shoal.job_submission._client import JobSubmissionClient
from shoal.job_submission._details import JobDetails, JobStatus
from shoal.job_submission._head import TIMEOUT_S, HeadConnection


class StoredJobClient(JobSubmissionClient):
    """Only for listing jobs, and for reading their statuses and logs."""

    def __init__(self, ask: Ask) -> None:
        self._head = _StoredHead(ask)

    def get_job_info(self, job_id: str) -> JobDetails:
        return _as_last_saved(super().get_job_info(job_id))

    def list_jobs(self, **wanted: Any) -> list[JobDetails]:
        return list(map(_as_last_saved, super().list_jobs(**wanted)))


class _StoredHead(HeadConnection):
    def __init__(self, ask: Ask) -> None:
        self._ask = ask

    def ask(self, question: Question[ReplyT], timeout_s: float = TIMEOUT_S) -> ReplyT:
        return self._ask(question)


def _as_last_saved(job: JobDetails) -> JobDetails:
    """Takes back whatever only a running head could know."""
    if job.status is JobStatus.RUNNING:
        job.status = JobStatus.UNKNOWN
        job.message = (
            "It was running when the head last saved its state. What has become of it is known "
            "only to a running head."
        )
    elif job.status is JobStatus.PENDING and job.place:
        job.message = "It was in the queue when the head last saved its state."
    if job.run_counts and (count := job.run_counts.pop(JobStatus.RUNNING, 0)):
        job.run_counts[str(JobStatus.UNKNOWN)] = count
    return job
