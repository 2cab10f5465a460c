"""The plan: a pure function of what waits, the nodes that there are, and the types on offer.

It meets the minimum of each type, then the floor that was requested, then groups, then tasks and
actors. Where one greedy pass can go wrong, it makes a second draft and keeps the better.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from shoal.scheduling.fit import can_ever_run
from shoal.scheduling.request import NodeView, Request, Room
from shoal.scheduling.resources import Shape
from shoal.scheduling.scaling.backlog import Item
from shoal.scheduling.scaling.draft import Draft
from shoal.scheduling.scaling.groups import serve_group
from shoal.scheduling.scaling.market import Market
from shoal.scheduling.scaling.model import Demand, GroupNeed, Need, Plan, Supply


def plan(demand: Demand, supply: Supply) -> Plan:
    launch = _minimums(supply)
    supply = _after(supply, launch)
    needed: set[str] = set()
    if demand.floor:
        emptied = [replace(node, room=Room.of(node.room.total)) for node in supply.nodes]
        floor = _best(Demand(demand.floor), supply._replace(nodes=emptied))
        launch, needed, supply = launch + floor.launch, floor.needed, _after(supply, floor.launch)
    rest = _best(demand, supply)
    return Plan(launch + rest.launch, needed | rest.needed, rest.unserved)


def _minimums(supply: Supply) -> Counter[str]:
    launch: Counter[str] = Counter()
    for kind in supply.types:
        present = supply.workers.get(kind.name, 0)
        lacking = kind.min_workers - present + supply.leaving.get(kind.name, 0)
        allowed = supply.max_workers - sum(supply.workers.values()) - launch.total()
        if kind.name not in supply.failing:
            launch += {kind.name: min(lacking, kind.max_workers - present, allowed)}
    return launch


def _after(supply: Supply, launch: Counter[str]) -> Supply:
    first = len(supply.launching)
    planned = {f"planned {n}": name for n, name in enumerate(launch.elements(), first)}
    return supply._replace(
        launching={**supply.launching, **planned}, workers=Counter(supply.workers) + launch
    )


def _best(demand: Demand, supply: Supply) -> Plan:
    if not (demand.needs or demand.groups):
        return Plan(Counter(), set(), 0)
    best = _cheapest(demand, supply)
    on_their_way = Counter(supply.launching.values())
    if best.launch and on_their_way:
        # Filled one by one, they may take less than the plan that launched them had packed.
        before = supply._replace(launching={}, workers=Counter(supply.workers) - on_their_way)
        fresh = _cheapest(demand, before)
        more = fresh.launch - on_their_way
        price = Market(supply).price_of
        is_allowed = more.total() <= supply.max_workers - sum(supply.workers.values())
        if is_allowed and fresh.unserved <= best.unserved and price(more) < price(best.launch):
            return Plan(more, fresh.needed | set(supply.launching), fresh.unserved)
    return best


def _cheapest(demand: Demand, supply: Supply) -> Plan:
    drafts = [_draft(demand, supply, Market(supply), is_roomy=False)]
    first = drafts[0]
    has_costs = any(kind.cost for kind in supply.types)
    if first.unserved and first.launch and first.market.total_left <= 0 and has_costs:
        # Small cheap nodes have used up `max_workers`.
        drafts.append(_draft(demand, supply, Market(supply, by_cost=False), is_roomy=False))
    if demand.groups and len(demand.groups) + len(demand.needs) > 1 and first.launch.total() > 1:
        # Groups are planned one by one, yet larger nodes could serve several.
        drafts.append(_draft(demand, supply, Market(supply), is_roomy=True))
    price = first.market.price_of
    best = min(drafts, key=lambda draft: (draft.unserved, price(draft.launch)))
    return Plan(best.launch, best.needed, best.unserved)


def _draft(demand: Demand, supply: Supply, market: Market, is_roomy: bool) -> Draft:
    types = {kind.name: kind for kind in supply.types}
    coming = [types[kind].view(name) for name, kind in supply.launching.items() if kind in types]
    draft = Draft([*supply.nodes, *coming], market)
    quotas = _Quotas(demand, [*supply.nodes, *coming, *(offer.blank for offer in market.offers)])
    nodes = {node.node_id: node for node in supply.nodes}
    # Only a group's priority makes a band: between two groups, requests are packed together.
    needs = sorted(demand.needs, key=lambda need: need.request.priority)
    hopeless: set[GroupNeed] = set()

    def serve_while(is_due: Callable[[Need], bool]) -> None:
        counts: dict[Request, int] = {}
        while needs and is_due(needs[-1]):
            need = needs.pop()
            if (request := _movable(need.request, nodes)) and (copies := quotas.admit(need)):
                counts[request] = counts.get(request, 0) + copies
        draft.serve([Item(request, count, market) for request, count in counts.items()])

    for group in sorted(demand.groups, key=lambda group: -group.priority):
        serve_while(lambda need: need.request.priority > group.priority)  # noqa: B023
        layouts = [each for each in group.layouts if quotas.allows(group.account, _sum(each))]
        group = group._replace(layouts=tuple(layouts))
        if layouts and group not in hopeless and serve_group(draft, group, is_roomy):
            quotas.charge(group.account, _sum(layouts[0]), 1)
        elif layouts:
            hopeless.add(group)
            draft.unserved += 1
    serve_while(lambda need: True)
    if is_roomy:
        draft.shrink_new_nodes()
    return draft


def _movable(request: Request, nodes: dict[str, NodeView]) -> Request | None:
    """What matters of a request, or None if a new node would be of no use to it."""
    affinity, selectors = request.affinity, request.selectors
    if request.membership is not None or (affinity is not None and not affinity.soft):
        return None
    if affinity is not None and not affinity.spill_when_busy and affinity.node_id in nodes:
        if can_ever_run(request, nodes[affinity.node_id]):
            return None
    if request.preferred:
        selectors = tuple(s for each in selectors for s in (each + request.preferred, each))
    return Request(
        request.shape, selectors, needs_cpu_node=request.needs_cpu_node, priority=request.priority
    )


def _sum(bundles: Iterable[tuple[Shape, object]]) -> Shape:
    total: Counter[str] = Counter()
    for shape, _ in bundles:
        total.update(dict(shape))
    return tuple(total.items())


class _Quotas:
    """No node is launched for work that its job's quota would keep from running."""

    def __init__(self, demand: Demand, hosts: Sequence[NodeView]) -> None:
        self._left = {account: dict(left) for account, left in demand.allowances.items()}
        self._hosts = hosts

    def allows(self, account: str, shape: Shape) -> bool:
        return self._copies(account, shape, 1) == 1

    def admit(self, need: Need) -> int:
        if need.account not in self._left:
            return need.copies
        copies = self._copies(need.account, need.request.shape, need.copies)
        # Work that can run nowhere will not use the quota either.
        if copies and any(can_ever_run(need.request, host) for host in reversed(self._hosts)):
            self.charge(need.account, need.request.shape, copies)
        return copies

    def charge(self, account: str, shape: Shape, copies: int) -> None:
        left = self._left.get(account, {})
        for name, amount in shape:
            if name in left:
                left[name] -= amount * copies

    def _copies(self, account: str, shape: Shape, most: int) -> int:
        left = self._left.get(account, {})
        return min([most, *(max(0, left[n]) // amount for n, amount in shape if n in left)])
