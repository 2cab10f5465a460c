"""A lease request while it waits in an agent's queue."""

from shoal._core.protocol.messages import LeaseRequest, QueueKey
from shoal._core.scheduling.request import JobPolicy, Request

EntryKey = tuple[str, int, str]
"""The holder, the holder's queue, and `QueuedRequest.copied_from`."""


def entry_key(queue_key: QueueKey, copied_from: str = "") -> EntryKey:
    holder, queue = queue_key
    return holder, queue, copied_from


class QueuedRequest:
    """One entry of the queue: a lease request, or a copy of one that waits at another agent."""

    __slots__ = ("lease_request", "copied_from", "key", "arrival", "waiting_since")

    def __init__(
        self, lease_request: LeaseRequest, copied_from: str, arrival: int, now: float
    ) -> None:
        self.lease_request = lease_request
        self.copied_from = copied_from  # The agent that has the original, if this is a copy.
        self.key = entry_key(lease_request.queue_key, copied_from)
        self.arrival = arrival  # Breaks ties. It is drawn again when the entry goes to the back.
        self.waiting_since = now  # When it came, or was last given a lease.

    @property
    def is_copy(self) -> bool:
        return bool(self.copied_from)

    @property
    def queue_key(self) -> QueueKey:
        return self.lease_request.queue_key

    @property
    def request(self) -> Request:
        return self.lease_request.request

    @property
    def job_policy(self) -> JobPolicy:
        return self.lease_request.job.job_policy

    @property
    def job(self) -> str:
        return self.lease_request.job.job_policy.job

    @property
    def account(self) -> str:
        return self.lease_request.job.job_policy.account

    def rank(self, share: tuple[float, ...]) -> tuple[float, ...]:
        """Its place in line, given the share of its job or of its account. The lower goes first."""
        return (-self.request.priority, *share, -self.request.depth, self.arrival)
