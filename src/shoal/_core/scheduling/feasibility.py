"""The one answer to "can this never run?".

Work is infeasible if it could not start even on these nodes with nothing else running. The answer
is a record of the cause, which `phrases.infeasible` puts into words. The agent's stuck-work
detector, explanations, the job queue and the listing of placement groups all ask here.

A record names the cause but not the amounts asked for, so requests that fail for the same cause get
equal records.
"""

from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from shoal._core.scheduling.bundles import Bundle, place
from shoal._core.scheduling.fit import can_ever_run
from shoal._core.scheduling.labels import Constraint, Selector, failed_constraint
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.quotas import Quota, least_charge, over_quota
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import CPU, GPU, GPU_MEMORY, STORE, UNIT, Shape, amount_in


class LabelMismatch(Struct, frozen=True):
    """Why no node satisfies one selector."""

    selector: Selector
    constraint: Constraint | None = None  # None if each one holds somewhere, but not all together.
    values: tuple[str, ...] = ()  # The values that nodes do have for the constraint's key.
    other_keys: tuple[str, ...] = ()  # If no node has that key: the keys that they do have.


class Shortfall(Struct, frozen=True):
    """A resource of which no node has enough."""

    resource: str
    largest: int  # The most that any node with matching labels has.
    other_resources: tuple[str, ...] = ()  # If no node has one of this name: those they do have.
    unknown_gpus: int = 0  # For GPU memory: how many devices of those nodes have no known size.


class LostNode(Struct, frozen=True):
    """A node that is dead or draining."""

    view: NodeView  # As if it still took work.
    name: str  # Empty unless its user gave it one.
    died_at: float | None  # None while it is draining.
    cause: str
    has_left: bool = False  # It was drained or stopped.


class Infeasible(Struct, frozen=True):
    """The cause for which some work can never run. Only its subclasses are used."""


class NoMatchingNode(Infeasible, frozen=True):
    """No node satisfies the selector, or any of its fallbacks."""

    mismatches: tuple[LabelMismatch, ...]


class TooLarge(Infeasible, frozen=True):
    """No node with matching labels is large enough."""

    shortfalls: tuple[Shortfall, ...]  # Empty if each resource suffices on some node.
    some_nodes_do_not_match: bool


class Cordoned(Infeasible, frozen=True):
    """The work could run, if it were not for cordons."""

    node_ids: tuple[str, ...]  # The cordoned nodes that it could use.


class OverQuota(Infeasible, frozen=True):
    """The work asks for more than its job's whole quota, or its account's."""

    resource: str
    limit: int
    account: str | None = None  # Set if the quota is the account's.


class NoSuitableBundle(Infeasible, frozen=True):
    """No bundle that the work's placement group has so far is large enough and on a matching node.

    It is final only once the whole group has been placed.
    """

    node_count: int  # Of the nodes that hold the group's bundles.
    mismatches: tuple[LabelMismatch, ...]


class NoDomainLabel(Infeasible, frozen=True):
    """A placement group must stay within one value of a label that no node has."""

    label: str
    other_keys: tuple[str, ...]


class GroupTooLarge(Infeasible, frozen=True):
    """Each bundle of a placement group fits some node, but not all of them together."""

    strategy: str
    bundle_count: int
    suitable_nodes: int  # Those that could take at least one bundle, by the strategy.


def why_infeasible(
    request: Request, nodes: Collection[NodeView], quotas: Sequence[Quota] = ()
) -> Infeasible | None:
    """Why a task, an actor or a submitted job can never run, or None if it can."""
    if request.membership is not None:  # Its bundle has been counted against the quota already.
        return _why_no_bundle(request, request.membership.group, nodes)
    if request.affinity is not None and not request.affinity.soft:
        nodes = [node for node in nodes if node.node_id == request.affinity.node_id]
    if any(can_ever_run(request, node) for node in nodes):
        return why_over_quota(least_charge(request.shape, nodes), quotas)
    if cordoned := cordoned_but_suitable([request], nodes):
        return Cordoned(cordoned)
    return _why_no_node(request, _accepting_work([node.uncordoned() for node in nodes]))


