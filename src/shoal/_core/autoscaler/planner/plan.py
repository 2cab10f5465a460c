"""The autoscaler's plan: a pure function of the demand and the supply.

It meets every `min_workers`, then `request_resources`, and then places groups, tasks and
actors in order of priority. Where one greedy pass is known to go wrong, it builds a second plan in
another way and keeps the better one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from shoal._core.autoscaler.planner.backlog import Unplaced
from shoal._core.autoscaler.planner.builder import PlanBuilder
from shoal._core.autoscaler.planner.groups import serve_group
from shoal._core.autoscaler.planner.model import (
    Demand,
    GroupDemand,
    RequestDemand,
    ScalingPlan,
    Supply,
)
from shoal._core.autoscaler.planner.node_types import NodeTypes
from shoal._core.scheduling.bundles import Bundle
from shoal._core.scheduling.feasibility import emptied
from shoal._core.scheduling.fit import can_ever_run
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.quotas import Quota, least_charge
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import Shape, sum_of


def plan(demand: Demand, supply: Supply) -> ScalingPlan:
    launch = _missing_minimums(supply)
    supply = _after_launching(supply, launch)
    needed: set[str] = set()
    if demand.requested:  # It is met by what the nodes have in all, whether or not that is in use.
        empty_nodes = [emptied(node) for node in supply.nodes]
        for_requested = _best_plan(Demand(demand.requested), supply._replace(nodes=empty_nodes))
        launch += for_requested.launch
        needed = for_requested.needed
        supply = _after_launching(supply, for_requested.launch)
    for_work = _best_plan(demand, supply)
    return ScalingPlan(launch + for_work.launch, needed | for_work.needed, for_work.unserved)


def _missing_minimums(supply: Supply) -> Counter[str]:
    launch: Counter[str] = Counter()
    for node_type in supply.types:
        if node_type.name in supply.failing:
            continue
        present = supply.workers.get(node_type.name, 0)
        missing = node_type.min_workers - present + supply.leaving.get(node_type.name, 0)
        allowed = supply.max_workers - sum(supply.workers.values()) - launch.total()
        launch += {node_type.name: min(missing, node_type.max_workers - present, allowed)}
    return launch + _for_cluster_minimum(_after_launching(supply, launch))


def _for_cluster_minimum(supply: Supply) -> Counter[str]:
    """The cheapest nodes that bring the cluster up to its own `min_workers`."""
    launch: Counter[str] = Counter()
    missing = supply.min_workers - sum(supply.workers.values()) + sum(supply.leaving.values())
    if missing > 0:
        types = NodeTypes(supply)
        for node_type in types.all:
            if count := min(missing - launch.total(), types.left(node_type)):
                types.take(node_type, count)
                launch[node_type.name] = count
    return launch


def _after_launching(supply: Supply, launch: Counter[str]) -> Supply:
    numbered = enumerate(launch.elements(), len(supply.launching))
    planned = {f"planned {number}": type_name for number, type_name in numbered}
    return supply._replace(
        launching={**supply.launching, **planned}, workers=Counter(supply.workers) + launch
    )


def _best_plan(demand: Demand, supply: Supply) -> ScalingPlan:
    if not (demand.requests or demand.groups):
        return ScalingPlan(Counter(), set(), 0)
    best = _cheapest_plan(demand, supply)
    launching = Counter(supply.launching.values())
    if not (best.launch and launching):
        return best
    # Filled one by one, the launching nodes may hold less than the plan that launched them had
    # packed. So plan again as if they had not been launched, and count them towards the result.
    before = supply._replace(launching={}, workers=Counter(supply.workers) - launching)
    fresh = _cheapest_plan(demand, before)
    more = fresh.launch - launching
    price_of = NodeTypes(supply).price_of
    is_allowed = more.total() <= supply.max_workers - sum(supply.workers.values())
    if is_allowed and fresh.unserved <= best.unserved and price_of(more) < price_of(best.launch):
        return ScalingPlan(more, fresh.needed | set(supply.launching), fresh.unserved)
    return best


def _cheapest_plan(demand: Demand, supply: Supply) -> ScalingPlan:
    first = _build(demand, supply, NodeTypes(supply))
    plans = [first]
    has_costs = any(node_type.cost for node_type in supply.types)
    if first.unserved and first.launch and first.node_types.total_left <= 0 and has_costs:
        # Small, cheap nodes have used up `max_workers`. Larger ones may serve more.
        plans.append(_build(demand, supply, NodeTypes(supply, by_cost=False)))
    if demand.groups and len(demand.groups) + len(demand.requests) > 1 and first.launch.total() > 1:
        # Groups are planned one by one, yet larger nodes could serve several.
        plans.append(_build(demand, supply, NodeTypes(supply), expects_more=True))
    best = min(plans, key=lambda each: (each.unserved, first.node_types.price_of(each.launch)))
    return ScalingPlan(best.launch, best.needed, best.unserved)


def _build(
    demand: Demand, supply: Supply, node_types: NodeTypes, expects_more: bool = False
) -> PlanBuilder:
    types = {node_type.name: node_type for node_type in supply.types}
    launching = [
        types[type_name].view(node_name)
        for node_name, type_name in supply.launching.items()
        if type_name in types
    ]
    nodes = [*supply.nodes, *launching]
    builder = PlanBuilder(nodes, node_types)
    quotas = _QuotaLeft(demand, nodes + [each.empty_node for each in node_types.all])
    live_nodes = {node.node_id: node for node in supply.nodes}

    # Tasks and actors are packed together, except that each group comes at its own priority.
    # The highest priority is last, because the list is served from its end.
    waiting = sorted(demand.requests, key=lambda need: need.request.priority)
    unplaceable: set[GroupDemand] = set()
    for group in sorted(demand.groups, key=lambda group: -group.priority):
        ahead = []
        while waiting and waiting[-1].request.priority > group.priority:
            ahead.append(waiting.pop())
        _serve_requests(builder, ahead, quotas, live_nodes)
        layouts = [each for each in group.layouts if quotas.allows(group.quotas, _total(each))]
        if not layouts:
            continue
        allowed = group._replace(layouts=tuple(layouts))
        if allowed not in unplaceable and serve_group(builder, allowed, expects_more):
            quotas.charge(group.quotas, _total(layouts[0]), 1)
        else:
            unplaceable.add(allowed)
            builder.unserved += 1
    _serve_requests(builder, reversed(waiting), quotas, live_nodes)
    if expects_more:
        builder.shrink_new_nodes()
    return builder


def _serve_requests(
    builder: PlanBuilder,
    waiting: Iterable[RequestDemand],
    quotas: "_QuotaLeft",
    live_nodes: dict[str, NodeView],
) -> None:
    counts: Counter[Request] = Counter()
    for need in waiting:
        request = _as_seen_by_new_node(need.request, live_nodes)
        if request is not None and (copies := quotas.admit(need)):
            counts[request] += copies
    node_types = builder.node_types
    builder.serve([Unplaced(request, count, node_types) for request, count in counts.items()])


def _as_seen_by_new_node(request: Request, live_nodes: dict[str, NodeView]) -> Request | None:
    """The request without what does not affect packing, or None if no new node could take it."""
    if request.membership is not None:
        return None
    if (affinity := request.affinity) is not None:
        if not affinity.soft:
            return None
        target = live_nodes.get(affinity.node_id)
        if target is not None and not affinity.spill_when_busy and can_ever_run(request, target):
            return None
    selectors = []
    for selector in request.selectors:
        if request.preferred:
            selectors.append(selector + request.preferred)
        selectors.append(selector)
    return Request(
        request.shape,
        tuple(selectors),
        needs_cpu_node=request.needs_cpu_node,
        priority=request.priority,
    )


def _total(bundles: Iterable[Bundle]) -> Shape:
    return sum_of(bundle.shape for bundle in bundles)


class _QuotaLeft:
    """What is left of each quota. No node is launched for work beyond that."""

    def __init__(self, demand: Demand, possible_nodes: Sequence[NodeView]) -> None:
        self._left = {quota: dict(left) for quota, left in demand.quota_left.items()}
        self._possible_nodes = possible_nodes

    def allows(self, quotas: tuple[Quota, ...], shape: Shape) -> bool:
        return self._copies_allowed(quotas, shape, 1) == 1

    def admit(self, need: RequestDemand) -> int:
        """Returns how many of the copies the quota allows, and charges it for them."""
        if not need.quotas:
            return need.copies
        copies = self._copies_allowed(need.quotas, need.request.shape, need.copies)
        # Work that can run nowhere will not use the quota. The types are last, and the likeliest.
        nodes = reversed(self._possible_nodes)
        if copies and any(can_ever_run(need.request, node) for node in nodes):
            self.charge(need.quotas, need.request.shape, copies)
        return copies

    def charge(self, quotas: tuple[Quota, ...], shape: Shape, copies: int) -> None:
        for left, name, amount in self._charges(quotas, shape):
            left[name] -= amount * copies

    def _copies_allowed(self, quotas: tuple[Quota, ...], shape: Shape, wanted: int) -> int:
        for left, name, amount in self._charges(quotas, shape):
            wanted = min(wanted, max(0, left[name]) // amount)
        return wanted

    def _charges(
        self, quotas: tuple[Quota, ...], shape: Shape
    ) -> Iterator[tuple[dict[str, int], str, int]]:
        """Each limited resource of the shape and its amount, after what is left of its quota."""
        for quota in quotas:
            left = self._left.get(quota, {})
            for name, amount in least_charge(shape, self._possible_nodes):
                if name in left:
                    yield left, name, amount
