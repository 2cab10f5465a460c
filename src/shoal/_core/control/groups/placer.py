"""Places waiting groups on all their nodes or on none, by a two-phase commit.

Nodes are chosen from the cluster's views, and each is asked to *prepare* its bundles. If all can,
the bundles are *committed*. If one cannot, because its view was stale, the rest are *aborted*, and
nodes are chosen again with the fresh view in that node's reply.
"""

from collections.abc import Callable

from shoal._core.control.accounts.table import AccountTable
from shoal._core.control.groups.repair import groups_to_evict, is_idle
from shoal._core.control.groups.reservations import GroupReservations
from shoal._core.control.groups.states import Group, GroupTable, PlacementAttempt
from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.quotas import QuotaManager
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import (
    SMALL_CLUSTER,
    AbortBundles,
    BundlesPrepared,
    BundleTerms,
    CommitBundles,
    EvictBundles,
    GroupRecord,
    GroupSpec,
    GroupState,
    PrepareBundles,
)
from shoal._core.protocol.placement_groups import as_seen_by, missing_from
from shoal._core.scheduling import phrases
from shoal._core.scheduling.bundles import Bundle, BundlePlacement, could_do_better, place
from shoal._core.scheduling.node_view import NodeView
from shoal._support.durations import format_duration

BUSY_GRACE_S = 20.0
"""How long a damaged group with work in it may keep another from being repaired."""

_REPAIR_INTERVAL_S = 1.0


