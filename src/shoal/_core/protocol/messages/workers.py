"""Between a process and the agent of its node."""

from shoal._core.protocol.messages.base import Message, Part, Question


class ClusterMember(Part):
    """What a process is told of a node: only the facts that seldom change."""

    node_id: str
    address: str
    labels: dict[str, str]
    resources: dict[str, int]
    takes_work: bool
    gpu_sizes: tuple[int, ...] = ()


class FollowMembers(Message, tag=43):
    """Asks for `MembersChanged`, now and whenever nodes join, change or leave."""

    wants_all: bool = False  # Even in a large cluster, where others hear only of their own node.


class MembersChanged(Message, tag=44):
    """Nodes have joined or left. One whose labels have changed is listed as joining again."""

    joined: list[ClusterMember]
    left: list[str]  # Addresses.
    is_partial: bool = False  # Of the nodes that join, it lists only the process's own.


class WorkerReady(Message, tag=45):
    """A worker has started, and can be leased."""


class MaxCallsReached(Message, tag=47):
    """The worker has run `max_calls` tasks, and takes no more."""

    lingers: bool  # It stays for the objects that it owns, but holds no resources any more.


class TaskBlocked(Message, tag=48):
    """The running task has begun to wait in `get` or `wait`, so others may use its CPUs."""

    ticket: int


class TaskUnblocked(Message, tag=49):
    """The running task has stopped waiting, and takes its CPUs back."""


class CallStalled(Message, tag=50):
    """The worker's call has been waiting on other work for a while, or has stopped doing so."""

    is_stalled: bool


class TaskTimeLimit(Message, tag=51):
    """A task with a time limit has begun or, if the limit is 0, ended."""

    ticket: int
    limit_s: float
    name: str = ""


class InterruptTask(Message, tag=52):
    """Interrupts a running task. It fails with the error or, without one, runs again."""

    ticket: int
    error: bytes


class NotifyWhenIdle(Message, tag=53):
    """Asks for `WorkerIdle` once the worker has finished this ticket and has nothing to do."""

    ticket: int


class WorkerIdle(Message, tag=54):
    """The reply to `NotifyWhenIdle`: every task up to this ticket has finished."""

    ticket: int


class IsNeeded(Question[bool], tag=209):
    """Asks a worker whether it would linger if it were retired now."""


class Retire(Message, tag=55):
    """Asks a worker to run its exit hooks and exit."""

    interrupts: bool = False  # It must not wait for its call, nor for others that need it.


class Retiring(Message, tag=56):
    """The reply to `Retire`. It is also sent when the exit hooks begin, whatever the cause."""

    lingers: bool = False  # It stays for as long as others need what it owns.


class EndWorkers(Question[bool], tag=57):
    """From a driver that is ending, through the control service to every agent.

    The answer is whether any worker of the job was exiting. If so, the driver asks again.
    """

    job_id: str
    is_first: bool  # Idle workers are retired only once: a detached actor may keep making more.
