"""The client of a cluster's job queue."""

import codecs
import math
import os
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shoal._core.protocol.messages import (
    DeleteSubmission,
    DescribeSubmission,
    ListSubmissions,
    RerunSubmission,
    StopMatchingSubmissions,
    StopSubmission,
    SubmissionFilter,
    SubmissionReport,
    SubmitJob,
)
from shoal._core.scheduling.resources import UNIT, to_units
from shoal._runtime.client.site_lookup import http_options
from shoal._runtime.submitted_job import current_user
from shoal._support.value_checks import check_flag
from shoal.job_submission._details import JobDetails, JobStatus, details_of
from shoal.job_submission._head import (
    LONG_TIMEOUT_S,
    TIMEOUT_S,
    HeadConnection,
    JobError,
    unless_refused,
)
from shoal.job_submission._logs import LogReader, Printed
from shoal.job_submission._specs import check_metadata, entrypoint_shape, make_filter, make_spec

_LONGEST_POLL_S = 10.0
_JOBS_PER_PAGE = 2000  # The head does nothing else while it makes a page.


class JobSubmissionClient:
    """Submits and watches jobs. It needs no `init`, and may be shared by threads.

    `address` is the head's "host:port", or its dashboard's URL. Without it, this is the cluster
    that the program has joined, or that `init("auto")` would. `metadata` is added to every job's.
    `cookies`, `headers` and `verify` apply to the requests that are made to a dashboard.
    """

    def __init__(
        self,
        address: str | None = None,
        create_cluster_if_needed: bool = False,
        cookies: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
        headers: Mapping[str, Any] | None = None,
        verify: str | bool | None = True,
    ) -> None:
        if create_cluster_if_needed:
            raise ValueError("A client cannot create a cluster. Run `shoal start --head`.")
        self._metadata = check_metadata(metadata)
        http = http_options(headers, cookies, True if verify is None else verify)
        self._head = HeadConnection(address, http)

    def get_address(self) -> str:
        """The address of the cluster that this client talks to."""
        return self._head.site.cluster_address

    def submit_job(
        self,
        *,
        entrypoint: str | Sequence[str],
        job_id: str | None = None,
        runtime_env: Mapping[str, Any] | None = None,
        metadata: Mapping[str, str] | None = None,
        submission_id: str | None = None,
        entrypoint_num_cpus: float | None = None,
        entrypoint_num_gpus: float | None = None,
        entrypoint_gpu_memory: float | None = None,
        entrypoint_memory: float | None = None,
        entrypoint_resources: Mapping[str, float] | None = None,
        entrypoint_label_selector: Mapping[str, str] | None = None,
        priority: int | None = None,
        weight: float | None = None,
        quota: Mapping[str, float] | None = None,
        time_limit_s: float | None = None,
        max_kept_bytes: int | None = None,
        account: str | None = None,
        array: str | Iterable[int] | None = None,
        after: str | Iterable[str] | None = None,
        retries: int | None = None,
        nodes: int | None = None,
        output: str | os.PathLike[str] | None = None,
    ) -> str:
        """Queues a line for the shell, or a program with its arguments, and returns the job's id.

        `job_id` is an older name for `submission_id`. `max_kept_bytes` limits what is kept of the
        files that the job writes in its folder. `array` is text such as "0-999%8", or the indices;
        the run with index 7 has the id "ID_7". The job starts once those in `after` have succeeded.
        It is requeued `retries` times if its node is lost. With `nodes`, it runs on so many at
        once. `output` names a file on its node for its whole log.
        """
        shape = entrypoint_shape(
            entrypoint_num_cpus,
            entrypoint_num_gpus,
            entrypoint_gpu_memory,
            entrypoint_memory,
            entrypoint_resources,
        )
        spec = make_spec(
            entrypoint,
            submission_id=job_id if submission_id is None else submission_id,
            metadata=self._metadata | check_metadata(metadata),
            shape=shape,
            label_selector=entrypoint_label_selector,
            priority=priority,
            weight=weight,
            quota=quota,
            time_limit_s=time_limit_s,
            max_kept_bytes=max_kept_bytes,
            account=account,
            array=array,
            after=after,
            retries=retries,
            nodes=nodes,
            output=output,
        )
        if runtime_env is not None:
            spec.environment = self._upload(runtime_env)
        unless_refused(self._head.ask(SubmitJob(spec), LONG_TIMEOUT_S))
        return spec.submission_id

    def stop_job(self, job_id: str, *, force: bool = False) -> bool:
        """Begins to stop a job. Returns False if it had ended already.

        Another user's job needs `force`, here and in the other methods that change a job.
        """
        question = StopSubmission(_checked_id(job_id), current_user(), check_flag("force", force))
        return unless_refused(self._head.ask(question))

    def stop_jobs(
        self,
        *,
        status: str | Iterable[str] | None = None,
        user: str | None = None,
        account: str | None = None,
        array: str | None = None,
        force: bool = False,
    ) -> list[str]:
        """Begins to stop the jobs that `list_jobs` would give, and returns their ids.

        A `status` alone means only the caller's own jobs.
        """
        wanted = self._filter(status, user, account, array)
        if not (wanted.user or wanted.account or wanted.array):
            if not wanted.statuses:
                raise ValueError("Say which jobs to stop: by status, user, account or array.")
            wanted.user = current_user()
        question = StopMatchingSubmissions(wanted, current_user(), check_flag("force", force))
        return unless_refused(self._head.ask(question))

    def rerun_job(self, job_id: str, *, force: bool = False) -> int:
        """Queues again a failed or stopped job or run, or each such run of an array.

        Returns the number of runs.
        """
        reruns = self._describe(job_id).progress.reruns
        question = RerunSubmission(job_id, reruns, current_user(), check_flag("force", force))
        return unless_refused(self._head.ask(question))

    def delete_job(self, job_id: str, *, force: bool = False) -> bool:
        """Forgets a job that has ended, with its log and its files."""
        question = DeleteSubmission(_checked_id(job_id), current_user(), check_flag("force", force))
        unless_refused(self._head.ask(question))
        return True

    def wait_job(self, job_id: str, timeout_s: float | None = None) -> JobDetails:
        """Returns once the job has ended, however it ended, or raises `TimeoutError`."""
        allowed_s = math.inf if timeout_s is None else to_units("timeout_s", timeout_s) / UNIT
        deadline = time.monotonic() + allowed_s
        while True:
            left_s = max(0.0, deadline - time.monotonic())
            question = DescribeSubmission(_checked_id(job_id), min(left_s, _LONGEST_POLL_S))
            report = unless_refused(self._head.ask(question, min(left_s, LONG_TIMEOUT_S)))
            if report.progress.outcome is not None:
                return details_of(report)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"The job {job_id!r} is still {report.status}.")

    def fetch_job_files(
        self, job_id: str, folder: str | os.PathLike[str], *, overwrite: bool = False
    ) -> list[str]:
        """Puts the files that an ended job wrote into a folder, and returns their names.

        If the folder has other content under one of those names, this raises `FileExistsError`
        and writes nothing, unless `overwrite` is set. What was not kept is named in a warning.
        Each run of an array gets a folder within it, named by its index.
        """
        from shoal.job_submission._fetching import fetch_job  # zipfile is slow to import.

        report = self._describe(job_id, LONG_TIMEOUT_S)
        if report.progress.outcome is None:
            raise JobError(f"The job {job_id!r} has not ended. Its files are saved when it does.")
        runs = self._list(SubmissionFilter(array=job_id)) if report.spec.array else ()
        return fetch_job(self._head, report, runs, os.path.expanduser(folder), overwrite)

    def get_job_info(self, job_id: str) -> JobDetails:
        return details_of(self._describe(job_id))

    def get_job_status(self, job_id: str) -> JobStatus:
        return self.get_job_info(job_id).status

    def list_jobs(
        self,
        *,
        status: str | Iterable[str] | None = None,
        user: str | None = None,
        account: str | None = None,
        array: str | None = None,
    ) -> list[JobDetails]:
        """The submitted jobs that match, oldest first.

        An array counts as one. With its id as `array`, the result is its runs.
        """
        return list(map(details_of, self._list(self._filter(status, user, account, array))))

    def get_job_logs(self, job_id: str, *, rank: int | None = None) -> str:
        """All that the job, or one rank of a gang, has printed so far."""
        pieces = self._read_log(job_id, follows=False, rank=rank)
        return b"".join(piece.data for piece in pieces).decode(errors="replace")

    async def tail_job_logs(self, job_id: str, *, rank: int | None = None) -> AsyncIterator[str]:
        """The log from its beginning, in pieces as they come, until the job has ended."""
        import asyncio  # It is slow to import.

        pieces = self._read_log(job_id, follows=True, rank=rank)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while piece := await asyncio.to_thread(next, pieces, None):
            if text := decoder.decode(piece.data):
                yield text
        if text := decoder.decode(b"", final=True):
            yield text

    def _upload(self, runtime_env: Mapping[str, Any]) -> str:
        """Returns the environment's description."""
        # These are slow to import, and a script may submit thousands of jobs without them.
        from shoal._api.options.runtime_env import check_runtime_env
        from shoal._runtime.environments.resolver import EnvironmentResolver

        environment = check_runtime_env("runtime_env", runtime_env)
        self._head.await_head()
        return EnvironmentResolver(self._head.ask).resolve("", environment)

    def _describe(self, job_id: str, timeout_s: float = TIMEOUT_S) -> SubmissionReport:
        return unless_refused(self._head.ask(DescribeSubmission(_checked_id(job_id)), timeout_s))

    def _filter(
        self,
        status: str | Iterable[str] | None,
        user: str | None,
        account: str | None,
        array: str | None,
    ) -> SubmissionFilter:
        wanted = make_filter(status, user, account, array)
        if wanted.array and self._describe(wanted.array).spec.array is None:
            raise JobError(f"The job {array!r} is not an array.")
        return wanted

    def _list(self, wanted: SubmissionFilter) -> Iterator[SubmissionReport]:
        start = 0
        while True:
            page = self._head.ask(ListSubmissions(wanted, start, _JOBS_PER_PAGE))
            yield from page
            if len(page) < _JOBS_PER_PAGE:
                return
            start = page[-1].number + 1

    def _read_log(self, job_id: str, follows: bool, rank: int | None = None) -> Iterator[Printed]:
        return LogReader(self._head, _checked_id(job_id), follows).read(rank)


def _checked_id(job_id: object) -> str:
    if not isinstance(job_id, str):
        raise TypeError(f"A job's id is a string, not {job_id!r}")
    return job_id
