"""An agent's handle on one worker process, its phases, and the transitions between them.

    STARTING -> (BUSY <-> IDLE) -> LEAVING -> [ASKED_TO_EXIT <-> LINGERING] -> [EXITING] -> EXITED

Only `WorkerPool` writes to a handle.
"""

import enum
from typing import NamedTuple

from shoal._core.agent.transitions import TransitionLog
from shoal._core.protocol.messages import Job, WorkerExit
from shoal._core.protocol.tickets import AgentGate
from shoal._core.scheduling.accelerators import DeviceIds
from shoal._core.scheduling.resources import Devices


class WorkerKey(NamedTuple):
    """What a worker is tied to for life. It can serve only leases with the same key."""

    job: Job
    environment: str
    devices: Devices  # CUDA reads its list of devices only once.
    accelerators: DeviceIds
    starts_cold: bool


class WorkerPhase(enum.Enum):
    """Where a worker is in its life."""

    STARTING = enum.auto()  # It has not reported ready yet.
    BUSY = enum.auto()  # It has a lease, which may be parked.
    IDLE = enum.auto()  # It waits for a lease.
    LEAVING = enum.auto()  # It gets no new lease. It may be dying, or be about to exit by itself.
    ASKED_TO_EXIT = enum.auto()  # It has been sent `Retire`, and has not replied.
    LINGERING = enum.auto()  # It stays for as long as others need the objects that it owns.
    EXITING = enum.auto()  # It is running its exit hooks.
    EXITED = enum.auto()


_ANY_STEP_OF_LEAVING = {
    WorkerPhase.ASKED_TO_EXIT,
    WorkerPhase.LINGERING,
    WorkerPhase.EXITING,
    WorkerPhase.EXITED,
}

WORKER_TRANSITIONS: dict[WorkerPhase, set[WorkerPhase]] = {
    WorkerPhase.STARTING: {WorkerPhase.BUSY, WorkerPhase.LEAVING},
    WorkerPhase.BUSY: {WorkerPhase.IDLE, WorkerPhase.LEAVING},
    WorkerPhase.IDLE: {WorkerPhase.BUSY, WorkerPhase.LEAVING},
    WorkerPhase.LEAVING: _ANY_STEP_OF_LEAVING,
    WorkerPhase.ASKED_TO_EXIT: _ANY_STEP_OF_LEAVING,  # A worker may be asked more than once.
    WorkerPhase.LINGERING: _ANY_STEP_OF_LEAVING,
    WorkerPhase.EXITING: {WorkerPhase.EXITED},
    WorkerPhase.EXITED: set(),
}

_STAYING_PHASES = (WorkerPhase.STARTING, WorkerPhase.BUSY, WorkerPhase.IDLE)


class WorkerHandle:
    """What an agent knows of one worker. It is read-only to everyone but `WorkerPool`."""

    def __init__(self, name: str, key: WorkerKey, gate: AgentGate, now: float) -> None:
        self.name = name
        self.key = key
        self.job = key.job
        self.gate = gate
        self.address = ""  # Known once it has reported ready.
        self.actor_class = ""

        self.phase = WorkerPhase.STARTING
        self.phase_since = now
        self.log = TransitionLog(f"worker {name}", WORKER_TRANSITIONS)

        # About its exit.
        self.is_ended_actor = False  # Its actor has ended, and will not be restarted.
        self.was_interrupted = False  # It has been told to exit without waiting for anything.
        self.was_killed = False  # By its agent.
        self.has_exit_deadline = False
        self.known_exit: WorkerExit | None = None  # Set if more is known than its status will say.
        self.exit_subscribers: list[str] = []  # Owners that have asked how it ends.

    @property
    def has_connected(self) -> bool:
        """Whether it has ever reported ready. A worker can begin to leave before that."""
        return bool(self.address)

    @property
    def is_leaving(self) -> bool:
        """Whether it is `LEAVING` or in any later phase."""
        return self.phase not in _STAYING_PHASES
