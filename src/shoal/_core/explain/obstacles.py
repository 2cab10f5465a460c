"""Works out what keeps a request or a placement group from being placed.

It uses the scheduler's own tests, so an explanation cannot disagree with the scheduler.
"""

import dataclasses
from collections import Counter

from msgspec.structs import replace

from shoal._core.autoscaler.demand import group_demand, without_reservation
from shoal._core.autoscaler.forecast import forecast
from shoal._core.autoscaler.planner.model import Demand, RequestDemand
from shoal._core.explain.explanation import NodeVerdict, Reason
from shoal._core.explain.findings import (
    Blocker,
    Busy,
    GroupNotPlaced,
    GroupRequest,
    Momentary,
    Obstacle,
    QuotaInUse,
    Reserved,
)
from shoal._core.explain.holders import group_of, holders_of, quota_holders
from shoal._core.protocol.messages import GroupRecord, GroupState, LeaseRequestRecord
from shoal._core.protocol.placement_groups import as_seen_by
from shoal._core.query.lost_nodes import lost_but_suitable
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling.bundles import place
from shoal._core.scheduling.feasibility import (
    Cordoned,
    GroupTooLarge,
    Infeasible,
    LostNode,
    NoDomainLabel,
    NoMatchingNode,
    NoSuitableBundle,
    OverQuota,
    TooLarge,
    why_group_infeasible,
    why_infeasible,
    why_over_quota,
)
from shoal._core.scheduling.fit import Fit, best_fit, can_ever_run
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.placement import candidates_for
from shoal._core.scheduling.quotas import Quota, least_charge, over_quota
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import Shape, amount_in, sum_of, with_gpu_share

_NODE_REASONS = {
    Fit.NOW: "fits",
    Fit.AFTER_TASKS: "busy",
    Fit.AFTER_ACTORS: "busy",
    Fit.RESERVED: "reserved",
    Fit.TOO_LARGE: "too_large",
    Fit.NO_BUNDLE: "placement_group",
    Fit.NO_MATCH: "no_matching_node",
}


def of_request(snapshot: ClusterSnapshot, request: Request, job_policy: JobPolicy) -> Obstacle:
    nodes = _verdicts(snapshot, [request])
    blocker = _request_blocker(snapshot, request, job_policy, nodes)
    lost = []
    if isinstance(blocker, NoMatchingNode | TooLarge):
        lost = lost_but_suitable([request], snapshot.node_records)
    return Obstacle(_reason_for(blocker), request, nodes, blocker, lost_nodes=tuple(lost))


def of_group(snapshot: ClusterSnapshot, group: GroupRecord) -> Obstacle:
    layouts = group_demand(group).layouts
    bundles = tuple(
        (Request(bundle.shape, (bundle.selector,)), count)
        for bundle, count in Counter(layouts[0]).items()
    )
    asked = GroupRequest(
        bundles,
        group.spec.strategy,
        group.spec.domain_label,
        fallbacks=len(layouts) - 1,
        is_repair=group.state is not GroupState.PENDING,
        is_gang=group.spec.is_command,
    )
    requests = [
        replace(group.spec.standing, shape=each.shape, selectors=each.selectors)
        for each, _ in bundles
    ]
    nodes = _verdicts(snapshot, requests) | _ruled_out_by_survivors(snapshot, group)
    blocker = _group_blocker(snapshot, group, nodes)
    lost = []
    if isinstance(blocker, NoMatchingNode | TooLarge | GroupTooLarge):
        lost = _lost_nodes_of_group(snapshot, group, requests)
    return Obstacle(_reason_for(blocker), asked, nodes, blocker, lost_nodes=tuple(lost))


def why_hopeless(
    snapshot: ClusterSnapshot, request: Request, job_policy: JobPolicy
) -> Infeasible | None:
    """`why_infeasible`, except that a group which is still being placed may yet suit its work."""
    if request.membership and not _is_wholly_placed(snapshot, request.membership.group):
        return None
    return why_infeasible(request, snapshot.nodes.values(), snapshot.quotas_of(job_policy))


def with_forecast(
    snapshot: ClusterSnapshot,
    obstacle: Obstacle,
    subject: Request | GroupRecord,
    job_policy: JobPolicy,
) -> Obstacle:
    """Adds what the autoscaler, if the cluster has one, does about an obstacle."""
    if snapshot.autoscaler.status is None or obstacle.reason in ("quota", "placement_group"):
        return obstacle
    if isinstance(subject, Request):
        demand, shape = Demand([RequestDemand(subject)]), subject.shape
    else:
        group = group_demand(subject)
        demand, shape = Demand(groups=[group]), sum_of(each.shape for each in group.layouts[0])
    expected = forecast(snapshot, demand)
    if expected is None or not (obstacle.is_hopeless and expected.has_hope):
        return dataclasses.replace(obstacle, forecast=expected)
    quotas = snapshot.quotas_of(job_policy)
    if snapshot.full_quota(shape, quotas):
        blocker = why_over_quota(shape, quotas) or Momentary.NO_QUOTA_FOR_NEW_NODES
        return dataclasses.replace(obstacle, reason="quota", blocker=blocker)
    return dataclasses.replace(obstacle, blocker=Momentary.NEEDS_NEW_NODES, forecast=expected)


