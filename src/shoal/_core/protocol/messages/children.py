"""Between a driver or a worker and the processes that its program starts."""

from shoal._core.protocol.messages.base import Message, Part, Question
from shoal._core.protocol.messages.leases import Job
from shoal._core.scheduling.request import Membership


class ParentsJob(Part):
    """The job that a child joins, and the options that the work it submits inherits."""

    job: Job
    environment: str
    priority: int
    depth: int
    membership: Membership | None
    priority_ceiling: int | None


class DescribeJob(Question[ParentsJob], tag=205):
    """From a spawned child that is about to join."""


class ChildJoined(Message, tag=206):
    """The sender is a child of the receiver, and so does not keep it from exiting."""


class ChildWaiting(Message, tag=207):
    """The sender has begun to wait for other work, or has stopped."""

    is_waiting: bool


class ReferenceReceived(Message, tag=208):
    """The sender has borrowed an object whose reference `multiprocessing` brought to it."""

    handover: int