def why_group_infeasible(
    layouts: Sequence[Sequence[Bundle]],
    strategy: str,
    domain_label: str,
    nodes: Collection[NodeView],
    survivors: Sequence[NodeView] = (),
) -> Infeasible | None:
    """Why none of a group's layouts can ever be placed, or None if one can.

    `survivors` hold the group's other bundles. The cause is given for the first layout.
    """
    if any(node.is_cordoned for node in nodes):
        asked = (layouts, strategy, domain_label)
        if why_group_infeasible(*asked, _accepting_work(nodes), survivors) is None:
            return None
        bundles = dict.fromkeys(bundle for layout in layouts for bundle in layout)
        requests = [Request(bundle.shape, (bundle.selector,)) for bundle in bundles]
        cause = why_group_infeasible(*asked, [node.uncordoned() for node in nodes], survivors)
        return cause or Cordoned(cordoned_but_suitable(requests, nodes))
    nodes = _accepting_work(nodes)
    empty_nodes = [emptied(node) for node in nodes]
    if any(place(layout, strategy, empty_nodes, domain_label, survivors) for layout in layouts):
        return None
    requests = [Request(bundle.shape, (bundle.selector,)) for bundle in dict.fromkeys(layouts[0])]
    for request in requests:
        if cause := why_infeasible(request, nodes):
            return cause
    if domain_label and not any(domain_label in node.labels for node in nodes):
        return NoDomainLabel(domain_label, _label_keys(nodes))
    suitable = [node for node in nodes if any(can_ever_run(each, node) for each in requests)]
    if strategy == "STRICT_SPREAD":
        taken = {node.node_id for node in survivors}
        suitable = [node for node in suitable if node.node_id not in taken]
    return GroupTooLarge(strategy, len(layouts[0]), len(suitable))


def why_over_quota(shape: Shape, quotas: Sequence[Quota]) -> OverQuota | None:
    for quota in quotas:
        if resource := over_quota(shape, quota.limits, used={}):
            account = quota.account if quota.job is None else None
            return OverQuota(resource, amount_in(quota.limits, resource), account)
    return None


def emptied(node: NodeView) -> NodeView:
    """The node as it would be with nothing running on it."""
    return replace(node, resource_pool=ResourcePool.of(node.resource_pool.total))


def _accepting_work(nodes: Collection[NodeView]) -> list[NodeView]:
    return [node for node in nodes if node.takes_work]


def cordoned_but_suitable(requests: list[Request], nodes: Collection[NodeView]) -> tuple[str, ...]:
    return tuple(
        node.node_id
        for node in nodes
        if node.is_cordoned and any(can_ever_run(each, node.uncordoned()) for each in requests)
    )


def _why_no_bundle(
    request: Request, group: str, nodes: Collection[NodeView]
) -> NoSuitableBundle | None:
    bundle_nodes = [node for node in nodes if group in node.bundles]
    if not bundle_nodes or any(can_ever_run(request, node) for node in bundle_nodes):
        return None
    mismatches = [
        _label_mismatch(selector, bundle_nodes)
        for selector in request.selectors
        if not _matching([selector], bundle_nodes)
    ]
    return NoSuitableBundle(len(bundle_nodes), tuple(mismatches))


def _why_no_node(request: Request, nodes: list[NodeView]) -> Infeasible:
    matching = _matching(request.selectors, nodes)
    if nodes and not matching:
        return NoMatchingNode(tuple(_label_mismatch(each, nodes) for each in request.selectors))
    shortfalls = []
    for resource, amount in request.shape or ((CPU, UNIT),):  # Even an idle actor needs a CPU node.
        largest = max((node.resource_pool.total.amount(resource) for node in matching), default=0)
        if resource == GPU_MEMORY:
            shortfalls += _gpu_memory_shortfall(amount, matching)
        elif largest < amount:
            shortfalls.append(Shortfall(resource, largest, _resources_instead_of(resource, nodes)))
    return TooLarge(tuple(shortfalls), some_nodes_do_not_match=len(matching) < len(nodes))


def _gpu_memory_shortfall(amount: int, nodes: list[NodeView]) -> list[Shortfall]:
    """It is empty if some device is large enough, and if there is none at all."""
    totals = [node.resource_pool.total for node in nodes]
    sizes = [size for total in totals for size in total.gpu_sizes or [0] * len(total.gpus)]
    if not sizes or max(sizes) * UNIT >= amount:
        return []
    return [Shortfall(GPU_MEMORY, max(sizes) * UNIT, unknown_gpus=sizes.count(0))]


def _matching(selectors: Sequence[Selector], nodes: list[NodeView]) -> list[NodeView]:
    return [
        node
        for node in nodes
        if any(failed_constraint(selector, node.labels) is None for selector in selectors)
    ]


def _label_mismatch(selector: Selector, nodes: list[NodeView]) -> LabelMismatch:
    for constraint in selector:
        if not any(constraint.holds(node.labels) for node in nodes):
            key = constraint.key
            values = sorted({node.labels[key] for node in nodes if key in node.labels})
            other_keys = () if values else _label_keys(nodes)
            return LabelMismatch(selector, constraint, tuple(values), other_keys)
    return LabelMismatch(selector)


def _label_keys(nodes: Collection[NodeView]) -> tuple[str, ...]:
    return tuple(sorted({key for node in nodes for key in node.labels}))


def _resources_instead_of(resource: str, nodes: list[NodeView]) -> tuple[str, ...]:
    """The names that may have been meant, if this one could be a misspelling."""
    if resource in (CPU, GPU, "memory"):
        return ()
    known = {
        name
        for node in nodes
        for name, amount in node.resource_pool.total.amounts.items()
        if amount
    }
    if resource in known:
        return ()
    return tuple(sorted(name for name in known if name != STORE and not name.startswith("node:")))
