"""What the autoscaler will do for some waiting work, found by running its own planner.

Anyone with a cluster snapshot can make a forecast. `autoscaler_text.py` puts one into words.
"""

import enum
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from shoal._core.autoscaler.demand import supply_of
from shoal._core.autoscaler.planner.model import Demand
from shoal._core.autoscaler.planner.plan import plan
from shoal._core.protocol.messages import AutoscalerStatus, PendingLaunch
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling.fit import Fit, best_fit, can_ever_run
from shoal._core.scheduling.labels import ACCELERATOR_TYPE
from shoal._core.scheduling.node_type import NODE_GROUP, NodeType
from shoal._core.scheduling.request import Request

_HEAD_RESOURCE = "node:__internal_head__"


class Unlaunchable(enum.IntEnum):
    """Why a node type is not launched for the work. The nearest misses come first."""

    BACKING_OFF = enum.auto()
    NOT_READY = enum.auto()
    TYPE_AT_MAX = enum.auto()
    CLUSTER_AT_MAX = enum.auto()
    TOO_FEW_FOR_GROUP = enum.auto()
    TOO_SMALL = enum.auto()
    NO_MATCH = enum.auto()


@dataclass(frozen=True)
class RejectedType:
    """A node type that will not be launched for the work."""

    node_type: NodeType
    cause: Unlaunchable
    detail: str = ""  # The label, the resource, or the error of the last launch.
    limit: int = 0  # The `max_workers` that is reached, or the number of nodes still allowed.


@dataclass(frozen=True)
class Forecast:
    """What the autoscaler does and will do for some work."""

    has_hope: bool  # Nodes for the work are coming, or will once other nodes have left.
    problem: str  # Of the autoscaler as a whole.
    launching: list[PendingLaunch]
    about_to_launch: Counter[str]  # By type.
    last_failures: dict[str, str]  # By type, for those of the two above.
    rejected: list[RejectedType] | None  # None if those nodes are enough for all the work.

    @property
    def will_try_again(self) -> bool:
        """Whether a type that suits the work has failed to launch, and is only backing off."""
        return any(each.cause is Unlaunchable.BACKING_OFF for each in self.rejected or ())


def forecast(snapshot: ClusterSnapshot, demand: Demand) -> Forecast | None:
    """For this demand on its own. None if the cluster has no autoscaler, or needs no new node."""
    status = snapshot.autoscaler.status
    if status is None:
        return None
    if not status.is_running:
        return Forecast(False, status.problem, [], Counter(), {}, None)
    types = [replace(node_type, min_workers=0) for node_type in status.types]
    supply = supply_of(snapshot, status)._replace(types=types)
    planned = plan(demand, supply)
    launching = [each for each in status.launching if each.name in planned.needed]
    if not (planned.unserved or planned.launch or launching or status.problem):
        return None
    has_hope, rejected = True, None
    if planned.unserved:
        requests = _requests_in(demand)
        rejected = [_reject(node_type, requests, status) for node_type in types]
        rejected.sort(key=lambda each: (each.cause, each.node_type.name))
        later = supply._replace(launching={}, workers=_useful_workers(snapshot, requests))
        has_hope = not plan(demand, later).unserved or any(map(_is_being_set_up, rejected))
    in_use = {*planned.launch, *(each.type_name for each in launching)}
    return Forecast(
        has_hope=has_hope,
        problem=status.problem,
        launching=launching,
        about_to_launch=planned.launch,
        last_failures={
            name: each.reason for name, each in status.failures.items() if name in in_use
        },
        rejected=rejected,
    )


def _is_being_set_up(rejected: RejectedType) -> bool:
    not_ready = rejected.node_type.not_ready if rejected.cause is Unlaunchable.NOT_READY else None
    return not_ready is not None and not not_ready.has_failed


def _requests_in(demand: Demand) -> list[Request]:
    bundles = {bundle for group in demand.groups for layout in group.layouts for bundle in layout}
    requests = [each.request for each in demand.requests]
    return requests + [Request(bundle.shape, (bundle.selector,)) for bundle in bundles]


def _useful_workers(snapshot: ClusterSnapshot, requests: list[Request]) -> Counter[str]:
    """The worker nodes, by type, that would remain if those of no use to the requests left."""
    return Counter(
        node.labels[NODE_GROUP]
        for node in snapshot.members.values()
        if NODE_GROUP in node.labels
        and _HEAD_RESOURCE not in node.resource_pool.total.amounts
        and any(can_ever_run(request, node) for request in requests)
    )


def _reject(node_type: NodeType, requests: list[Request], status: AutoscalerStatus) -> RejectedType:
    verdict = min(best_fit(request, node_type.view()) for request in requests)
    is_ruled_out = verdict.fit is Fit.NO_MATCH and verdict.detail != ACCELERATOR_TYPE
    if node_type.not_ready and not is_ruled_out:  # What its machine has is unknown.
        return RejectedType(node_type, Unlaunchable.NOT_READY, node_type.not_ready.reason)
    if verdict.fit is Fit.NO_MATCH:
        return RejectedType(node_type, Unlaunchable.NO_MATCH, verdict.detail)
    if verdict.fit is not Fit.NOW:
        return RejectedType(node_type, Unlaunchable.TOO_SMALL, verdict.detail)
    failure = status.failures.get(node_type.name)
    if failure is not None and failure.is_backing_off:
        return RejectedType(node_type, Unlaunchable.BACKING_OFF, failure.reason)
    left_of_type = node_type.max_workers - status.workers.get(node_type.name, 0)
    left_in_cluster = status.max_workers - sum(status.workers.values())
    if left_of_type <= 0:
        return RejectedType(node_type, Unlaunchable.TYPE_AT_MAX, limit=node_type.max_workers)
    if left_in_cluster <= 0:
        return RejectedType(node_type, Unlaunchable.CLUSTER_AT_MAX, limit=status.max_workers)
    left = min(left_of_type, left_in_cluster)
    return RejectedType(node_type, Unlaunchable.TOO_FEW_FOR_GROUP, limit=left)
