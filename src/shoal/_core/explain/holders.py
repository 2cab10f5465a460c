"""Finds out who holds the resources that some work is waiting for."""

from shoal._core.explain.findings import Holder
from shoal._core.explain.subjects import identify
from shoal._core.protocol.messages import GroupRecord, GroupState, LeaseRecord
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling.quotas import Quota
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import Shape, amount_in, sum_of


def holders_of(
    snapshot: ClusterSnapshot, request: Request, missing: dict[str, list[str]]
) -> tuple[Holder, ...]:
    """`missing` has the names of the resources in question, by node id.

    Work in a placement group competes only with other work in that group.
    """

    def is_missing(shape: Shape, node_id: str) -> bool:
        return any(amount_in(shape, resource) for resource in missing.get(node_id, ()))

    leases = [
        lease
        for node, lease in snapshot.leases
        if group_of(lease.request) == group_of(request) and is_missing(lease.held, node.node_id)
    ]
    holders = _lease_holders(snapshot, leases)
    if request.membership is None:
        for group in snapshot.groups.values():
            bundles = zip(group.spec.layouts[group.layout].shapes, group.bundle_nodes, strict=False)
            held = [shape for shape, node_id in bundles if is_missing(shape, node_id)]
            if held and group.state is not GroupState.REMOVED:
                holders.append(_group_holder(group, sum_of(held)))
    return tuple(holders)


def quota_holders(snapshot: ClusterSnapshot, quota: Quota, resource: str) -> tuple[Holder, ...]:
    leases = [each.lease for each in snapshot.leases_under(quota)]
    holders = _lease_holders(snapshot, leases)
    for group in snapshot.groups.values():
        if group.state is GroupState.CREATED and quota.covers(group.spec.job_policy):
            holders.append(_group_holder(group, sum_of(group.spec.layouts[group.layout].shapes)))
    return tuple(holder for holder in holders if amount_in(holder.held, resource))


def group_of(request: Request) -> str | None:
    """The id of the placement group that the work runs in."""
    return request.membership.group if request.membership else None


def _group_holder(group: GroupRecord, held: Shape) -> Holder:
    identity = identify(group)
    return Holder(identity.kind, identity.name or identity.id, held)


def _lease_holders(snapshot: ClusterSnapshot, leases: list[LeaseRecord]) -> list[Holder]:
    running = {
        task.worker: task.name for task in snapshot.tasks.values() if task.worker and task.is_first
    }
    commands = [
        Holder("job", lease.job_policy.job, lease.held)
        for lease in leases
        if lease.request.is_command
    ]
    return commands + [
        Holder(
            kind="actor" if lease.request.for_actor else "task",
            name=lease.actor_title if lease.request.for_actor else running.get(lease.worker, ""),
            held=lease.held,
            job=lease.job_policy.job if snapshot.has_several_jobs else "",
            is_stopping=lease.is_stopping,
        )
        for lease in leases
        if not lease.request.is_command
    ]
