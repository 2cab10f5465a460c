"""What the explainer finds out about a task, an actor or a placement group, as plain records.

`render.py` turns them into the text that users read. Nothing else depends on that text.
"""

import enum
from dataclasses import dataclass
from typing import Literal

from shoal._core.autoscaler.forecast import Forecast
from shoal._core.explain.explanation import NodeVerdict, Reason, State
from shoal._core.scheduling.feasibility import GroupTooLarge, Infeasible, LostNode
from shoal._core.scheduling.labels import Selector
from shoal._core.scheduling.node_view import Reservation
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import Shape

SubjectKind = Literal["task", "actor", "placement group", "job"]


@dataclass(frozen=True)
class Identity:
    """What a finding is about. The name may be empty."""

    kind: SubjectKind
    id: str
    name: str


# Why work has no place


@dataclass(frozen=True)
class Holder:
    """A task, an actor, a placement group or a job's command that holds resources."""

    kind: SubjectKind
    name: str  # Empty if it is not known.
    held: Shape
    job: str = ""  # Set only if several jobs compete.
    is_stopping: bool = False


@dataclass(frozen=True)
class Busy:
    """Others hold what the work needs."""

    holders: tuple[Holder, ...]
    higher_priority: int | None  # The highest of waiting work that takes the same things first.
    rival_accounts: tuple[str, ...] = ()  # Others that wait for them, at the same priority.


@dataclass(frozen=True)
class QuotaInUse:
    """The work would take its job beyond its quota, or its account beyond the account's."""

    resource: str
    limit: int
    used: int
    holders: tuple[Holder, ...]
    account: str | None = None  # Set if the quota is the account's.


@dataclass(frozen=True)
class Reserved:
    """What is free is kept for other work."""

    reservations: tuple[tuple[str, Reservation], ...]  # Each with the id of its node.


@dataclass(frozen=True)
class WorkerStarting:
    """The work has a lease, whose worker is not ready yet."""

    has_runtime_env: bool


@dataclass(frozen=True)
class GroupNotPlaced:
    """The work's placement group has no bundles for it yet."""

    group: "Finding | None" = None


class Momentary(enum.Enum):
    """Blockers that need no further detail."""

    ABOUT_TO_START = enum.auto()
    NODE_IS_SILENT = enum.auto()  # The room that it needs was on a node that did not answer.
    NEEDS_NEW_NODES = enum.auto()  # No present node will do, but the autoscaler can add one.
    NO_QUOTA_FOR_NEW_NODES = enum.auto()


Blocker = Infeasible | Busy | QuotaInUse | Reserved | WorkerStarting | GroupNotPlaced | Momentary


@dataclass(frozen=True)
class GroupRequest:
    """The bundles that a placement group is waiting for, in its first choice of layout."""

    bundles: tuple[tuple[Request, int], ...]  # Each kind, and how many.
    strategy: str
    domain_label: str
    fallbacks: int
    is_repair: bool  # It had these bundles, and lost them with their nodes.
    is_gang: bool = False  # Then its user knows of nodes, and not of bundles.


@dataclass(frozen=True)
class Obstacle:
    """Why a request or a placement group has not been given a place."""

    reason: Reason
    asked: Request | GroupRequest
    nodes: dict[str, NodeVerdict]  # By node id.
    blocker: Blocker
    forecast: Forecast | None = None
    lost_nodes: tuple[LostNode, ...] = ()  # If it is infeasible, and with these it would not be.

    @property
    def is_hopeless(self) -> bool:
        """Whether waiting will not help."""
        return isinstance(self.blocker, Infeasible)

    @property
    def verdict(self) -> str:
        """Its reason, unless that would suggest a fault in the work where there is none."""
        if self.blocker is Momentary.NEEDS_NEW_NODES:
            return "needs_new_nodes"
        if self.blocker is Momentary.NODE_IS_SILENT:
            return "node_is_silent"
        if self.is_hopeless and self.lost_nodes:
            return "node_lost"
        if isinstance(self.blocker, GroupTooLarge) and self.blocker.strategy == "STRICT_SPREAD":
            return "too_few_nodes"
        return self.reason


# Why work waits for other work


class DependencyKind(enum.Enum):
    """What a task or a call needs before it can be sent to a worker."""

    ARGUMENT = enum.auto()
    LOST_RESULT = enum.auto()  # It waits for its own second run.
    EARLIER_CALL = enum.auto()  # A call to the same actor, which itself waits for an argument.


@dataclass(frozen=True)
class Dependency:
    """A task waits for the results of others."""

    kind: DependencyKind
    producers: tuple[str, ...]  # Their names.
    root: "Finding | None"  # The end of the chain of dependencies, if it was found.
    is_root_indirect: bool


