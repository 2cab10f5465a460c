"""What a client is told of a job, in the classes of Ray's job API."""

import dataclasses
import enum
import json
from typing import Any

from shoal._core.protocol.messages import SubmissionReport
from shoal._core.scheduling.resources import CPU, GPU, GPU_MEMORY, UNIT, to_floats
from shoal._support.output_patterns import expand, values_for_run
from shoal._support.redaction import redact_environment
from shoal.job_submission._arrays import format_array


class JobStatus(enum.StrEnum):
    """Where a job is in its life."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    STOPPED = "STOPPED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    ENDED = "ENDED"  # Only for a driver that connected by itself, whose exit status is not known.
    UNKNOWN = "UNKNOWN"  # Only when read from a state folder: it was running when that was saved.

    def is_terminal(self) -> bool:
        return self not in (JobStatus.PENDING, JobStatus.RUNNING, JobStatus.UNKNOWN)


class JobErrorType(enum.StrEnum):
    """Why a job has failed."""

    RUNTIME_ENV_SETUP_FAILURE = "RUNTIME_ENV_SETUP_FAILURE"
    JOB_ENTRYPOINT_COMMAND_START_ERROR = "JOB_ENTRYPOINT_COMMAND_START_ERROR"
    JOB_ENTRYPOINT_COMMAND_ERROR = "JOB_ENTRYPOINT_COMMAND_ERROR"
    JOB_TIME_LIMIT_EXCEEDED = "JOB_TIME_LIMIT_EXCEEDED"
    JOB_NODE_DRAINED = "JOB_NODE_DRAINED"
    JOB_OUT_OF_MEMORY = "JOB_OUT_OF_MEMORY"
    JOB_OUTPUT_FAILED = "JOB_OUTPUT_FAILED"
    JOB_SUPERVISOR_ACTOR_START_FAILURE = "JOB_SUPERVISOR_ACTOR_START_FAILURE"
    JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE = "JOB_SUPERVISOR_ACTOR_UNKNOWN_FAILURE"
    JOB_SUPERVISOR_ACTOR_DIED = "JOB_SUPERVISOR_ACTOR_DIED"
    # Ray's, which programs may name. Shoal never reports them, as such a job waits instead.
    JOB_SUPERVISOR_ACTOR_START_TIMEOUT = "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"
    JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE = "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE"


class JobType(enum.StrEnum):
    """Whether a job was submitted, or is a driver that connected by itself."""

    SUBMISSION = "SUBMISSION"
    DRIVER = "DRIVER"


@dataclasses.dataclass
class DriverInfo:
    """The first program of a job that called `init`."""

    id: str
    node_ip_address: str
    pid: str


@dataclasses.dataclass
class JobInfo:
    """Times are milliseconds since 1970. As in Ray, `start_time` is when it was submitted."""

    status: JobStatus
    entrypoint: str
    message: str | None = None
    error_type: JobErrorType | None = None
    start_time: int | None = None
    end_time: int | None = None
    metadata: dict[str, str] | None = None
    runtime_env: dict[str, Any] | None = None
    entrypoint_num_cpus: float | None = None
    entrypoint_num_gpus: float | None = None
    entrypoint_memory: int | None = None
    entrypoint_resources: dict[str, float] | None = None
    driver_agent_http_address: str | None = None
    driver_node_id: str | None = None
    driver_exit_code: int | None = None


@dataclasses.dataclass(kw_only=True)
class JobDetails(JobInfo):
    """`job_id` and `driver_info` are those of the first program in it that called `init`."""

    type: JobType = JobType.SUBMISSION
    submission_id: str
    job_id: str | None = None
    driver_info: DriverInfo | None = None
    run_time: int | None = None  # When its command began.
    entrypoint_gpu_memory: int | None = None
    priority: int = 0
    weight: float = 1.0
    quota: dict[str, float] | None = None
    time_limit_s: float | None = None
    max_kept_bytes: int | None = None
    user: str | None = None  # Who submitted it.
    account: str | None = None
    stopped_by: str | None = None
    place: int | None = None  # In the queue, from 1, by priority and then by arrival.
    estimated_run_time: int | None = None  # When its command may begin, if that can be told.
    array: str | None = None
    run_counts: dict[str, int] | None = None  # How many runs of an array have each status.
    array_index: int | None = None  # Of one run.
    after: list[str] | None = None
    retries: int = 0
    attempts: int = 0  # How often its command has begun.
    nodes: int | None = None
    node_ids: list[str] | None = None  # Of a gang, by rank.
    output: str | None = None

    def model_dump(self, *, exclude_none: bool = False) -> dict[str, Any]:
        """Ray's details are a Pydantic model, and programs call this."""
        fields = dataclasses.asdict(self)
        if exclude_none:
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    dict = model_dump


def details_of(report: SubmissionReport) -> JobDetails:
    spec, progress = report.spec, report.progress
    outcome = progress.outcome
    resources = to_floats(spec.shape)
    job_id, pid = progress.driver or (None, 0)
    return JobDetails(
        submission_id=spec.submission_id,
        status=JobStatus(report.status),
        entrypoint=spec.entrypoint,
        message=report.message,
        error_type=JobErrorType(outcome.error_type) if outcome and outcome.error_type else None,
        start_time=_milliseconds(progress.submitted_at),
        run_time=_milliseconds(progress.began_at),
        end_time=_milliseconds(progress.ended_at),
        metadata=spec.metadata,
        runtime_env=json.loads(redact_environment(spec.environment) or "{}"),
        entrypoint_num_cpus=resources.pop(CPU, None),
        entrypoint_num_gpus=resources.pop(GPU, None),
        entrypoint_gpu_memory=int(resources.pop(GPU_MEMORY, 0)) or None,
        entrypoint_memory=int(resources.pop("memory", 0)) or None,
        entrypoint_resources=resources or None,
        driver_node_id=progress.node_id or None,
        driver_exit_code=outcome.exit_code if outcome else None,
        job_id=job_id,
        driver_info=DriverInfo(job_id, progress.node_ip, str(pid)) if job_id else None,
        priority=spec.priority or 0,
        weight=spec.weight or 1.0,
        quota={name: amount / UNIT for name, amount in spec.quota} or None,
        time_limit_s=spec.time_limit_s,
        max_kept_bytes=spec.max_kept_bytes,
        user=spec.user or None,
        account=spec.account or None,
        stopped_by=progress.stopped_by or None,
        place=report.place,
        estimated_run_time=_milliseconds(report.estimated_start),
        array=format_array(spec.array) if spec.array else None,
        run_counts={str(status): count for status, count in report.run_counts.items()} or None,
        array_index=report.index,
        after=spec.after or None,
        retries=spec.retries,
        attempts=progress.attempts,
        nodes=spec.nodes or None,
        node_ids=progress.gang_node_ids or None,
        output=_output_of(report) if spec.output else None,
    )


def _output_of(report: SubmissionReport) -> str:
    """The file's name, with only those placeholders that stand for several files."""
    spec, index = report.spec, report.index
    job_id = spec.submission_id if index is None else spec.submission_id.rpartition("_")[0]
    values = values_for_run(job_id, spec.user, index, rank=None)
    if spec.array or spec.nodes:
        del values["j"]
    return expand(spec.output, values)


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else int(seconds * 1000)
