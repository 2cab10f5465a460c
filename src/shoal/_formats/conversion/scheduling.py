"""Resources, label selectors and requests, which are part of many records."""

from shoal._core.scheduling.labels import Constraint, Selector
from shoal._core.scheduling.request import JobPolicy, Membership, NodeAffinity, Request
from shoal._core.scheduling.resources import Shape
from shoal._formats import control_2


def restore_shape(stored: control_2.Resources) -> Shape:
    return tuple(sorted(stored.items()))


def store_selector(selector: Selector) -> control_2.LabelSelector:
    return [
        control_2.LabelConstraint(
            key=constraint.key,
            values=None if constraint.values is None else list(constraint.values),
            negated=constraint.negated,
        )
        for constraint in selector
    ]


def restore_selector(stored: control_2.LabelSelector) -> Selector:
    return tuple(
        Constraint(
            key=constraint.key,
            values=None if constraint.values is None else tuple(constraint.values),
            negated=constraint.negated,
        )
        for constraint in stored
    )


def store_policy(policy: JobPolicy) -> control_2.Policy:
    return control_2.Policy(
        account=policy.job,
        weight=policy.weight,
        quota=dict(policy.quota),
        account_name=policy.account,
        user=policy.user,
        parent_jobs=list(policy.parent_jobs),
    )


def restore_policy(stored: control_2.Policy) -> JobPolicy:
    return JobPolicy(
        job=stored.account,
        weight=stored.weight,
        quota=restore_shape(stored.quota),
        account=stored.account_name,
        user=stored.user,
        parent_jobs=tuple(stored.parent_jobs),
    )


def store_request(request: Request) -> control_2.Requirements:
    return control_2.Requirements(
        resources=dict(request.shape),
        label_selectors=[store_selector(selector) for selector in request.selectors],
        preferred_labels=store_selector(request.preferred),
        spread=request.spread,
        node_affinity=_store_affinity(request.affinity) if request.affinity else None,
        group_bundle=_store_bundle(request.membership) if request.membership else None,
        for_actor=request.for_actor,
        needs_cpu_node=request.needs_cpu_node,
        depth=request.depth,
        runtime_env=request.environment,
        priority=request.priority,
        preemption_grace_s=request.grace_s,
        priority_ceiling=request.priority_ceiling,
        time_limit_s=request.time_limit_s,
        is_command=request.is_command,
        awaited_by=list(request.awaited_by),
    )


def restore_request(stored: control_2.Requirements) -> Request:
    return Request(
        shape=restore_shape(stored.resources),
        selectors=tuple(restore_selector(selector) for selector in stored.label_selectors),
        preferred=restore_selector(stored.preferred_labels),
        spread=stored.spread,
        affinity=_restore_affinity(stored.node_affinity) if stored.node_affinity else None,
        membership=_restore_bundle(stored.group_bundle) if stored.group_bundle else None,
        for_actor=stored.for_actor,
        needs_cpu_node=stored.needs_cpu_node,
        depth=stored.depth,
        environment=stored.runtime_env,
        priority=stored.priority,
        grace_s=stored.preemption_grace_s,
        priority_ceiling=stored.priority_ceiling,
        time_limit_s=stored.time_limit_s,
        is_command=stored.is_command,
        awaited_by=tuple(stored.awaited_by),
    )


def _store_affinity(affinity: NodeAffinity) -> control_2.NodePreference:
    return control_2.NodePreference(
        node_id=affinity.node_id,
        soft=affinity.soft,
        spill_on_unavailable=affinity.spill_when_busy,
        fail_on_unavailable=affinity.fail_when_busy,
    )


def _restore_affinity(stored: control_2.NodePreference) -> NodeAffinity:
    return NodeAffinity(
        node_id=stored.node_id,
        soft=stored.soft,
        spill_when_busy=stored.spill_on_unavailable,
        fail_when_busy=stored.fail_on_unavailable,
    )


def _store_bundle(membership: Membership) -> control_2.GroupBundle:
    return control_2.GroupBundle(
        group_id=membership.group,
        bundle_index=membership.bundle,
        captures_children=membership.captures_children,
    )


def _restore_bundle(stored: control_2.GroupBundle) -> Membership:
    return Membership(
        group=stored.group_id,
        bundle=stored.bundle_index,
        captures_children=stored.captures_children,
    )