def _request_blocker(
    snapshot: ClusterSnapshot,
    request: Request,
    job_policy: JobPolicy,
    nodes: dict[str, NodeVerdict],
) -> Blocker:
    if cause := why_hopeless(snapshot, request, job_policy):
        return cause
    if quotas := snapshot.quotas_of(job_policy, request):
        charge = least_charge(request.shape, snapshot.nodes.values())
        # A node with room asks for the share of its smallest card that would do.
        roomy = [snapshot.members[node] for node, each in nodes.items() if each.reason == "fits"]
        sizes = [size for node in roomy for size in node.resource_pool.total.gpu_sizes]
        charge = with_gpu_share(charge, sizes)
        if quota := _quota_in_use(snapshot, charge, quotas):
            return quota
    reasons = {verdict.reason for verdict in nodes.values()}
    if "fits" in reasons:
        return Momentary.ABOUT_TO_START
    if "silent" in reasons:
        return Momentary.NODE_IS_SILENT
    if "reserved" in reasons:
        return _reserved(snapshot, nodes)
    if "busy" not in reasons:
        return GroupNotPlaced()
    missing = {node_id: [each.detail] for node_id, each in nodes.items() if each.reason == "busy"}
    return _busy(snapshot, request, job_policy, missing)


def _group_blocker(
    snapshot: ClusterSnapshot, group: GroupRecord, nodes: dict[str, NodeVerdict]
) -> Blocker:
    spec, layouts = group.spec, group_demand(group).layouts
    members = list(snapshot.members.values())
    survivors = _survivors(snapshot, group)
    if cause := why_group_infeasible(layouts, spec.strategy, spec.domain_label, members, survivors):
        return cause
    totals = [sum_of(least_charge(each.shape, members) for each in layout) for layout in layouts]
    if group.state is GroupState.PENDING:  # A group that has lost bundles has its quota already.
        if quota := _quota_of_every_layout(snapshot, totals, snapshot.quotas_of(spec.job_policy)):
            return quota

    def fits(views: list[NodeView]) -> bool:
        return any(
            place(each, spec.strategy, views, spec.domain_label, survivors) for each in layouts
        )

    views = [as_seen_by(spec, node) for node in members]
    if fits([view for view in views if view.node_id not in snapshot.silent]):
        return Momentary.ABOUT_TO_START
    if snapshot.silent and fits(views):
        return Momentary.NODE_IS_SILENT
    if fits([without_reservation(node) for node in members]):
        return _reserved(snapshot, nodes)
    resources = [resource for resource, _ in totals[0]]
    missing = {
        node_id: resources for node_id, each in nodes.items() if each.reason in ("busy", "fits")
    }
    return _busy(snapshot, Request(totals[0], priority=spec.priority), spec.job_policy, missing)


def _survivors(snapshot: ClusterSnapshot, group: GroupRecord) -> list[NodeView]:
    """The nodes that hold the bundles which a group has not lost."""
    return [node for node in snapshot.members.values() if node.node_id in group.bundle_nodes]


def _ruled_out_by_survivors(
    snapshot: ClusterSnapshot, group: GroupRecord
) -> dict[str, NodeVerdict]:
    """The nodes that cannot take a lost bundle, whatever room they have."""
    spec, survivors = group.spec, _survivors(snapshot, group)
    verdicts = {}
    if spec.domain_label and survivors:
        domain = survivors[0].labels.get(spec.domain_label)
        for node_id, node in snapshot.members.items():
            if node.labels.get(spec.domain_label) != domain:
                verdicts[node_id] = NodeVerdict("no_matching_node", spec.domain_label)
    if spec.strategy == "STRICT_SPREAD":
        verdicts |= {node.node_id: NodeVerdict("has_bundle") for node in survivors}
    return verdicts


def _lost_nodes_of_group(
    snapshot: ClusterSnapshot, group: GroupRecord, requests: list[Request]
) -> list[LostNode]:
    """Empty unless the group could be placed, if only they took work."""
    lost = lost_but_suitable(requests, snapshot.node_records)
    if not lost:
        return []
    nodes = snapshot.members | {each.view.node_id: each.view for each in lost}
    cause = why_group_infeasible(
        group_demand(group).layouts,
        group.spec.strategy,
        group.spec.domain_label,
        nodes.values(),
        _survivors(snapshot, group),
    )
    return lost if cause is None else []


