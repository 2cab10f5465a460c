"""Between agents and the control service, about work under a job's or an account's quota."""

from shoal._core.protocol.messages.base import Message, Part
from shoal._core.protocol.messages.leases import QueueKey
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import Shape


class QuotaRequest(Part):
    """Asks for the quota for one lease, or for one placement group."""

    number: int
    queue_key: QueueKey
    job_policy: JobPolicy
    shape: Shape
    priority: int
    preemption_priority: int
    depth: int = 0
    is_command: bool = False

    @property
    def awaited_by(self) -> tuple[str, ...]:
        """The jobs whose commands may be waiting for it."""
        return self.job_policy.parent_jobs if self.is_command else self.job_policy.job_and_parents


class QuotaHolding(Part):
    """A lease, or a placement group, that counts against a quota."""

    number: int
    queue_key: QueueKey
    job_policy: JobPolicy
    held: Shape
    priority: int
    depth: int = 0
    has_no_end: bool = True  # It cannot be expected to end by itself.
    may_be_revoked: bool = False
    may_be_preempted: bool = False
    is_stopping: bool = False
    is_command: bool = False


class QuotaUsage(Message, tag=128):
    """All that one account holds and asks for under quotas on one node. It replaces the last."""

    account: str
    holdings: list[QuotaHolding]
    quota_requests: list[QuotaRequest]


class QuotaGrant(Message, tag=129):
    """Answers a `QuotaRequest`. One that is refused stays in line for as long as it is reported."""

    number: int
    is_granted: bool


class QuotaReclaim(Message, tag=130):
    """To an agent: other work of the same account needs the quota that this lease holds."""

    lease: int
    preempts: bool  # Otherwise it is revoked once it has had its time slice.
