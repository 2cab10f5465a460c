"""Submitted jobs: between the control service and their clients and supervisors.

The service's answer to a client is a string if it refuses, and that says why.
"""

from shoal.scheduling.labels import Selector
from shoal.scheduling.resources import Shape
from shoal.wire.messages.base import Message, Part, Question

LOG_BYTES_PER_JOB = 8 * 2**20
"""Of a longer log, the end is kept."""

ALL_IS_WELL = "It is running."


class JobOrder(Part):
    """A job as it was submitted. This is part of the stored format."""

    submission_id: str
    key: str  # Random: tells an order that was sent twice from another with the same id.
    entrypoint: str  # The command, for people.
    command: list[bytes]  # A program and its arguments, or one line for the shell.
    folder: str = ""  # The submitter's.
    environment: str = ""
    shape: Shape = ()
    selector: Selector = ()
    metadata: dict[str, str] = {}
    priority: int | None = None
    weight: float | None = None
    quota: Shape = ()
    time_limit_s: float | None = None


class JobOutcome(Part):
    status: str
    message: str
    error_type: str = ""
    exit_code: int | None = None


class JobProgress(Part):
    """What has become of a job. This is part of the stored format. Times are Unix times."""

    submitted_at: float
    supervisor: bytes = b""  # The actor that runs it, or has been asked for.
    node_id: str = ""
    node_ip: str = ""
    began_at: float | None = None
    ended_at: float | None = None
    is_stopping: bool = False
    outcome: JobOutcome | None = None
    driver: tuple[str, int] | None = None  # The job id and pid of its first program to connect.


class JobReport(Part):
    order: JobOrder
    progress: JobProgress
    status: str
    message: str


class LogPiece(Part):
    offset: int  # Later than was asked for, if the bytes before it have been dropped.
    data: bytes
    report: JobReport


class SubmitJob(Question):
    order: JobOrder


class DescribeJob(Question):
    """Answered with a `JobReport`."""

    submission_id: str


class ListSubmissions(Question):
    pass


class ReadJobLog(Question):
    """Answered with a `LogPiece`: at once, or when there is news, but within `patience_s`."""

    submission_id: str
    offset: int
    patience_s: float = 0.0


class StopJob(Question):
    """Answered with whether the job had yet to end."""

    submission_id: str


class DeleteJob(Question):
    submission_id: str


class BeginJob(Question):
    """A supervisor asks for its `JobOrder`. It gets None if it is no longer wanted."""

    supervisor: bytes


class AwaitJobStop(Question):
    supervisor: bytes


class JobPrinted(Question):
    supervisor: bytes
    offset: int
    data: bytes


class EndJob(Message):
    supervisor: bytes
    outcome: JobOutcome


class JoinJob(Message):
    """A program of a submitted job has connected."""

    submission_id: str
    job_id: str
    pid: int
