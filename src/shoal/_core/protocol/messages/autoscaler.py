"""Messages between the autoscaler, the control service and the nodes."""

from shoal._core.protocol.messages.base import Message, Part, Question
from shoal._core.scheduling.labels import Selector
from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.resources import Shape


class PendingLaunch(Part):
    """A node that has been asked for, and has yet to join."""

    name: str
    type_name: str
    detail: str  # What the provider says that it waits for.
    labels: dict[str, str]


class LaunchFailure(Part):
    """The latest failed launch of a node type."""

    reason: str
    count: int  # How many have failed in a row.
    is_backing_off: bool


class AutoscalerStatus(Message, tag=137):
    """The autoscaler's state. The control service keeps the latest, for whoever asks."""

    types: list[NodeType] = []
    max_workers: int = 0
    workers: dict[str, int] = {}  # By type, with those that are launching or leaving.
    leaving: dict[str, int] = {}
    cordoned: dict[str, int] = {}  # These stay, but count towards no minimum.
    launching: list[PendingLaunch] = []
    failures: dict[str, LaunchFailure] = {}
    problem: str = ""  # With the provider, or with its settings.
    is_running: bool = True  # If not, the rest is what it said last.


class RequestedBundles(Part):
    """Some equal bundles that `request_resources` has asked for."""

    shape: Shape
    selector: Selector
    copies: int


class AutoscalerState(Part):
    """All that the control service keeps about autoscaling."""

    status: AutoscalerStatus | None = None  # None without an autoscaler.
    requested: list[RequestedBundles] = []


class DescribeAutoscaler(Question[AutoscalerState], tag=138):
    """Asks the control service for the `AutoscalerState`."""


class RequestResources(Question[bool], tag=139):
    """Replaces the standing request. The reply is whether the cluster has an autoscaler."""

    requested: list[RequestedBundles]


class WatchDemand(Message, tag=140):
    """Asks for one `DemandChanged`, at the next change."""


class DemandChanged(Message, tag=141):
    """Wakes the autoscaler: work has begun to wait, or the nodes have changed."""


class GetLaunchLabels(Question[dict[str, str]], tag=142):
    """Asks for the labels that the provider has for a node which is about to join."""

    name: str


class LeaveIfIdle(Question[float], tag=143):
    """Asks an agent to leave. The reply is 0 if it does, or else the seconds until it may."""

    idle_s: float
    is_dry_run: bool = False  # It replies as it would, and stays.
