"""Between a process and the agent of its node."""

from shoal.wire.messages.base import (
    Message,
    Part,
)


class Member(Part):
    """What changes seldom about a node."""

    node_id: str
    address: str
    labels: dict[str, str]
    resources: dict[str, int]
    takes_work: bool


class Attach(Message):
    """Asks to be told of the cluster's nodes."""

    wants_all: bool = False


class Members(Message):
    joined: list[Member]
    left: list[str]  # Addresses.
    is_partial: bool = False  # Other nodes' joining is left out until it is asked for.


class WorkerReady(Message):
    pass


class WorkerExiting(Message):
    reason: str
    error: bytes = b""


class Exhausted(Message):
    """The worker has reached `max_calls`. If it lingers for its objects, it holds nothing."""

    lingers: bool


class Blocked(Message):
    ticket: int


class Unblocked(Message):
    pass


class Stalled(Message):
    """The worker's call has been waiting on other work for a while, or has stopped doing so."""

    is_stalled: bool


class Timed(Message):
    """A task with a time limit has begun or, if the limit is 0, ended."""

    ticket: int
    limit_s: float
    name: str = ""


class Stop(Message):
    """Interrupts a running task. It fails with the error or, without one, runs again."""

    ticket: int
    error: bytes


class Watch(Message):
    """Asks for `Idle` once the worker has finished this ticket and has nothing to do."""

    ticket: int


class Idle(Message):
    ticket: int


class Retire(Message):
    pass
