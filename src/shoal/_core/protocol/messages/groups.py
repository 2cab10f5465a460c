"""Messages about placement groups: from programs, and between the control service and agents."""

import enum

from shoal._core.protocol.messages.base import Message, Part, Question
from shoal._core.scheduling.labels import Selector
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import Devices, Shape


class Layout(Part):
    """One way to place a group: the resources and the label selector of each bundle."""

    shapes: list[Shape]
    selectors: list[Selector]


class GroupSpec(Part):
    """A placement group as it was asked for."""

    group: str  # Its id.
    name: str
    namespace: str
    detached: bool
    strategy: str
    domain_label: str  # If set, all bundles go to nodes that agree on this label.
    layouts: list[Layout]  # The first choice, then the fallbacks.
    creator: str  # Unless it is detached, the group ends with this process.
    priority: int = 0
    job_policy: JobPolicy = JobPolicy()
    priority_ceiling: int | None = None
    preferred_node: str = ""  # A STRICT_PACK group goes to the node with this id, if it has room.
    # These three mean what they do in a `Request`. The first two are for the gang of a command.
    time_limit_s: float | None = None
    is_command: bool = False
    awaited_by: tuple[str, ...] = ()

    @property
    def preemption_priority(self) -> int:
        return self.standing.preemption_priority

    @property
    def standing(self) -> Request:
        """A request for nothing, which ranks against other work as the group does."""
        return Request(
            (),
            priority=self.priority,
            priority_ceiling=self.priority_ceiling,
            time_limit_s=self.time_limit_s,
            is_command=self.is_command,
            awaited_by=self.awaited_by,
        )


class GroupState(enum.StrEnum):
    """Where a placement group is in its life. The names are Ray's."""

    PENDING = "PENDING"  # It has never been placed.
    CREATED = "CREATED"  # Every bundle has a node.
    RESCHEDULING = "RESCHEDULING"  # It has lost bundles, and keeps the others meanwhile.
    REMOVED = "REMOVED"


class GroupRecord(Part):
    """A placement group's state, and where its bundles are."""

    spec: GroupSpec
    state: GroupState
    layout: int  # Which of `spec.layouts` it has.
    bundle_nodes: list[str]  # A node id, or nothing, for each bundle.


class CreateGroup(Question[bool], tag=95):
    """Creates a group, without waiting for its place. The reply is whether its name was free."""

    spec: GroupSpec


class AwaitGroup(Question[bool], tag=96):
    """Answered with True once the group is placed, or False once it is removed."""

    group: str


class RemoveGroup(Question[None], tag=97):
    """Removes a group, and ends the work in it."""

    group: str


class ListGroups(Question[list[GroupRecord]], tag=98):
    """Asks for the group with this name, or else with this id, or else for all."""

    group: str = ""
    name: tuple[str, str] | None = None  # Namespace and name.
    with_gangs: bool = False  # Whether "all" includes the groups that hold jobs' gangs.


class FollowGroup(Message, tag=99):
    """An agent has work for a group, and asks to be told if the group is removed."""

    group: str


class GroupRemoved(Message, tag=100):
    """Has an agent free a group's bundles, and fail the work that is in or waits for them."""

    group: str


class ReserveForGroup(Message, tag=101):
    """Has a node keep what falls free for these bundles of a waiting group, or for none."""

    group: str
    priority: int
    shapes: list[Shape]
    preemption_priority: int = 0
    starts_by: float | None = None  # As in a `Reservation`, for all the group's nodes.


class LowestGroupPriority(Message, tag=102):
    """The lowest priority of any waiting group, or 0. Waiting work of a higher one goes first."""

    priority: int


class BundleTerms(Part):
    """What an agent needs to know of a group's `GroupSpec`."""

    job_policy: JobPolicy
    priority: int
    is_command: bool
    time_limit_s: float | None
    waited_s: float


class PrepareBundles(Message, tag=103):
    """The first phase of placing a group: has an agent set aside the resources of bundles."""

    group: str
    attempt: int
    terms: BundleTerms
    bundles: list[tuple[int, Shape, Devices, Selector]]  # Each begins with its position.


class BundlesPrepared(Message, tag=104):
    """An agent's reply to `PrepareBundles`. It has prepared all the bundles, or none."""

    group: str
    attempt: int
    succeeded: bool
    view: NodeView


class CommitBundles(Message, tag=105):
    """Every node has prepared, so work may now run in the group's bundles."""

    group: str


class AbortBundles(Message, tag=106):
    """Frees the bundles of a group that are prepared, but not committed."""

    group: str


class EvictBundles(Message, tag=107):
    """Frees a group's bundles although the group lives on. Its work there is killed."""

    group: str
