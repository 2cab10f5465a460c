"""The states of a placement group, and the table that is their only writer.

A group is PENDING until all its bundles have a node, and is then CREATED. If it loses some, it
keeps the others and is RESCHEDULING until those are replaced. In either waiting state it may have
an `PlacementAttempt` under way, which nobody outside the control service sees.
"""

from typing import NamedTuple

from shoal._core.control.records import Records
from shoal._core.protocol.machine import Outbox
from shoal._core.protocol.messages import AwaitGroup, GroupRecord, GroupState
from shoal._core.scheduling.bundles import BundlePlacement

_REMOVED_KEPT = 1000

TRANSITIONS = {
    GroupState.PENDING: {GroupState.CREATED, GroupState.REMOVED},
    GroupState.CREATED: {GroupState.RESCHEDULING, GroupState.REMOVED},
    # It may lose more bundles while it waits.
    GroupState.RESCHEDULING: {GroupState.RESCHEDULING, GroupState.CREATED, GroupState.REMOVED},
    GroupState.REMOVED: set(),
}


class PlacementAttempt(NamedTuple):
    """A choice of nodes for a group's missing bundles, while those nodes are preparing them."""

    layout: int
    spots: dict[int, BundlePlacement]  # By the bundle's position.
    unprepared: set[str]  # The ids of the nodes that have yet to reply.


class Group:
    """All that the control service knows of a placement group that has not been removed."""

    def __init__(self, record: GroupRecord, now: float) -> None:
        self.id = record.spec.group
        self.spec = record.spec
        self.record = record
        self.waiting_since = now
        self.attempt: PlacementAttempt | None = None
        self.attempts_made = 0  # Tells the replies to this attempt from those to earlier ones.
        self.is_new = True  # While this is set, it does not settle for a second-best placement.
        self.waiters: list[tuple[str, AwaitGroup]] = []
        self.followers: dict[str, None] = {}  # The agents that are told of its removal.

    @property
    def state(self) -> GroupState:
        return self.record.state

    @property
    def attempted_nodes(self) -> list[str]:
        """The node of each bundle in the attempt that is under way."""
        return [spot.node_id for spot in self.attempt.spots.values()] if self.attempt else []

    @property
    def demand(self) -> object:
        """A key that is equal for two groups if one fits wherever the other does."""
        spec = self.spec
        return (
            spec.strategy,
            spec.domain_label,
            spec.priority,
            spec.job_policy if spec.job_policy.quota else spec.job_policy.account,
            (spec.time_limit_s, spec.is_command, spec.awaited_by),
            tuple((tuple(layout.shapes), tuple(layout.selectors)) for layout in spec.layouts),
            tuple(self.record.bundle_nodes),
        )


class GroupTable:
    """Every placement group, indexed by id, by name and by whether it waits."""

    def __init__(self, outbox: Outbox, records: Records) -> None:
        self.live: dict[str, Group] = {}
        self.waiting: dict[str, Group] = {}  # Those that are PENDING or RESCHEDULING, in order.
        self.removed: dict[str, GroupRecord] = {}
        self.by_name: dict[tuple[str, str], Group] = {}  # By namespace and name.
        self._outbox = outbox
        self._records = records

    def add(self, group: Group) -> None:
        self.live[group.id] = group
        if group.spec.name:
            self.by_name[group.spec.namespace, group.spec.name] = group
        if group.state is not GroupState.CREATED:
            self.waiting[group.id] = group

    def save(self, group: Group) -> None:
        self._records.save("group", group.id, group.record)

    def transition(self, group: Group, state: GroupState) -> None:
        """Moves a group to another state, saves it, and answers those who wait for that."""
        assert state in TRANSITIONS[group.state], f"a group cannot go from {group.state} to {state}"
        group.record.state = state
        self.save(group)
        if state is GroupState.RESCHEDULING:
            self.waiting[group.id] = group
            return
        self.waiting.pop(group.id, None)
        for peer, question in group.waiters:
            self._outbox[peer].append(question.answer(state is GroupState.CREATED))
        group.waiters.clear()
        if state is GroupState.REMOVED:
            del self.live[group.id]
            self.by_name.pop((group.spec.namespace, group.spec.name), None)
            self.removed[group.id] = group.record
            if len(self.removed) > _REMOVED_KEPT:
                oldest = next(iter(self.removed))
                del self.removed[oldest]
                self._records.erase("group", oldest)

    def move_to_front(self, group: Group) -> None:
        """Puts a waiting group before the others of its priority."""
        self.waiting = {group.id: group, **self.waiting}

    def check(self) -> None:
        for group in self.live.values():
            is_whole = all(group.record.bundle_nodes)
            assert is_whole == (group.state is GroupState.CREATED)
            assert is_whole == (group.id not in self.waiting)
