"""Messages about jobs, which are driver programs, and about the packages that they upload."""

from shoal._core.protocol.messages.base import Message, Part, Question
from shoal._core.scheduling.request import JobPolicy


class JobRecord(Part):
    """A job: one driver program that has connected to the cluster."""

    job_id: str
    driver: str
    namespace: str
    is_running: bool = True
    pid: int = 0
    entrypoint: str = ""
    job_policy: JobPolicy = JobPolicy()
    began_at: float = 0.0
    ended_at: float = 0.0
    uncaught: str = ""  # The type of the exception that ended it.


class RegisterJob(Message, tag=86):
    """From a driver that has just connected."""

    job: JobRecord


class DriverFailed(Message, tag=85):
    """A driver is ending because of an uncaught exception."""

    uncaught: str  # The exception's type.


class ListJobs(Question[list[JobRecord]], tag=87):
    """Asks for the record of each job, the ended ones first."""


class PutPackage(Question[bool], tag=93):
    """Uploads a package, and keeps it for as long as the asker lives.

    The reply is whether the control service has it. Without data, this only asks that.
    """

    digest: str
    data: bytes | None
    is_early: bool = False  # It is for a job whose submission will ask for the package again.


class GetPackage(Question[bytes | None], tag=94):
    """Asks for an uploaded package. The reply is None if it is no longer kept."""

    digest: str
