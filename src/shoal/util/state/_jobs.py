"""Jobs as rows, under the names of Ray's fields."""

import dataclasses

from shoal._core.protocol.messages import JobRecord
from shoal._core.scheduling.resources import to_floats
from shoal._state import history_notices
from shoal._state.fields import milliseconds
from shoal._state.reader import Row, StateReader
from shoal.job_submission import DriverInfo, JobStatus, JobType
from shoal.job_submission._details import details_of


def job_rows(cluster: StateReader) -> list[Row]:
    """Submitted jobs, and the programs that connected by themselves. The newest comes first."""
    submitted = [details_of(report) for report in cluster.submissions]
    rows = [
        {field.name: getattr(job, field.name) for field in dataclasses.fields(job)}
        for job in submitted
    ]
    # The programs that a submitted job runs have its id in their policy, and get no rows.
    submission_ids = {job.submission_id for job in submitted}
    job_ids = {job.job_id for job in submitted}
    for job in cluster.jobs_by_driver.values():
        if job.job_id not in job_ids and job.job_policy.job not in submission_ids:
            rows.append(driver_row(cluster, job))
    cluster.notices += history_notices.about_programs(cluster.history_gaps)
    return sorted(rows, key=lambda row: -(row["start_time"] or 0))


def driver_row(cluster: StateReader, job: JobRecord) -> Row:
    status, message = _status_of(job)
    return {
        "type": JobType.DRIVER,
        "job_id": job.job_id,
        "driver_info": DriverInfo(job.job_id, cluster.ip_of(job.driver), str(job.pid)),
        "status": status,
        "message": message,
        "entrypoint": job.entrypoint,
        "start_time": milliseconds(job.began_at),
        "end_time": milliseconds(job.ended_at) or 0,
        "metadata": {},
        "driver_node_id": cluster.node_id_of(job.driver),
        "weight": job.job_policy.weight,
        "quota": to_floats(job.job_policy.quota) or None,
    }


def _status_of(job: JobRecord) -> tuple[JobStatus, str | None]:
    if job.is_running:
        return JobStatus.RUNNING, None
    if job.uncaught:
        return JobStatus.FAILED, f"It ended with an uncaught {job.uncaught}."
    return JobStatus.ENDED, "It has left the cluster. Its exit status is not known."