@dataclass(frozen=True)
class ActorBusy:
    """A call waits its turn at its actor."""

    running: tuple[str, ...]  # The names of the calls that the actor is running.
    is_paused: bool = False  # At a breakpoint.


@dataclass(frozen=True)
class Behind:
    """A call waits for its actor to be placed, or a `ready()` for its placement group."""

    other: "Finding"


class Step(enum.Enum):
    """States that need no further detail."""

    NEXT_AT_WORKER = enum.auto()
    ACTOR_STARTING = enum.auto()
    CONSTRUCTOR_LACKS_ARGUMENT = enum.auto()
    GROUP_REMOVED = enum.auto()


class WaitKind(enum.Enum):
    """How one member of a deadlock waits for the next."""

    RESULT = enum.auto()
    RESOURCES = enum.auto()
    BUNDLES = enum.auto()
    ACTOR_TURN = enum.auto()


class WayOut(enum.Enum):
    """The change, other than to the program's logic, that would end a deadlock."""

    MORE_RESOURCES = enum.auto()
    SET_CONCURRENCY = enum.auto()
    RAISE_CONCURRENCY = enum.auto()
    AWAIT = enum.auto()


@dataclass(frozen=True)
class DeadlockMember:
    """One of those in a deadlock, and how it waits for the next."""

    name: str
    waits_for: WaitKind
    resources: Shape = ()  # What it needs if it waits for RESOURCES; otherwise what it holds.


@dataclass(frozen=True)
class Deadlock:
    """A cycle in which each member waits for the next."""

    members: tuple[DeadlockMember, ...]
    way_out: WayOut


# Where work runs


class WhyNode(enum.Enum):
    """Why a node was chosen, or was asked first."""

    LOCAL = enum.auto()
    DATA = enum.auto()
    SPREAD = enum.auto()
    BUNDLE = enum.auto()
    AFFINITY = enum.auto()


class SpillCause(enum.Enum):
    """Why the node that was asked first passed the work on."""

    TAKES_NO_WORK = enum.auto()
    NO_MATCH = enum.auto()
    TOO_SMALL = enum.auto()
    KEPT_FOR_GPUS = enum.auto()
    BUSIER = enum.auto()


@dataclass(frozen=True)
class Spill:
    """Work was passed on from the node that was asked first."""

    first_node: str
    cause: SpillCause
    detail: str = ""  # The label or the resource in question.


@dataclass(frozen=True)
class Location:
    """The node that work was given, and why."""

    node: str
    choice: WhyNode  # After a spill, this is about the first node.
    spill: Spill | None
    fallback: int  # 0 if the first selector was used.
    selector: Selector


@dataclass(frozen=True)
class Started:
    """A task or an actor that runs, or a task that has ended."""

    location: Location | None
    awaited: tuple[str, ...] = ()  # The names of the tasks that it has long been waiting for.
    is_constructing: bool = False


@dataclass(frozen=True)
class CallRunning:
    """An actor is running the call."""

    node: str
    awaited: tuple[str, ...]


@dataclass(frozen=True)
class Paused:
    """A task or an actor waits for a debugger."""

    place: str  # A file and a line.
    error: str  # The class of the exception, in post-mortem debugging.


@dataclass(frozen=True)
class ActorDead:
    """An actor has ended, for the cause that its error gives."""

    cause: str


@dataclass(frozen=True)
class GroupPlaced:
    """A placement group has all its bundles."""

    strategy: str
    bundles_by_node: tuple[tuple[str, int], ...]
    fallback: int


@dataclass(frozen=True)
class JobStatusText:
    """A submitted job that is not waiting for room, in the words of its status."""

    message: str


Detail = (
    Obstacle
    | Dependency
    | ActorBusy
    | Behind
    | Step
    | Deadlock
    | Started
    | CallRunning
    | Paused
    | ActorDead
    | GroupPlaced
    | JobStatusText
)


@dataclass(frozen=True)
class Finding:
    """All that is known of why one subject waits, or runs where it does."""

    subject: Identity
    state: State
    reason: Reason | None
    detail: Detail
    nodes: dict[str, NodeVerdict]  # Empty unless it, or what it is behind, waits for a place.
    is_behind_deadlock: bool = False

    @property
    def cycle(self) -> tuple[str, ...]:
        if isinstance(self.detail, Deadlock):
            return tuple(member.name for member in self.detail.members)
        return ()

    @property
    def verdict(self) -> str | None:
        """What people are told in place of the reason. See `Obstacle.verdict`."""
        cause = self.detail.other.detail if isinstance(self.detail, Behind) else self.detail
        return cause.verdict if isinstance(cause, Obstacle) else self.reason
