"""The autoscaler's state machine.

It works in rounds. Each takes a cluster snapshot, matches the nodes with the provider's instances,
makes a plan, launches what the plan lacks, and releases what it does not need.

A round starts when the control service or the provider reports a change. While work waits, rounds
also follow a timer, because an owner's backlog can grow without any message being sent.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial

from msgspec.structs import replace

from shoal._core.autoscaler.alarm import Alarm
from shoal._core.autoscaler.demand import demand_of, supply_of
from shoal._core.autoscaler.instance_table import InstanceTable
from shoal._core.autoscaler.instances import AsyncProvider, Instance
from shoal._core.autoscaler.label_sync import LabelSync
from shoal._core.autoscaler.planner.model import Demand, ScalingPlan
from shoal._core.autoscaler.planner.plan import plan
from shoal._core.autoscaler.polling import ProviderPoller
from shoal._core.autoscaler.scale_down import ScaleDown
from shoal._core.events.kinds import EventSource
from shoal._core.events.recorder import EventSink, discard
from shoal._core.events.reporter import EventReporter
from shoal._core.protocol.addresses import CONTROL, node_key_of
from shoal._core.protocol.machine import Clock, Outbox, Router
from shoal._core.protocol.messages import (
    AutoscalerStatus,
    DemandChanged,
    MachineEnded,
    RelabelNode,
    WatchDemand,
)
from shoal._core.protocol.questions import Questions
from shoal._core.query.collector import SnapshotCollector, waiting_owners
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling import phrases
from shoal._core.scheduling.fit import can_ever_run
from shoal._core.scheduling.labels import ACCELERATOR_TYPE, NODE_ID
from shoal._core.scheduling.node_type import MARKET_TYPE, REGION, SPOT, ZONE, Limits, NodeType
from shoal._core.scheduling.resources import GPU, UNIT

# A burst of work is planned for as a whole: launches wait for as long as the demand grows.
_BURST_CHECK_S = 0.08
_LONGEST_BURST_S = 0.4

_SHORTEST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 5.0
_PAUSE_FACTOR = 8  # The pause after a round is this many times as long as the round.
_WAITING_POLL_S = 0.5


class Autoscaler:
    """Keeps a cluster's worker nodes in step with its demand. It saves nothing."""

    def __init__(
        self,
        cluster: str,
        limits: Limits,
        provider: AsyncProvider,
        outbox: Outbox,
        clock: Clock,
        fence: Callable[[str], None],
        log_event: EventSink = discard,
    ) -> None:
        """`fence` ends the connections to a node that has left the cluster."""
        self._limits = limits
        self._provider = provider
        self._outbox = outbox
        self._clock = clock
        self._fence = fence
        self._questions = Questions(outbox)
        origin = f"autoscaler-{provider.new_suffix()}"
        events = EventReporter(EventSource.AUTOSCALER, origin, clock, self._questions, log_event)
        self._collector = SnapshotCollector(self._questions, clock, known_nodes={})
        self._next_round = Alarm(clock, self._start_round)
        self.instance_table = table = InstanceTable(
            cluster, provider, clock, events.recorder, self._plan_soon
        )
        self._poller = ProviderPoller(provider, table, clock, events.recorder)
        self._scale_down = ScaleDown(
            table, self._questions, clock, self._next_round, self._plan_soon
        )
        self._label_syncs: dict[str, LabelSync] = {}  # By node id.
        self._node_keys: set[str] = set()
        self._published: AutoscalerStatus | None = None
        self._is_in_round = False
        self._needs_another_round = False
        self._could_grow = False  # Whether some waiting request could get a new node.
        self._not_before = -math.inf
        self._burst: tuple[float, int] | None = None  # When it began, and how much was waiting.

    def join(self, router: Router) -> None:
        router.add(self, self._questions)
        self._publish_status()
        self.list_soon()

    def on_demand_changed(self, peer: str, message: DemandChanged) -> None:
        self._plan_soon()

    def on_peer_restarted(self, peer: str) -> None:
        self._published = None
        self._plan_soon()

    def launched(self, name: str, problem: str = "") -> None:
        """The provider has accepted a launch, or refused it."""
        self.instance_table.launched(name, problem)
        if problem:
            self._plan_soon()
        else:
            self.list_soon()

    def list_soon(self) -> None:
        self._poller.list_soon()

    def listed(self, instances: list[Instance] | None, problem: str = "") -> None:
        """The provider has listed its instances, or failed to."""
        if self._poller.listed(instances, problem):
            self._plan_soon()

    def types_listed(self, types: list[NodeType], max_workers: int | None = None) -> None:
        """The provider says what it has found out about its machines."""
        limits = self._limits._replace(types=types)
        if max_workers is not None:
            limits = limits._replace(max_workers=max_workers)
        if limits != self._limits:
            self._limits = limits
            self._plan_soon()

    def check(self) -> None:
        self.instance_table.check()

    def _plan_soon(self) -> None:
        self._next_round.set(max(self._clock.now(), self._not_before))

    def _start_round(self) -> None:
        self._needs_another_round = self._is_in_round
        if (
            self._poller.instances is None
        ):  # Without a listing, it might launch what it has already.
            self._publish_status()
        elif not self._is_in_round:
            self._is_in_round = True
            self._outbox[CONTROL].append(WatchDemand())
            then = partial(self._finish_round, self._clock.now())
            self._collector.collect(then, backlogs=self._owners_to_ask)

    def _owners_to_ask(self, snapshot: ClusterSnapshot) -> Collection[str] | None:
        """Counting a long backlog costs its owner time, and is of no use if no node can come."""
        status = self._status()
        launching = {each.type_name for each in status.launching}
        is_below_max = sum(status.workers.values()) < status.max_workers
        possible_nodes = [
            node_type.view()
            for node_type in status.types
            if node_type.name in launching
            or (is_below_max and status.workers.get(node_type.name, 0) < node_type.max_workers)
        ]
        requests = {waiting.request for waiting in snapshot.lease_requests}
        self._could_grow = any(
            can_ever_run(request, node) for request in requests for node in possible_nodes
        )
        return waiting_owners(snapshot) if self._could_grow else None

    def _finish_round(self, began: float, snapshot: ClusterSnapshot) -> None:
        self._is_in_round = False
        if CONTROL in snapshot.silent:
            self._plan_soon()
            return
        self._reconcile(snapshot)
        self._sync_labels(snapshot)
        demand = demand_of(snapshot)
        planned = self._plan(snapshot, demand)
        is_in_burst = self._is_in_burst(demand, planned)
        if not is_in_burst:
            for node_type in self._limits.types:
                count = planned.launch[node_type.name]
                if count and node_type.grows_gradually:
                    count = min(count, self.instance_table.room_to_double(node_type.name))
                if count:
                    self.instance_table.launch(node_type, count, _why_launch(node_type, demand))
        self._scale_down.run(self._limits, planned.needed, has_waiting_work=bool(demand.requests))
        self._publish_status()

        now = self._clock.now()
        pause_s = min(max(_SHORTEST_PAUSE_S, _PAUSE_FACTOR * (now - began)), _LONGEST_PAUSE_S)
        self._not_before = now + (_BURST_CHECK_S if is_in_burst else pause_s)
        if is_in_burst or self._needs_another_round:
            self._plan_soon()
        elif self._could_grow or demand.groups or snapshot.silent:
            self._next_round.set(now + max(pause_s, _WAITING_POLL_S))
        elif snapshot.lease_requests:  # No change is reported if one request replaces another.
            self._next_round.set(now + self._provider.idle_poll_s)

    def _reconcile(self, snapshot: ClusterSnapshot) -> None:
        node_keys = {node_key_of(address) for address in snapshot.nodes}
        for node_key in sorted(self._node_keys - node_keys):
            self._fence(node_key)
        self._node_keys = node_keys
        table = self.instance_table
        for record in snapshot.node_records:
            # Otherwise the head might take the silence of many nodes for an outage of its own.
            if record.is_alive and table.has_lost_machine(record):
                self._outbox[CONTROL].append(MachineEnded(record.view.node_id))
        count_before = len(table.workers)
        table.reconcile(snapshot.node_records)
        if len(table.workers) < count_before:  # With room to grow, the owners are worth asking.
            self._needs_another_round = True

    def _plan(self, snapshot: ClusterSnapshot, demand: Demand) -> ScalingPlan:
        supply = supply_of(snapshot, self._status())
        removable = {
            each.node.node_id for each in self.instance_table.workers.values() if each.node
        }
        # Demand is counted first on the nodes that stay anyway, so that the others can go.
        nodes = sorted(
            supply.nodes,
            key=lambda node: (
                node.node_id in removable,
                node.resource_pool.free == node.resource_pool.total,
            ),
        )
        return plan(demand, supply._replace(nodes=nodes, min_workers=self._limits.min_workers))

    def _is_in_burst(self, demand: Demand, planned: ScalingPlan) -> bool:
        """Waiting a moment also spares a launch for work that was just about to start."""
        now = self._clock.now()
        size = sum(each.copies for each in demand.requests) + len(demand.groups)
        began, earlier_size = self._burst or (now, 0)
        is_growing = bool(planned.launch) and size > earlier_size and now < began + _LONGEST_BURST_S
        self._burst = (began, size) if is_growing else None
        return is_growing

    def _sync_labels(self, snapshot: ClusterSnapshot) -> None:
        nodes = {each.info.name: each.view for each in snapshot.node_records if each.is_alive}
        earlier = self._label_syncs
        self._label_syncs = {}
        for instance in self._poller.instances or ():
            node = nodes.get(instance.name)
            if node is None or instance.labels is None:
                continue
            sync = self._label_syncs[node.node_id] = earlier.get(node.node_id) or LabelSync()
            for_instance, for_node = sync.compare(
                _without_node_id(instance.labels), _without_node_id(node.labels)
            )
            if for_instance:
                self._provider.relabel(instance.name, for_instance)
            if for_node:
                self._questions.ask(CONTROL, RelabelNode(node.node_id, for_node))

    def _status(self) -> AutoscalerStatus:
        table = self.instance_table
        return AutoscalerStatus(
            types=[self._as_observed(node_type) for node_type in self._limits.types],
            max_workers=self._limits.max_workers,
            workers=table.count_by_type(),
            leaving=table.leaving_by_type(),
            cordoned=table.cordoned_by_type(),
            launching=table.launching(),
            failures=table.failures(),
            problem=self._poller.problem,
        )

    def _as_observed(self, node_type: NodeType) -> NodeType:
        """Fills in what a type leaves to the machine, such as its zone, from its newest node."""
        workers = reversed(self.instance_table.workers.values())
        nodes = (each.node for each in workers if each.type_name == node_type.name and each.node)
        node = next(nodes, None)
        if node is None:
            return node_type
        keys = (ACCELERATOR_TYPE, ZONE, REGION, MARKET_TYPE)
        labels = {key: node.labels[key] for key in keys if key in node.labels} | node_type.labels
        if node.labels.get(MARKET_TYPE) == SPOT:  # Whatever the type says.
            labels[MARKET_TYPE] = SPOT
        resources = {
            "memory": node.resource_pool.total.amounts.get("memory", 0)
        } | node_type.resources
        gpu_sizes = node_type.gpu_sizes
        if not gpu_sizes and len(node.resource_pool.total.gpus) * UNIT == resources.get(GPU):
            gpu_sizes = node.resource_pool.total.gpu_sizes
        return replace(node_type, labels=labels, resources=resources, gpu_sizes=gpu_sizes)

    def _publish_status(self) -> None:
        status = self._status()
        if status != self._published:
            self._published = status
            self._outbox[CONTROL].append(status)


def _why_launch(node_type: NodeType, demand: Demand) -> str:
    """Leaves out the tasks, actors and jobs that a node of this type could not run."""
    node = node_type.view()
    copies: Counter[str] = Counter()
    for each in demand.requests:
        if can_ever_run(each.request, node):
            copies[phrases.request(each.request)] += each.copies
    waiting = [f"{count:,} x {asked}" for asked, count in copies.most_common()]
    if demand.groups:
        waiting.append(phrases.counted(len(demand.groups), "placement group"))
    if waiting:
        return f"Waiting for room: {'; '.join(waiting)}."
    return "No waiting work needs it, but min_workers or request_resources asks for more nodes."


def _without_node_id(labels: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in labels.items() if key != NODE_ID}