class GroupPlacer:
    """Finds nodes for the groups that wait."""

    def __init__(
        self,
        groups: GroupTable,
        outbox: Outbox,
        clock: Clock,
        nodes: NodeTable,
        accounts: AccountTable,
        quotas: QuotaManager,
        recorder: EventRecorder,
        update_view: Callable[[NodeView], None],
        demand_changed: Callable[[], None],
    ) -> None:
        self.reservations = GroupReservations(outbox, clock, nodes, accounts, self._starving)
        self.place_soon = Debounce(clock, self._place_waiting)
        self._place_later = Debounce(clock, self.place_soon, _REPAIR_INTERVAL_S)
        self._groups = groups
        self._outbox = outbox
        self._clock = clock
        self._nodes = nodes
        self._accounts = accounts
        self._quotas = quotas
        self._recorder = recorder
        self._update_view = update_view
        self._demand_changed = demand_changed
        self._unplaceable: set[object] = set()  # The demands that have failed since `try_again`.
        self._sample_start = 0
        self._next_repair_at = 0.0

    def try_again(self) -> None:
        """For when a group that did not fit may fit now."""
        self._unplaceable.clear()
        if self._groups.waiting:
            self.place_soon()

    def try_again_for(self, group: Group) -> None:
        self._unplaceable.discard(group.demand)
        self.place_soon()

    def on_bundles_prepared(self, peer: str, message: BundlesPrepared) -> None:
        if (node := self._nodes.alive.get(message.view.node_id)) is not None:
            message.view.bundles = node.view.bundles  # Only the node's own reports have them.
        self._update_view(message.view)
        group = self._groups.waiting.get(message.group)
        if group is None or group.attempt is None or group.attempts_made != message.attempt:
            return
        group.attempt.unprepared.discard(message.view.node_id)
        if not message.succeeded:
            self.abort(group)
        elif not group.attempt.unprepared:
            self._commit(group, group.attempt)

    def abort(self, group: Group) -> None:
        """Gives up the attempt that is under way."""
        for agent in self._nodes.agents_of(group.attempted_nodes):
            self._outbox[agent].append(AbortBundles(group.id))
        group.attempt = None
        if group.state is GroupState.PENDING:
            self._quotas.release(group.spec)
        self.try_again()

    def lose_bundles(self, group: Group, node_ids: set[str], cause: str) -> None:
        """Has a group wait for new places for its bundles on these nodes."""
        record = group.record
        if group.attempt is not None:  # What is being prepared would no longer make it whole.
            self.abort(group)
        if group.state is GroupState.CREATED:
            group.waiting_since = self._clock.now()
        record.bundle_nodes = ["" if node in node_ids else node for node in record.bundle_nodes]
        self._groups.transition(group, GroupState.RESCHEDULING)
        bundles = phrases.counted(len(record.bundle_nodes), "bundle")
        lack = f"lacks {record.bundle_nodes.count('')} of its {bundles}"
        self._record(EventKind.GROUP_DAMAGED, group, f"{lack}. {cause}")
        self._demand_changed()
        self.try_again()

    def _in_order(self) -> list[Group]:
        """The waiting groups: by priority, then by share, then by arrival."""
        waiting = self._groups.waiting.values()
        ranks = self._accounts.ranks({group.spec.job_policy for group in waiting})
        return sorted(
            waiting, key=lambda group: (-group.spec.priority, ranks[group.spec.job_policy])
        )

    def _starving(self) -> list[tuple[GroupRecord, float]]:
        """Of each demand, the first group that lacks only free resources, and since when."""
        first: dict[object, Group] = {}
        for group in self._in_order():
            if not self._quotas.is_refused(group.id):
                first.setdefault(group.demand, group)
        return [(group.record, group.waiting_since) for group in first.values()]

    def _place_waiting(self) -> None:
        ahead: set[object] = set()  # Groups with equal demands are placed in order.
        for group in self._in_order():
            demand = group.demand
            is_due = not (group.attempt or demand in ahead or demand in self._unplaceable)
            if is_due and not self._begin_attempt(group):
                self._unplaceable.add(demand)
            ahead.add(demand)
        self._quotas.take_back_unused()
        waiting = self._groups.waiting.values()
        if any(group.is_new and group.attempt is None for group in waiting):
            self.reservations.review_now()  # A new group's priority counts from the start.
        elif waiting:
            self.reservations.review_soon()
        self._break_stalemate()

    def _begin_attempt(self, group: Group) -> bool:
        """Returns whether there is a place for the group, and its nodes are now preparing."""
        spec, record = group.spec, group.record
        if self._nodes.restored.intersection(record.bundle_nodes):
            return False
        date = self._clock.date()
        views = [as_seen_by(spec, view, date) for view in self._nodes.current_views()]
        if group.state is GroupState.PENDING:
            return self._place_whole(group, views)
        missing = missing_from(record, record.layout, everything=False)
        survivors = [self._nodes.alive[node].view for node in record.bundle_nodes if node]
        spots = place(missing.bundles, spec.strategy, views, spec.domain_label, survivors)
        if spots:
            self._prepare(group, record.layout, dict(zip(missing.positions, spots, strict=True)))
        return bool(spots)

    def _place_whole(self, group: Group, views: list[NodeView]) -> bool:
        """Tries the layouts of a group that has never been placed, in order."""
        spec = group.spec
        for layout in range(len(spec.layouts)):
            bundles = missing_from(group.record, layout, everything=True).bundles
            spots = (
                _place_on_preferred_node(spec, bundles, views)
                or self._place_in_sample(spec, bundles, views)
                or place(bundles, spec.strategy, views, spec.domain_label)
            )
            if group.is_new and could_do_better(
                bundles, spec.strategy, views, spec.domain_label, spots
            ):
                return False
            if not spots:
                continue
            node_ids = [spot.node_id for spot in spots]
            if self._quotas.claim(spec, layout, node_ids):
                self._prepare(group, layout, dict(enumerate(spots)))
                return True
            if not self._quotas.is_beyond(spec, layout, node_ids):
                return False  # It waits for its quota, and does not fall back.
        self._quotas.release(spec)
        return False

    def _place_in_sample(
        self, spec: GroupSpec, bundles: list[Bundle], views: list[NodeView]
    ) -> list[BundlePlacement] | None:
        """Saves time in a large cluster by looking at a few nodes, different ones each time.

        It uses the strict form of the strategy, so no search of all nodes could do better.
        """
        count = SMALL_CLUSTER + 2 * len(bundles)
        if len(views) <= count:
            return None
        self._sample_start = (self._sample_start + count) % len(views)
        sample = (views[self._sample_start :] + views[:count])[:count]
        strict_strategy = "STRICT_" + spec.strategy.removeprefix("STRICT_")
        return place(bundles, strict_strategy, sample, spec.domain_label)

    def _prepare(self, group: Group, layout_number: int, spots: dict[int, BundlePlacement]) -> None:
        layout = group.spec.layouts[layout_number]
        node_ids = {spot.node_id for spot in spots.values()}
        group.attempts_made += 1
        group.attempt = PlacementAttempt(layout_number, spots, unprepared=node_ids)
        spec = group.spec
        waited_s = self._clock.now() - group.waiting_since
        terms = BundleTerms(
            spec.job_policy, spec.priority, spec.is_command, spec.time_limit_s, waited_s
        )
        messages = {
            node: PrepareBundles(group.id, group.attempts_made, terms, []) for node in node_ids
        }
        for position, (node_id, devices) in spots.items():
            shape, selector = layout.shapes[position], layout.selectors[position]
            # The next group must not count on these resources too.
            self._nodes.alive[node_id].view.resource_pool.free.take(shape, devices)
            messages[node_id].bundles.append((position, shape, devices, selector))
        for node_id in sorted(messages):
            self._outbox[self._nodes.alive[node_id].view.address].append(messages[node_id])

    def _commit(self, group: Group, attempt: PlacementAttempt) -> None:
        record = group.record
        if group.state is GroupState.PENDING:
            record.layout = attempt.layout
            record.bundle_nodes = [""] * len(attempt.spots)
        for position, spot in attempt.spots.items():
            record.bundle_nodes[position] = spot.node_id
        for agent in self._nodes.agents_of(group.attempted_nodes):
            self._outbox[agent].append(CommitBundles(group.id))
        group.attempt = None
        self.reservations.end(group.id)
        if group.state is GroupState.RESCHEDULING:
            waited = format_duration(self._clock.now() - group.waiting_since)
            self._record(EventKind.GROUP_REPAIRED, group, f"is whole again, after {waited}.")
        self._groups.transition(group, GroupState.CREATED)
        self.place_soon()

    def _break_stalemate(self) -> None:
        """If damaged groups block each other, has some give up their bundles. See `repair.py`."""
        waiting = self._groups.waiting.values()
        damaged = [group for group in waiting if group.state is GroupState.RESCHEDULING]
        if not damaged or self._nodes.restored or any(group.attempt for group in waiting):
            return
        self._place_later()
        now = self._clock.now()
        if now < self._next_repair_at:  # What was given up last time may not show as free yet.
            return
        views = {view.node_id: view for view in self._nodes.current_views()}
        evictable = [
            group.record
            for group in damaged
            if any(group.record.bundle_nodes)
            and (now > group.waiting_since + BUSY_GRACE_S or is_idle(group.record, views))
        ]
        if not evictable:
            return
        for group in damaged:
            if victims := groups_to_evict(group.record, evictable, views):
                for record in victims:
                    self._evict(self._groups.live[record.spec.group])
                self._groups.move_to_front(group)
                self._next_repair_at = now + _REPAIR_INTERVAL_S
                return

    def _evict(self, group: Group) -> None:
        for agent in self._nodes.agents_of(group.record.bundle_nodes):
            self._outbox[agent].append(EvictBundles(group.id))
        cause = "It gave up those that it had left, which kept a damaged group from being repaired."
        self.lose_bundles(group, set(group.record.bundle_nodes), cause)

    def _record(self, kind: EventKind, group: Group, news: str) -> None:
        if not group.spec.is_command:  # A gang's group is internal, and its job has events.
            text = f"Placement group {group.spec.name or group.id} {news}"
            self._recorder.record(kind, text, placement_group_id=group.id)


def _place_on_preferred_node(
    spec: GroupSpec, bundles: list[Bundle], views: list[NodeView]
) -> list[BundlePlacement] | None:
    if not spec.preferred_node:
        return None
    preferred = [view for view in views if view.node_id == spec.preferred_node]
    return place(bundles, spec.strategy, preferred, spec.domain_label)
