"""Messages about nodes: joining, heartbeats, reachability, views, labels and leaving."""

import math

from shoal._core.protocol.addresses import node_key_from_id
from shoal._core.protocol.messages.base import Message, Part, Question, Refusal
from shoal._core.protocol.messages.state_query import WorkerRecord
from shoal._core.scheduling.node_view import NodeView

BEATS_PER_TIMEOUT = 10
"""How many heartbeats an agent sends in each node timeout."""

OUTAGE_TIMEOUTS = 30
"""For how many node timeouts a head that is cut off or restarting, and its nodes, wait."""

SMALL_CLUSTER = 64
"""Up to this many nodes, every agent hears of every change of load."""


class Versions(Part):
    """Two processes can talk only if they have the same protocol and Python."""

    protocol: int
    python: str
    shoal: str = ""  # Empty if not known: the handshake does not carry it.

    def __str__(self) -> str:
        needed = f"protocol {self.protocol}, Python {self.python}"
        return f"Shoal {self.shoal}, {needed}" if self.shoal else needed


def silent_beats_allowed(grace_s: float | None, beat_s: float) -> int:
    """How many heartbeats a node may miss before it is declared dead."""
    if grace_s is None:
        return BEATS_PER_TIMEOUT
    return max(BEATS_PER_TIMEOUT // 2, math.ceil(grace_s / beat_s) + 1)


class NodeInfo(Part):
    """What never changes about a node."""

    ip: str
    hostname: str
    name: str
    is_head: bool
    versions: Versions | None = None
    grace_s: float | None = None  # Of a relayed node: how long it may be silent.


class RegisterNode(Message, tag=76):
    """Sent on joining, and to a restarted control service with all that the node holds for it."""

    view: NodeView
    info: NodeInfo
    is_returning: bool = False  # Whether it has been a member before.
    actor_leases: list[int] = []  # The numbers of the leases that the control service holds.
    command_leases: list[int] = []
    bundles: dict[str, list[int]] = {}  # Prepared or committed, by group.


class Welcome(Message, tag=77):
    """The control service's reply to `RegisterNode`."""

    views: list[NodeView]  # Of every other live node.
    node_timeout_s: float
    is_durable: bool  # Whether the head can come back after it has ended.
    head_key: str


class Heartbeat(Message, tag=78):
    """From an agent to the control service, which sends one back."""

    follows_load: bool = False  # Whether the agent has lately had to choose among nodes.
    workers: list[WorkerRecord] = []  # Those that have started or ended since the last one.


class SuspectNode(Message, tag=79):
    """A process tells its agent, or an agent the control service, that it cannot reach a node."""

    node_key: str  # From a process, empty for the control service.
    is_confirmed: bool = False  # Its agent cannot be reached either.


class Probe(Question[list[str]], tag=80):
    """Has an agent try new connections to these agents. The reply lists those that it reached."""

    addresses: list[str]
    timeout_s: float


class ReachabilityResult(Part):
    """Whether the cluster could connect to a node that wants to join."""

    failed: list[str]  # The agents that could not connect to it.
    head: str  # The agent to which it should try to connect in turn, if any.
    timeout_s: float


class CheckReachable(Question[ReachabilityResult], tag=81):
    """Asked by an agent before it joins."""

    address: str
    timeout_s: float | None = None  # How long to try, if not for about a node timeout.


class MachineEnded(Message, tag=82):
    """The autoscaler's provider says that a node's machine is gone."""

    node_id: str


class DrainNode(Question[Refusal | None], tag=83):
    """Has a node take no more work, and leave by the deadline."""

    node_id: str
    deadline_s: float
    cause: str = ""  # For people: whole sentences.


class CordonNode(Question[Refusal | None], tag=268):
    """Has a node take no new work while it stays in the cluster, or ends that."""

    node_id: str
    is_cordoned: bool
    user: str = ""


class NodeLeaving(Message, tag=84):
    """An agent's last message to the control service."""

    reason: str  # For people.
    is_intended: bool = True  # It was stopped or drained.


class NodeViewReport(Message, tag=88):
    """A node's fresh state: for the control service, or for a node that spilled to it."""

    view: NodeView


class NodeViews(Message, tag=89):
    """Tells an agent, or one of its processes, of changes to other nodes."""

    changed: list[NodeView]
    dead: list[str]  # Node ids, or just their keys.


class NodeRecord(Part):
    """What the control service knows of a node, alive or dead."""

    view: NodeView
    info: NodeInfo
    death: str = ""  # Why, if it is dead.
    began_at: float = 0.0
    ended_at: float = 0.0
    warning: str = ""  # What is wrong with one that is alive. Only in lists.
    silent_s: float = 0.0  # If its heartbeats are overdue: since the last. Only in lists.
    has_left: bool = False  # It is dead because it was drained or stopped, which is no fault.

    @property
    def is_alive(self) -> bool:
        return not self.death

    @property
    def title(self) -> str:
        """For example "gpu-1 (1a2b3c4d5e6f)", or only the latter if it was given no name."""
        node_key = node_key_from_id(self.view.node_id)
        return node_key if self.info.name == self.info.ip else f"{self.info.name} ({node_key})"


class GetClusterId(Question[str], tag=90):
    """Asks the control service for the cluster's id."""


class ListNodes(Question[list[NodeRecord]], tag=91):
    """Asks for the record of each node, the live ones first."""


class ListWorkersOfDeadNodes(Question[dict[str, list[WorkerRecord]]], tag=373):
    """Asks what those nodes had last reported of their workers. The reply is by node id."""


class RelabelNode(Question[Refusal | None], tag=92):
    """Changes the labels of a node. A value of None removes the label."""

    node_id: str
    labels: dict[str, str | None]