def _reason_for(blocker: Blocker) -> Reason:
    match blocker:
        case NoMatchingNode() | NoDomainLabel():
            return "no_matching_node"
        case OverQuota() | QuotaInUse():
            return "quota"
        case NoSuitableBundle() | GroupNotPlaced():
            return "placement_group"
        case Cordoned():
            return "cordoned"
        case Infeasible():
            return "too_large"
        case Reserved():
            return "reserved"
    return "busy"


def _is_wholly_placed(snapshot: ClusterSnapshot, group_id: str) -> bool:
    """Whether the nodes report all of a group's bundles, and none of those is about to move."""
    group = snapshot.groups.get(group_id)
    if group is None or group.state is not GroupState.CREATED:
        return False
    nodes = [node for node in snapshot.members.values() if node.node_id in group.bundle_nodes]
    reported = sum(len(node.bundles.get(group_id, ())) for node in nodes)
    return reported == len(group.bundle_nodes) and not any(node.is_draining for node in nodes)


def _verdicts(snapshot: ClusterSnapshot, requests: list[Request]) -> dict[str, NodeVerdict]:
    """What each node says to the request that suits it best."""
    members = snapshot.members
    allowed = {node.node_id for node in candidates_for(requests[0], members)}
    verdicts = {}
    for node_id, node in members.items():
        best = min(best_fit(request, node) for request in requests)
        if node.is_draining:
            verdicts[node_id] = NodeVerdict("draining")
        elif node.is_cordoned and requests[0].membership is None:
            verdicts[node_id] = NodeVerdict("cordoned")
        elif node_id not in allowed and best.fit < Fit.TOO_LARGE:
            verdicts[node_id] = NodeVerdict("no_matching_node", "its node affinity")
        elif node_id in snapshot.silent and best.fit is Fit.NOW:  # It did, when it last reported.
            verdicts[node_id] = NodeVerdict("silent")
        else:
            verdicts[node_id] = NodeVerdict(_NODE_REASONS[best.fit], best.detail)
    return verdicts


def _quota_in_use(
    snapshot: ClusterSnapshot, shape: Shape, quotas: list[Quota]
) -> QuotaInUse | None:
    for quota in quotas:
        used = snapshot.quota_used(quota)
        if resource := over_quota(shape, quota.limits, used):
            return QuotaInUse(
                resource=resource,
                limit=amount_in(quota.limits, resource),
                used=used[resource],
                holders=quota_holders(snapshot, quota, resource),
                account=quota.account if quota.job is None else None,
            )
    return None


def _quota_of_every_layout(
    snapshot: ClusterSnapshot, totals: list[Shape], quotas: list[Quota]
) -> OverQuota | QuotaInUse | None:
    """None unless a quota blocks each layout. One that need only wait is the one to tell of."""
    within_quota = [total for total in totals if not why_over_quota(total, quotas)]
    if not within_quota:
        return why_over_quota(totals[0], quotas)
    blockers = [_quota_in_use(snapshot, total, quotas) for total in within_quota]
    return blockers[0] if all(blockers) else None


def _reserved(snapshot: ClusterSnapshot, nodes: dict[str, NodeVerdict]) -> Reserved:
    reservations = []
    for node_id, node in snapshot.members.items():
        if nodes[node_id].reason in ("fits", "reserved"):
            pools = [
                node.resource_pool,
                *(pool for each in node.bundles.values() for pool in each.values()),
            ]
            reservations += [(node_id, pool.reservation) for pool in pools if pool.reservation]
    return Reserved(tuple(reservations))


def _busy(
    snapshot: ClusterSnapshot,
    request: Request,
    job_policy: JobPolicy,
    missing: dict[str, list[str]],
) -> Busy:
    account = job_policy.account
    rivals = [
        waiting
        for waiting in snapshot.lease_requests
        if waiting.request.priority >= request.priority
        and (waiting.request.priority > request.priority or waiting.job_policy.account != account)
        and group_of(waiting.request) == group_of(request)
        and _would_take(snapshot, waiting, missing)
    ]
    higher = [each.request.priority for each in rivals if each.request.priority > request.priority]
    equals = {
        each.job_policy.account for each in rivals if each.request.priority == request.priority
    }
    holders = holders_of(snapshot, request, missing)
    return Busy(holders, max(higher, default=None), tuple(sorted(equals)))


def _would_take(
    snapshot: ClusterSnapshot, waiting: LeaseRequestRecord, missing: dict[str, list[str]]
) -> bool:
    """Whether a waiting request could use any of the missing resources, once they are free."""
    request, job_policy = waiting.request, waiting.job_policy
    needs_them = any(
        amount_in(request.shape, resource) and can_ever_run(request, node)
        for node in candidates_for(request, snapshot.members)
        for resource in missing.get(node.node_id, ())
    )
    quotas = snapshot.quotas_of(job_policy, request)
    return needs_them and not snapshot.full_quota(request.shape, quotas)
