"""Between the holder of a lease and an agent, and between agents about lease requests.

The holder is an owner for tasks, and the control service for an actor. It keeps its work in
numbered queues, and has at most one request open for each.
"""

from msgspec import Struct

from shoal._core.ids import JobId
from shoal._core.protocol.messages.base import Message
from shoal._core.protocol.messages.calls import NO_IMPORTS, Assignment, ExpectedImports
from shoal._core.scheduling.request import JobPolicy, Request

QueueKey = tuple[str, int]
"""Names one of a holder's queues of work: the holder's address, and the queue's number."""


class Submission(Struct, array_like=True, frozen=True):
    """The submitted job that a program is part of."""

    submission_id: str
    key: str  # As in its `SubmissionSpec`.


class Job(Struct, array_like=True, frozen=True, cache_hash=True):
    """What a worker needs to know of the program that it serves."""

    job_id: JobId
    driver: str
    namespace: str
    sys_path: tuple[str, ...]
    cwd: str
    log_to_driver: bool
    as_ray: bool  # Whether `import ray` means Shoal.
    detach_actors: bool = False
    log_format: tuple[str, str, tuple[str, ...]] | None = None  # Encoding, level, attributes.
    job_policy: JobPolicy = JobPolicy()
    submission: Submission | None = None

    @property
    def enclosing_jobs(self) -> tuple[str, ...]:
        """The submitted jobs whose commands may be waiting for this program's work."""
        return self.job_policy.job_and_parents if self.submission else ()


class LeaseRequest(Message, tag=31):
    """Asks for leases. Agents may split it and pass it on. The grants go to the holder."""

    holder: str
    queue: int
    job: Job
    request: Request
    count: int
    prefer_local: bool  # It was sent to this agent on purpose, and stays if there is room.
    is_retriable: bool = False  # Such tasks are killed first when memory is short.
    # How often the queue has withdrawn its request. A withdrawal may take a longer way than the
    # next request, which it must not cancel.
    round: int = 0
    imports: ExpectedImports = NO_IMPORTS  # Of the work that is to run first.

    @property
    def queue_key(self) -> QueueKey:
        return self.holder, self.queue


class WithdrawLeaseRequest(Message, tag=32):
    """Takes back a queue's request, of this round or an earlier one. Agents pass it on."""

    holder: str
    queue: int
    round: int = 0


class LeaseRequestCopy(Message, tag=33):
    """From the agent where a request waits, to another where it may outrank running work.

    It replaces the last copy from the same agent. A count of 0 withdraws that.
    """

    lease_request: LeaseRequest


class RequestCopyUsedUp(Message, tag=34):
    """To the agent that sent a copy: all the leases of that copy have been granted."""

    holder: str
    queue: int


class LeaseGranted(Message, tag=35):
    """To the holder: it may now send work to this worker."""

    queue: int
    lease: int
    worker: str
    ticket: int  # For its first task.
    assignment: Assignment
    is_second_choice: bool  # The request would rather have run on another node.
    is_extra: bool = False  # It was granted to a copy, so the request itself still waits.


class LeaseRefused(Message, tag=36):
    """A request, or one lease of it, has been dropped. Without an error, the holder asks again."""

    queue: int
    error: bytes


class ParkLease(Message, tag=37):
    """Every task up to the ticket has finished, and the holder has no more for now."""

    lease: int
    ticket: int
    is_final: bool  # It will not be resumed.


class ResumeLease(Message, tag=38):
    """The holder has sent a task to a parked lease. It does not wait for a reply."""

    lease: int


class RecallTasks(Message, tag=39):
    """Takes back the tasks that wait at the worker. The reply is `TasksRecalled`."""

    lease: int
    kill_ticket: int = 0  # If this task is running, its worker is killed.


class TasksRecalled(Message, tag=40):
    """No task that was sent after the ticket `begun` will run. The agent may send this unasked."""

    lease: int
    begun: int
    next_ticket: int  # The lease goes on from this one, or has been revoked if it is 0.
    error: bytes = b""  # If set, the running task fails with it and is not retried.
    is_preempted: bool = False  # The running task is being stopped, at no cost in retries.
