"""The inputs of a scaling plan (demand and supply), and its result."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal._core.scheduling.bundles import Bundle
from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.quotas import Quota
from shoal._core.scheduling.request import Request


class RequestDemand(NamedTuple):
    """Waiting tasks or actors of one job that ask for the same."""

    request: Request
    copies: int = 1
    quotas: tuple[Quota, ...] = ()


class GroupDemand(NamedTuple):
    """The bundles that a placement group lacks."""

    layouts: tuple[tuple[Bundle, ...], ...]  # The first choice, then the fallbacks.
    strategy: str = "PACK"
    domain_label: str = ""
    survivors: tuple[str, ...] = ()  # The nodes that hold its other bundles.
    quotas: tuple[Quota, ...] = ()
    priority: int = 0


class Demand(NamedTuple):
    """All that nodes are wanted for."""

    requests: Sequence[RequestDemand] = ()
    groups: Sequence[GroupDemand] = ()
    quota_left: Mapping[Quota, Mapping[str, int]] = {}
    requested: Sequence[RequestDemand] = ()  # From `request_resources`: to be there, in use or not.


class Supply(NamedTuple):
    """The nodes that the cluster has or is getting, and the limits on launching more."""

    types: Sequence[NodeType]
    max_workers: int
    nodes: Sequence[NodeView] = ()  # The live ones. Work goes to the earlier ones first.
    launching: Mapping[str, str] = {}  # The type of each node that has yet to join, by its name.
    workers: Mapping[str, int] = {}  # By type: all that count against the limits.
    leaving: Mapping[str, int] = {}  # Those among them that no longer count towards a minimum.
    failing: frozenset[str] = frozenset()  # Types that must not be launched now.
    min_workers: int = 0  # Of any types.


class ScalingPlan(NamedTuple):
    """What to launch, and which of the present nodes to keep."""

    launch: Counter[str]  # By type.
    needed: set[str]  # The live and launching nodes that it counts on.
    unserved: int  # Tasks, actors and groups within their quota for which it has no place.
