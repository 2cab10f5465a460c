"""Has nodes reserve what falls free for a placement group that other work would starve.

The group is placed as if the tasks and commands in its way had ended, as early as their time limits
allow, and each node in that plan is told what to reserve. If the plan waits for a command without a
limit, other nodes may well have room sooner, so those reserve too. A node reserves for one group at
a time, so no two groups each hold a part of what the other needs.
"""

import copy
import math
from bisect import bisect_left
from collections.abc import Callable

from msgspec.structs import replace

from shoal._core.control.accounts.table import AccountTable
from shoal._core.control.nodes.states import NodeTable
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import (
    GroupRecord,
    GroupSpec,
    GroupState,
    LowestGroupPriority,
    ReserveForGroup,
)
from shoal._core.protocol.placement_groups import missing_from, with_free
from shoal._core.scheduling.bundles import place
from shoal._core.scheduling.labels import failed_constraint
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import ResourceSet, Shape, sum_of
from shoal._core.scheduling.start_estimate import keep_earlier, time_of_room

_RESERVE_AFTER_S = 1.0
_REVIEW_S = 0.2
_MOST_GROUPS = 8
_MOST_SPARE_NODES = 32
_OVER_SHARE_WAIT_S = 30.0

_Plan = dict[str, list[Shape]]  # The bundles to reserve for, by node id.


