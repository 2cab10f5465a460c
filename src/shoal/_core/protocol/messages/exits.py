"""How a process ended, as data. Only the `describe` methods turn it into words, for people."""

import enum
from signal import SIGKILL, Signals

from msgspec import Struct

from shoal._core.protocol.messages.base import Message

EXIT_GRACE_S = 30.0  # How long a worker's exit hooks may take.


class ExitStatus(Struct, array_like=True, frozen=True, gc=False):
    """What the operating system reports of an ended process. Exactly one field is set."""

    code: int | None = None
    signal: int | None = None

    @classmethod
    def from_returncode(cls, returncode: int) -> "ExitStatus":
        """Reads the convention of `subprocess`, in which -N means the signal N."""
        return cls(code=returncode) if returncode >= 0 else cls(signal=-returncode)

    def describe(self) -> str:
        """Completes a sentence whose subject is the process."""
        if self.signal is None:
            return f"exited with status {self.code}"
        if self.signal == SIGKILL:
            return "was killed by SIGKILL, from `kill -9` or for lack of memory"
        try:
            return f"was killed by {Signals(self.signal).name}"
        except ValueError:  # A real-time signal has no name.
            return f"was killed by {self.signal}"


class ExitReason(enum.Enum):
    """Why a worker ended."""

    UNKNOWN = enum.auto()  # Its exit status, if there is one, is all that is known.

    # It never ran.
    SPAWN_FAILED = enum.auto()
    NOT_NEEDED = enum.auto()

    # The code that it ran ended it.
    EXIT_ACTOR_CALLED = enum.auto()
    SYS_EXIT_CALLED = enum.auto()
    SETUP_RAISED = enum.auto()  # In an actor's constructor, or in `worker_process_setup_hook`.

    # Its actor imported a package that had been preloaded under other conditions.
    STALE_IMPORT = enum.auto()
    STALE_IMPORT_AT_START = enum.auto()  # Before the constructor began, so the restart is free.

    # Its agent ended it.
    PREEMPTED = enum.auto()
    TASK_CANCELLED = enum.auto()
    ACTOR_KILLED = enum.auto()
    OWNER_DIED = enum.auto()
    GROUP_REMOVED = enum.auto()
    GROUP_EVICTED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    INTERRUPT_IGNORED = enum.auto()
    RETIRE_IGNORED = enum.auto()
    EXIT_TIMED_OUT = enum.auto()
    CALLER_DISCONNECTED = enum.auto()
    AGENT_DISCONNECTED = enum.auto()

    # It was lost along with something else.
    FORK_SERVER_DIED = enum.auto()
    NODE_DIED = enum.auto()

    @property
    def is_user_exit(self) -> bool:
        """Whether the code that the worker ran asked to exit."""
        return self in (ExitReason.EXIT_ACTOR_CALLED, ExitReason.SYS_EXIT_CALLED)

    @property
    def forbids_restart(self) -> bool:
        """Whether an actor that ended this way stays dead, whatever its `max_restarts`."""
        return self.is_user_exit or self in (
            ExitReason.SETUP_RAISED,
            ExitReason.ACTOR_KILLED,
            ExitReason.GROUP_REMOVED,
        )


_DESCRIPTIONS = {
    ExitReason.UNKNOWN: "ended",
    ExitReason.SPAWN_FAILED: "could not be started",
    ExitReason.NOT_NEEDED: "was not needed any more",
    ExitReason.EXIT_ACTOR_CALLED: "exited because exit_actor() is called",  # Ray's wording.
    ExitReason.SYS_EXIT_CALLED: "called sys.exit()",
    ExitReason.SETUP_RAISED: "exited because its constructor or setup hook raised an error",
    ExitReason.STALE_IMPORT: "exited because a preloaded package had missed a change that it made",
    ExitReason.STALE_IMPORT_AT_START: "exited to make way for a worker without preloaded packages",
    ExitReason.PREEMPTED: "was preempted",
    ExitReason.TASK_CANCELLED: "was killed to cancel its task",
    ExitReason.ACTOR_KILLED: "was killed to end its actor",
    ExitReason.OWNER_DIED: "was ended because its caller had died",
    ExitReason.GROUP_REMOVED: "was killed because its placement group was removed",
    ExitReason.GROUP_EVICTED: "was killed to repair another placement group",
    ExitReason.OUT_OF_MEMORY: "ran out of memory",
    ExitReason.INTERRUPT_IGNORED: "was killed because its task did not stop",
    ExitReason.RETIRE_IGNORED: "was killed because it did not answer when it was told to exit",
    ExitReason.EXIT_TIMED_OUT: (
        f"was killed because it had not finished exiting after {EXIT_GRACE_S:g} s"
    ),
    ExitReason.CALLER_DISCONNECTED: "lost its caller's connection",
    ExitReason.AGENT_DISCONNECTED: "lost its agent's connection",
    ExitReason.FORK_SERVER_DIED: "ended with the process that forked it",
    ExitReason.NODE_DIED: "was lost with its node",
}


class WorkerExit(Struct, array_like=True, frozen=True, gc=False):
    """All that is known of how one worker ended."""

    reason: ExitReason = ExitReason.UNKNOWN
    status: ExitStatus | None = None
    error: bytes = b""  # Pickled. If set, the worker's task or actor fails with it.
    detail: str = ""  # For people only: the system's error message, say.

    def describe(self) -> str:
        """Completes a sentence whose subject is the worker."""
        if self.reason is ExitReason.UNKNOWN and self.status is not None:
            return self.status.describe()
        text = _DESCRIPTIONS[self.reason]
        return f"{text}: {self.detail}" if self.detail else text


class WorkerExiting(Message, tag=46):
    """From a worker to its agent: the code that it runs is about to end it."""

    reason: ExitReason
    error: bytes = b""


class AskWorkerExit(Message, tag=41):
    """From an owner that has lost its connection to a worker. The reply is `WorkerExited`."""

    worker: str


class WorkerExited(Message, tag=42):
    """From an agent, to the control service for an actor and to any owner that has asked."""

    worker: str
    exit: WorkerExit
