"""A lease, its states, and the transitions between them.

A lease lends one worker and some resources to one holder. The holder of a task lease is an owner,
which sends tasks straight to the worker. The holder of an actor's lease is the control service.
That also holds the leases of submitted jobs' commands, which are task leases: to the agent, each
run, or batch of short runs, is a task.

    for tasks:     STARTING -> (ACTIVE <-> PARKED) -> REVOKED -> [STOPPING] -> RELEASED
    for an actor:  STARTING -> ACTIVE -> [STOPPING] -> RELEASED

A lease whose worker is not ready yet can also be released at once. Only `LeaseTable` writes to a
lease, and every change of state goes through `LeaseTable.transition`.
"""

import enum

from shoal._core.agent.transitions import TransitionLog
from shoal._core.agent.workers.handle import WorkerHandle
from shoal._core.events.recorder import Subjects
from shoal._core.protocol.messages import (
    ActorInfo,
    Assignment,
    LeaseGranted,
    LeaseRequest,
    QueueKey,
)
from shoal._core.scheduling.node_view import Allocation, ResourcePool
from shoal._core.scheduling.resources import Shape

TIME_SLICE_S = 0.05
"""For this long after it becomes active, a lease is not revoked to give an equal its turn."""


class LeaseState(enum.Enum):
    """Where a lease is in its life."""

    STARTING = enum.auto()  # It has its resources. Its holder is told once its worker is ready.
    ACTIVE = enum.auto()  # Its holder may use it.
    PARKED = enum.auto()  # Its resources show as free, yet its holder may use it again unasked.
    REVOKED = enum.auto()  # No more tasks can begin. The running one may finish.
    STOPPING = enum.auto()  # Its work has been told to stop, and is killed if it does not.
    RELEASED = enum.auto()  # Its worker and its resources have been given back.


LEASE_TRANSITIONS: dict[LeaseState, set[LeaseState]] = {
    LeaseState.STARTING: {LeaseState.ACTIVE, LeaseState.RELEASED},
    LeaseState.ACTIVE: {
        LeaseState.PARKED,
        LeaseState.REVOKED,
        LeaseState.STOPPING,  # An actor is preempted.
        LeaseState.RELEASED,  # An actor's process has ended.
    },
    LeaseState.PARKED: {LeaseState.ACTIVE, LeaseState.REVOKED},
    LeaseState.REVOKED: {LeaseState.STOPPING, LeaseState.RELEASED},
    LeaseState.STOPPING: {LeaseState.RELEASED},
    LeaseState.RELEASED: set(),
}

_OPEN_STATES = (LeaseState.STARTING, LeaseState.ACTIVE, LeaseState.PARKED)


class Lease:
    """What an agent knows of one lease. It is read-only to everyone but `LeaseTable`."""

    def __init__(
        self,
        number: int,
        lease_request: LeaseRequest,
        worker: WorkerHandle,
        pool: ResourcePool,
        *,
        is_second_choice: bool,
        is_extra: bool,
        counts_against_quota: bool,
    ) -> None:
        # Fixed when it is granted.
        self.number = number
        self.holder = lease_request.holder
        self.queue = lease_request.queue
        self.request = lease_request.request
        self.job_policy = lease_request.job.job_policy
        self.is_actor = self.request.for_actor
        self.is_retriable = lease_request.is_retriable
        self.is_second_choice = is_second_choice
        self.is_extra = is_extra
        self.worker = worker
        self.pool = pool  # Where its resources come from: the node, or a bundle.
        self.devices = worker.key.devices
        self.accelerators = worker.key.accelerators

        # Its state, and when it entered some states.
        self.state = LeaseState.STARTING
        self.log = TransitionLog(f"lease {number}", LEASE_TRANSITIONS)
        self.activated_at: float | None = None  # The first time.
        self.parked_at: float | None = None
        self.revoked_at: float | None = None

        # What it has taken from its pool: nothing while parked, and no CPU while its task blocks.
        self.held: Shape = ()
        self.counts_against_quota = counts_against_quota

        # The tickets of its tasks, as far as the agent knows.
        self.first_ticket = 0
        self.last_begun = 0
        self.last_finished = 0
        self.is_watched = False  # Its worker has been asked to say when it falls idle.

        # Signs that it may not end by itself.
        self.is_stalled = False  # Its work has long been waiting for other work.
        self.overdue_since: float | None = None  # It has outlasted a reservation that began then.

        # Only for an actor.
        self.actor: ActorInfo | None = None
        self.is_constructed = False

    @property
    def queue_key(self) -> QueueKey:
        return self.holder, self.queue

    @property
    def is_open(self) -> bool:
        """Whether new work may still begin under it."""
        return self.state in _OPEN_STATES

    @property
    def is_sure_to_end(self) -> bool:
        """Whether a reservation counts on its end, however long that takes."""
        return self.request.is_command or self.request.time_limit_s is not None

    @property
    def hosts_actor(self) -> bool:
        """Whether it is an actor's lease that the control service has been told of."""
        return self.is_actor and self.state is not LeaseState.STARTING

    @property
    def hosts_supervisor(self) -> bool:
        """Whether it is a command's lease that the control service has been told of."""
        return self.request.is_command and self.state is not LeaseState.STARTING

    @property
    def has_begun_a_task(self) -> bool:
        return bool(self.last_begun or self.worker.gate.peek())

    @property
    def is_running_a_task(self) -> bool:
        """This is exact only once the worker's gate has been cut."""
        return self.last_begun > self.last_finished

    def describe_work(self) -> str:
        """For people. An agent does not know the names of tasks."""
        job = f"job {self.job_policy.job}"
        if self.request.is_command:
            return f"the command of {job}"
        if not self.is_actor:
            return f"tasks of {job}"
        return f"the actor {self.actor.class_name} of {job}" if self.actor else f"an actor of {job}"

    def event_subjects(self) -> Subjects:
        job = self.worker.job
        return Subjects(
            job_id="" if self.request.is_command else job.job_id,
            submission_id=self.job_policy.job if job.submission or self.request.is_command else "",
            actor_id=self.actor.actor_id.hex() if self.actor else "",
            account=self.job_policy.account,
        )

    def assignment(self) -> Assignment:
        return Assignment(self.request, self.devices, self.accelerators)

    def grant_message(self, ticket: int, *, is_extra: bool) -> LeaseGranted:
        return LeaseGranted(
            queue=self.queue,
            lease=self.number,
            worker=self.worker.address,
            ticket=ticket,
            assignment=self.assignment(),
            is_second_choice=self.is_second_choice,
            is_extra=is_extra,
        )

    def allocation(self) -> Allocation | None:
        """What other nodes need to know of it, which is nothing if it will simply end."""
        is_stuck = self.is_stalled or self.overdue_since is not None
        is_preemptible = self.request.grace_s is not None
        if not self.held or not (is_stuck or is_preemptible):
            return None
        return Allocation(
            held=self.held,
            devices=self.devices,
            priority=self.request.priority,
            is_preemptible=is_preemptible,
            is_actor=self.is_actor,
            is_stuck=is_stuck,
        )
