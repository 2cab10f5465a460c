"""Creates, lists and removes placement groups, and follows them through the loss of nodes.

`states.py` has their states, and `placer.py` finds their nodes.
"""

from collections.abc import Callable

from shoal._core.control.accounts.table import AccountTable
from shoal._core.control.groups.placer import GroupPlacer
from shoal._core.control.groups.states import Group, GroupTable
from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.quotas import QuotaManager
from shoal._core.control.records import Records
from shoal._core.events.recorder import EventRecorder
from shoal._core.ids import short_id
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    AbortBundles,
    AwaitGroup,
    CollectGarbage,
    CommitBundles,
    CreateGroup,
    EvictBundles,
    FollowGroup,
    GroupRecord,
    GroupRemoved,
    GroupState,
    LendCpus,
    ListGroups,
    Ping,
    RegisterNode,
    RemoveGroup,
    WorkMayBeStuck,
)
from shoal._core.scheduling.lending import nodes_with_commands_of
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.resources import CPU, amount_in

_NEW_FOR_S = 0.2  # By then, what was freed just before a group was made shows in the views.
_SUSPECT_AFTER_S = 0.4
_FIRST_COLLECTION_PAUSE_S = 1.0
_LONGEST_COLLECTION_PAUSE_S = 30.0


class GroupManager:
    """Handles what programs and agents ask about placement groups."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        nodes: NodeTable,
        accounts: AccountTable,
        quotas: QuotaManager,
        records: Records,
        recorder: EventRecorder,
        update_view: Callable[[NodeView], None],
        demand_changed: Callable[[], None],
    ) -> None:
        """`update_view` is given a node's fresh view. `demand_changed` tells that a group waits."""
        self.table = GroupTable(outbox, records)
        self.placer = GroupPlacer(
            self.table,
            outbox,
            clock,
            nodes,
            accounts,
            quotas,
            recorder,
            update_view,
            demand_changed,
        )
        self._outbox = outbox
        self._clock = clock
        self._nodes = nodes
        self._quotas = quotas
        self._demand_changed = demand_changed
        self._creators: set[str] = set()  # The processes whose death removes a group.
        for group_id, record in records.restore("group", GroupRecord).items():
            if record.state is GroupState.REMOVED:
                self.table.removed[group_id] = record
            else:
                self._add(record)

    def on_create_group(self, peer: str, message: CreateGroup) -> None:
        spec, table = message.spec, self.table
        is_repeat = spec.group in table.live or spec.group in table.removed
        is_name_free = (spec.namespace, spec.name) not in table.by_name
        if is_name_free and not is_repeat:
            no_nodes = [""] * len(spec.layouts[0].shapes)
            record = GroupRecord(spec, GroupState.PENDING, layout=0, bundle_nodes=no_nodes)
            table.save(self._add(record))
        self._outbox[peer].append(message.answer(is_name_free or is_repeat))

    def on_await_group(self, peer: str, message: AwaitGroup) -> None:
        if group := self.table.waiting.get(message.group):
            group.waiters.append((peer, message))
        else:
            self._outbox[peer].append(message.answer(message.group in self.table.live))

    def on_remove_group(self, peer: str, message: RemoveGroup) -> None:
        if group := self.table.live.get(message.group):
            self._remove(group)
        self._outbox[peer].append(message.answer(None))

    def on_list_groups(self, peer: str, message: ListGroups) -> None:
        table = self.table
        if message.name is not None:
            named = table.by_name.get(message.name)
            records = [named.record] if named else []
        elif message.group:
            live = table.live.get(message.group)
            record = live.record if live else table.removed.get(message.group)
            records = [record] if record else []
        else:
            records = [*table.removed.values(), *(group.record for group in table.live.values())]
            records = [each for each in records if message.with_gangs or not each.spec.is_command]
        self._outbox[peer].append(message.answer(records))

    def on_follow_group(self, peer: str, message: FollowGroup) -> None:
        if group := self.table.live.get(message.group):
            group.followers[peer] = None
        else:
            self._outbox[peer].append(GroupRemoved(message.group))

    def peer_lost(self, peer: str) -> None:
        if peer not in self._creators:
            return
        self._creators.remove(peer)
        for group in list(self.table.live.values()):
            if group.spec.creator == peer and not group.spec.detached:
                self._remove(group)

    def account_changed(self, account: str) -> None:
        """Counts the account's groups anew, since its quota may be another."""
        for group in self.table.live.values():
            if group.spec.job_policy.account != account:
                continue
            if group.state is not GroupState.PENDING:
                self._quotas.hold(group.spec, group.record.layout, group.record.bundle_nodes)
            elif group.attempt is not None:
                self.placer.abort(group)
            else:
                self._quotas.release(group.spec)
        self.placer.try_again()

    def node_died(self, node: NodeView) -> None:
        for group in self.table.live.values():
            group.followers.pop(node.address, None)
            if node.node_id in group.attempted_nodes:
                self.placer.abort(group)
            if node.node_id in group.record.bundle_nodes:
                cause = f"Node {short_id(node.node_id)} has died or left."
                self.placer.lose_bundles(group, {node.node_id}, cause)
            self._clock.after(_SUSPECT_AFTER_S, self._warn_if_waiting, group)

    def node_returned(self, registration: RegisterNode) -> None:
        """Sends again whatever an earlier incarnation may have died without sending."""
        node_id, outgoing = registration.view.node_id, self._outbox[registration.view.address]
        for group_id, held in registration.bundles.items():
            group = self.table.live.get(group_id)
            if group is None:
                outgoing.append(GroupRemoved(group_id))
            elif node_id in group.attempted_nodes:
                continue  # It is preparing them for this incarnation.
            elif node_id not in group.record.bundle_nodes:
                outgoing.append(EvictBundles(group_id))
            elif len(held) == group.record.bundle_nodes.count(node_id):
                outgoing.append(CommitBundles(group_id))
            else:  # It has prepared some more, for an attempt that was never committed.
                outgoing.append(AbortBundles(group_id))

    def _add(self, record: GroupRecord) -> Group:
        group, spec = Group(record, self._clock.now()), record.spec
        self.table.add(group)
        if not spec.detached and spec.creator not in self._creators:
            self._creators.add(spec.creator)
            self._outbox[spec.creator].append(Ping())  # Its death is noticed by a connection.
        if group.state is not GroupState.CREATED:
            self._demand_changed()
            self.placer.place_soon()
            self._clock.after(_NEW_FOR_S, self._stop_being_new, group)
        if group.state is not GroupState.PENDING:
            self._quotas.hold(spec, record.layout, record.bundle_nodes)
        return group

    def _remove(self, group: Group) -> None:
        agents = self._nodes.agents_of([*group.record.bundle_nodes, *group.attempted_nodes])
        for agent in dict.fromkeys([*agents, *group.followers]):
            self._outbox[agent].append(GroupRemoved(group.id))
        self.table.transition(group, GroupState.REMOVED)
        self.placer.reservations.end(group.id)
        self._quotas.release(group.spec)
        self.placer.place_soon()

    def _stop_being_new(self, group: Group) -> None:
        group.is_new = False
        if group.id in self.table.waiting:
            self.placer.try_again_for(group)
            self._clock.after(_SUSPECT_AFTER_S, self._warn_if_waiting, group)

    def _warn_if_waiting(self, group: Group) -> None:
        """Has the group's creator find out whether it can ever be placed."""
        if group.id in self.table.waiting:
            if not group.spec.is_command:
                self._outbox[group.spec.creator].append(WorkMayBeStuck())
            self._collect_garbage(group, _FIRST_COLLECTION_PAUSE_S)
            self._borrow_cpus(group)

    def _borrow_cpus(self, group: Group) -> None:
        """The command of the group's own job may hold what it waits for."""
        spec = group.spec
        if any(amount_in(shape, CPU) for layout in spec.layouts for shape in layout.shapes):
            for node in nodes_with_commands_of(spec.awaited_by, self._nodes.current_views()):
                self._outbox[node.address].append(LendCpus(spec.awaited_by))

    def _collect_garbage(self, group: Group, pause_s: float) -> None:
        """An actor that only garbage refers to may hold what the group waits for."""
        if group.id in self.table.waiting:
            if any(record.view.actors for record in self._nodes.alive.values()):
                self._outbox[CONTROL].append(CollectGarbage(is_work_stuck=True))
            next_pause_s = min(2 * pause_s, _LONGEST_COLLECTION_PAUSE_S)
            self._clock.after(pause_s, self._collect_garbage, group, next_pause_s)