class GroupReservations:
    """Plans the reservations, and reviews them for as long as any group waits."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        nodes: NodeTable,
        accounts: AccountTable,
        starving: Callable[[], list[tuple[GroupRecord, float]]],
    ) -> None:
        """`starving` lists the groups that lack only free resources, and since when."""
        self._outbox = outbox
        self._clock = clock
        self._nodes = nodes
        self._accounts = accounts
        self._starving = starving
        self._plans: dict[str, _Plan] = {}
        self._orders: dict[str, dict[str, ReserveForGroup]] = {}  # As sent, by group and node id.
        self._lowest_told: dict[str, int] = {}  # By agent, unless it is 0.
        self.review_now = Debounce(clock, self._review)
        self.review_soon = Debounce(clock, self._review, _REVIEW_S)

    def end(self, group: str) -> None:
        self._plans.pop(group, None)
        self._send_changes(group, {})

    def _review(self) -> None:
        starving, views = self._starving(), self._nodes.current_views()
        for group in self._plans.keys() - {record.spec.group for record, _ in starving}:
            self.end(group)
        self._tell_lowest(min([0, *(record.spec.priority for record, _ in starving)]), views)
        if not starving:
            return
        self.review_soon()
        running = (usage.lowest_priority for view in views for usage in view.usage.values())
        lowest = min([0, *running, *(view.lowest_waiting for view in views)])
        unclaimed = {view.node_id: view for view in views}
        for position, (record, since) in enumerate(starving):
            spec = record.spec
            outranks = spec.priority > lowest
            is_due = outranks or spec.is_command or self._clock.now() >= since + _RESERVE_AFTER_S
            plan: _Plan = {}
            if position < _MOST_GROUPS and is_due:
                plan = self._plan_for(record, unclaimed, lowest)
            is_new = spec.group not in self._plans
            if not plan or (is_new and not outranks and self._must_yield(spec, since, plan)):
                self.end(spec.group)
                continue
            self._plans[spec.group] = plan
            orders = self._orders_for(spec, plan, unclaimed)
            self._send_changes(spec.group, orders)
            for node_id in orders:
                del unclaimed[node_id]

    def _must_yield(self, spec: GroupSpec, since: float, plan: _Plan) -> bool:
        """Whether work that waits for the planned nodes goes first, by its share or its age."""
        waited_s = self._clock.now() - since
        if not spec.is_command and waited_s > _OVER_SHARE_WAIT_S:
            return False  # Its program may hold a share that it cannot give up before it has this.
        own = spec.job_policy.account
        accounts = {own}
        for node_id in plan:
            for account, date in self._nodes.alive[node_id].view.waiting_accounts.items():
                if account == own and spec.is_command and date < self._clock.date() - waited_s:
                    return True
                if date < math.inf:
                    accounts.add(account)
        ranks = self._accounts.ranks([JobPolicy(account=account) for account in accounts])
        return ranks[JobPolicy(account=own)] > min(ranks.values())

    def _orders_for(
        self, spec: GroupSpec, plan: _Plan, views: dict[str, NodeView]
    ) -> dict[str, ReserveForGroup]:
        """What each node is to reserve, by its id."""
        starts_by = self._starts_by(spec.group, plan, views)
        parts = dict(plan)
        if starts_by is None and any(
            ending.is_unlimited_command
            for node_id, shapes in plan.items()
            for ending in views[node_id].endings_in_the_way(sum_of(shapes))
        ):
            parts |= _spare_nodes(spec, plan, views)
        order = ReserveForGroup(spec.group, spec.priority, [], spec.preemption_priority, starts_by)
        return {node_id: replace(order, shapes=shapes) for node_id, shapes in parts.items()}

    def _starts_by(self, group: str, plan: _Plan, views: dict[str, NodeView]) -> float | None:
        latest = 0.0
        for node_id, shapes in plan.items():
            view = views[node_id]
            room_at = time_of_room(shapes, view.resource_pool.free, view.endings)
            if room_at is None:
                return None
            latest = max(latest, room_at)
        sent = self._orders.get(group, {})
        promised = next((order.starts_by for order in sent.values()), None)
        return keep_earlier(
            promised if sent.keys() == plan.keys() else None, latest, self._clock.date()
        )

    def _tell_lowest(self, priority: int, views: list[NodeView]) -> None:
        """Tells agents the lowest priority of a waiting group, so that higher work competes."""
        told, self._lowest_told = self._lowest_told, {}
        for agent in (view.address for view in views):
            if told.get(agent, 0) != priority:
                self._outbox[agent].append(LowestGroupPriority(priority))
            if priority:
                self._lowest_told[agent] = priority

    def _plan_for(self, record: GroupRecord, views: dict[str, NodeView], lowest: int) -> _Plan:
        """Keeps the present plan while it can still succeed. Empty if there is none to make."""
        preemption_priority = record.spec.preemption_priority
        plan = self._plans.get(record.spec.group)
        if plan and all(
            node_id in views
            and views[node_id].takes_work
            and views[node_id].resource_pool.expected_free(preemption_priority).holds_all(shapes)
            for node_id, shapes in plan.items()
        ):
            return plan
        if not any(view.usage for view in views.values()):
            return {}
        if any(view.resource_pool.allocations for view in views.values()):
            if plan := self._place(
                record,
                views,
                lambda view: view.resource_pool.free_after_preemption(preemption_priority),
            ):
                return plan
        plan = self._place_earliest(record, views)
        if not plan and record.spec.priority > lowest:
            # An agent reserves nothing while actors are in the way, but is ready once they end.
            plan = self._place(record, views, lambda view: view.resource_pool.total)
            return plan if len(plan) == 1 else {}
        return plan

    def _place_earliest(self, record: GroupRecord, views: dict[str, NodeView]) -> _Plan:
        """Counts on tasks without a time limit to end soon, and on such commands to end last."""

        def plan_at(date: float) -> _Plan:
            def free(view: NodeView) -> ResourceSet:
                expected = view.resource_pool.expected_free(record.spec.preemption_priority).copy()
                for ending in view.endings:
                    if (ending.ends_by or math.inf) > date:
                        expected.take(ending.held, ending.devices)
                return expected

            return self._place(record, views, free)

        ends = {each.ends_by or math.inf for view in views.values() for each in view.endings}
        latest = plan_at(math.inf)
        if not latest or not ends:
            return latest
        dates = [0.0, *sorted(ends)]
        first = bisect_left(dates, True, hi=len(dates) - 1, key=lambda date: bool(plan_at(date)))
        return plan_at(dates[first]) or latest

    def _place(
        self,
        record: GroupRecord,
        views: dict[str, NodeView],
        free: Callable[[NodeView], ResourceSet],
    ) -> _Plan:
        """Places the group as if `free` gave what is free on each node."""
        spec, alive = record.spec, self._nodes.alive
        is_unplaced = record.state is GroupState.PENDING
        nodes = [with_free(view, free(view)) for view in views.values()]
        survivors = [alive[node].view for node in record.bundle_nodes if node in alive]
        layouts = range(len(spec.layouts)) if is_unplaced else [record.layout]
        for number in layouts:
            bundles = missing_from(record, number, everything=is_unplaced).bundles
            if spots := place(bundles, spec.strategy, nodes, spec.domain_label, survivors):
                plan: _Plan = {}
                for bundle, spot in zip(bundles, spots, strict=True):
                    plan.setdefault(spot.node_id, []).append(bundle.shape)
                return plan
        return {}

    def _send_changes(self, group: str, orders: dict[str, ReserveForGroup]) -> None:
        """Tells each node whose order differs from the last that it was sent."""
        old = self._orders.pop(group, {})
        for node_id in old | orders:
            if old.get(node_id) != orders.get(node_id) and node_id in self._nodes.alive:
                order = orders.get(node_id) or ReserveForGroup(group, 0, [])
                self._outbox[self._nodes.alive[node_id].view.address].append(copy.copy(order))
        if orders:
            self._orders[group] = orders


def _spare_nodes(spec: GroupSpec, plan: _Plan, views: dict[str, NodeView]) -> _Plan:
    """Other nodes that could stand in for one of the plan, each with the bundles of that one."""
    selectors = set(spec.layouts[0].selectors)
    spares: _Plan = {}
    for node_id, view in views.items():
        if node_id in plan or not view.takes_work or len(spares) == _MOST_SPARE_NODES:
            continue
        if any(failed_constraint(selector, view.labels) is None for selector in selectors):
            expected = view.resource_pool.expected_free(spec.preemption_priority)
            if shapes := next((each for each in plan.values() if expected.holds_all(each)), None):
                spares[node_id] = shapes
    return spares
