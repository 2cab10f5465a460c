"""Turns a cluster snapshot into the planner's inputs: the demand and the supply."""

from collections import Counter

from msgspec.structs import replace

from shoal._core.autoscaler.planner.model import Demand, GroupDemand, RequestDemand, Supply
from shoal._core.protocol.messages import AutoscalerStatus, GroupRecord, GroupState, TaskStage
from shoal._core.protocol.placement_groups import missing_from
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.quotas import Quota, quotas_of
from shoal._core.scheduling.request import JobPolicy, Request

_Counts = Counter[tuple[Request, JobPolicy]]


def demand_of(snapshot: ClusterSnapshot) -> Demand:
    """The snapshot must have the backlogs of the waiting owners."""
    waiting = _waiting_for_a_worker(snapshot) - _granted_but_unused(snapshot)
    being_placed = {group_id for node in snapshot.nodes.values() for group_id in node.bundles}
    groups = [
        group
        for group_id, group in snapshot.groups.items()
        if group.state is GroupState.RESCHEDULING
        or (group.state is GroupState.PENDING and group_id not in being_placed)
    ]
    policies = {each for _, each in waiting} | {group.spec.job_policy for group in groups}
    quotas = {each: quotas_of(each, snapshot.accounts) for each in policies}
    distinct = {quota for each in quotas.values() for quota in each}
    return Demand(
        requests=[
            RequestDemand(request, count, quotas[each])
            for (request, each), count in waiting.items()
        ],
        groups=[group_demand(group, quotas[group.spec.job_policy]) for group in groups],
        quota_left={quota: _quota_left(snapshot, quota) for quota in distinct},
        requested=[
            RequestDemand(Request(bundles.shape, (bundles.selector,)), bundles.copies)
            for bundles in snapshot.autoscaler.requested
        ],
    )


def group_demand(group: GroupRecord, quotas: tuple[Quota, ...] = ()) -> GroupDemand:
    """A new group may take any of its layouts. One that has lost bundles keeps the one it has."""
    spec, is_new = group.spec, group.state is GroupState.PENDING
    numbers = range(len(spec.layouts)) if is_new else [group.layout]
    return GroupDemand(
        layouts=tuple(tuple(missing_from(group, number, is_new).bundles) for number in numbers),
        strategy=spec.strategy,
        domain_label=spec.domain_label,
        survivors=tuple(dict.fromkeys(node_id for node_id in group.bundle_nodes if node_id)),
        quotas=quotas if is_new else (),  # Otherwise it has its quota already.
        priority=spec.priority,
    )


def supply_of(snapshot: ClusterSnapshot, status: AutoscalerStatus) -> Supply:
    joined = {record.info.name for record in snapshot.node_records}
    backing_off = {name for name, each in status.failures.items() if each.is_backing_off}
    not_ready = {node_type.name for node_type in status.types if node_type.not_ready}
    return Supply(
        types=status.types,
        max_workers=status.max_workers,
        # A reservation is for work that waits, and the plan has all of that work to place.
        nodes=[without_reservation(n) for n in snapshot.members.values() if n.takes_work],
        launching={
            each.name: each.type_name for each in status.launching if each.name not in joined
        },
        workers=status.workers,
        leaving=Counter(status.leaving) + Counter(status.cordoned),
        failing=frozenset(backing_off | not_ready),
    )


def without_reservation(node: NodeView) -> NodeView:
    return replace(node, resource_pool=replace(node.resource_pool, reservation=None))


def _waiting_for_a_worker(snapshot: ClusterSnapshot) -> _Counts:
    counts: _Counts = Counter()
    for task in snapshot.backlog:
        if task.request is not None and not task.needs:
            counts[task.request, snapshot.policy_of(task)] += task.count
    for actor in snapshot.actors.values():
        if actor.request is not None and not actor.worker:
            counts[actor.request, actor.job_policy] += 1
    for command in snapshot.waiting_commands:
        # A gang shows as its group, and a job that stays on the head has no use for new nodes.
        if not command.gang_size and command.request.affinity is None:
            counts[command.request, command.job_policy] += command.run_count
    return counts


def _granted_but_unused(snapshot: ClusterSnapshot) -> _Counts:
    """Leases that run nothing yet. Each is for work that its owner still reports as waiting."""
    waiting_actors = {actor.queue for actor in snapshot.actors.values() if not actor.worker}
    by_holder: Counter[tuple[str, Request, JobPolicy]] = Counter()
    for _, lease in snapshot.leases:
        if lease.request.for_actor:
            is_reported = lease.queue in waiting_actors
        elif lease.request.is_command:
            is_reported = not lease.worker
        else:
            is_reported = lease.holder in snapshot.waits
        if is_reported and (lease.held or not lease.worker):
            by_holder[lease.holder, lease.request, lease.job_policy] += 1
    for owner, report in snapshot.waits.items():
        for task in report.tasks:
            if task.request and task.stage is TaskStage.SENT and task.is_first:
                by_holder[owner, task.request, report.job_policy] -= 1
    counts: _Counts = Counter()
    for (_, request, job_policy), count in by_holder.items():
        counts[request, job_policy] += max(0, count)
    return counts


def _quota_left(snapshot: ClusterSnapshot, quota: Quota) -> dict[str, int]:
    used = snapshot.quota_used(quota)
    return {resource: limit - used[resource] for resource, limit in quota.limits}
