"""Admits nodes to the cluster, keeps their views, and declares them dead.

A node is declared dead when its agent has ended or says that it is leaving, when it is silent for
too long (`heartbeats.py`), or when it cannot work with other nodes (`reachability.py`). Only the
control service decides this, and every other process then treats the node's processes as lost.
"""

import copy
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from shoal._core.control.nodes.broadcasts import ViewBroadcaster
from shoal._core.control.nodes.heartbeats import HeartbeatMonitor
from shoal._core.control.nodes.reachability import ReachabilityChecker
from shoal._core.control.nodes.states import NodeState, NodeTable
from shoal._core.control.settings import ControlSettings
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.protocol.addresses import node_key_from_id, node_key_of
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    CordonNode,
    DrainNode,
    Heartbeat,
    ListNodes,
    MachineEnded,
    NodeInfo,
    NodeLeaving,
    NodeRecord,
    NodeViewReport,
    NodeViews,
    Ping,
    Refusal,
    RefusalReason,
    RegisterNode,
    RelabelNode,
    SuspectNode,
    Versions,
    Welcome,
    WorkerRecord,
)
from shoal._core.protocol.questions import PendingReply, Questions
from shoal._core.protocol.versions import OWN_VERSIONS
from shoal._core.scheduling import phrases
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.resources import CPU, GPU


class NodeEvents(Protocol):
    """What the rest of the control service must hear of."""

    def node_joining(self, agent: str) -> None:
        """A node is about to be welcomed, after which it may grant leases."""

    def node_died(self, node: NodeView) -> None: ...

    def heartbeat_heard(self, agent: str, workers: list[WorkerRecord]) -> None: ...

    def head_stopped(self) -> None: ...

    def node_returned(self, registration: RegisterNode) -> None:
        """A node has registered again after a restart of the service, with all that it holds."""

    def capacity_grew(self) -> None:
        """Something that did not fit anywhere may fit now."""

    def demand_changed(self) -> None:
        """The nodes have changed, or the work that waits for them has."""


class NodeManager:
    """Handles the messages about nodes."""

    def __init__(
        self,
        settings: ControlSettings,
        nodes: NodeTable,
        outbox: Outbox,
        clock: Clock,
        questions: Questions,
        fence: Callable[[str], None],
        has_link_to: Callable[[str], bool],
        recorder: EventRecorder,
        events: NodeEvents,
    ) -> None:
        self._settings = settings
        self._nodes = nodes
        self._outbox = outbox
        self._clock = clock
        self._questions = questions
        self._fence = fence
        self._recorder = recorder
        self._events = events
        self._broadcaster = ViewBroadcaster(nodes, outbox, clock)
        self.heartbeats = HeartbeatMonitor(settings.head_id, settings.node_timeout_s, has_link_to)
        self.reachability = ReachabilityChecker(
            nodes,
            settings.node_timeout_s,
            self.heartbeats,
            outbox,
            clock,
            questions,
            declare_dead=self._declare_dead,
        )
        self._incompatible: set[str] = set()  # The keys of live nodes that have other versions.
        self._is_ticking = False
        for node_id in nodes.dead:
            fence(node_key_from_id(node_id))
        for record in nodes.alive.values():
            self._watch(record)
            # A new connection tells the agent of the restart, and it registers again.
            outbox[record.view.address].append(Ping())

    def warning_about(self, node_id: str) -> str:
        """What an operator should know of a node that counts as alive, if anything."""
        node_key, heartbeats = node_key_from_id(node_id), self.heartbeats
        if node_id not in self._nodes.alive:
            return ""
        if node_key in self._incompatible:
            return (
                f"{self._mismatch_of(node_key)} It takes no work, and what runs there cannot "
                "report. Stop it, upgrade it and start it again."
            )
        if node_id == self._settings.head_id:
            return self.reachability.head_fault()
        if not heartbeats.is_excused(node_key):
            return ""
        outage = heartbeats.outage
        longest_s = outage.value * self._settings.node_timeout_s if outage else 0
        return (
            f"It has been silent for {heartbeats.silent_s(node_key):.0f} s, since the head lost "
            "most nodes at once. The head's own network may be at fault, so it is declared dead "
            f"only after {max(longest_s, heartbeats.allowed_s(node_key)):.0f} s."
        )

    def _silent_s(self, node_id: str) -> float:
        """0 while its heartbeats come in time."""
        node_key = node_key_from_id(node_id)
        return 0.0 if self.heartbeats.is_prompt(node_key) else self.heartbeats.silent_s(node_key)

    def update_view(self, view: NodeView) -> None:
        """Takes a node's new view, unless a newer one is known."""
        record = self._nodes.alive.get(view.node_id)
        if record is None or view.version < record.view.version:
            return
        old, record.view = record.view, view
        is_relabelled = old.labels != view.labels
        has_new_cordon = old.is_cordoned != view.is_cordoned
        is_lasting = is_relabelled or has_new_cordon or old.is_draining != view.is_draining
        if is_lasting:
            self._nodes.save(record)
        if is_lasting or (view.waiting and view.waiting != old.waiting):
            self._events.demand_changed()
        self._broadcaster.note_change(view.node_id, is_for_everyone=is_lasting)
        has_reservation_ended = old.resource_pool.reservation not in (
            None,
            view.resource_pool.reservation,
        )
        if (
            is_relabelled
            or has_new_cordon
            or has_reservation_ended
            or view.resource_pool.free.exceeds(old.resource_pool.free)
        ):
            self._events.capacity_grew()

    def on_register_node(self, peer: str, message: RegisterNode) -> None:
        view, settings = message.view, self._settings
        state = self._nodes.state_of(view.node_id)
        if state is NodeState.DEAD or (state is NodeState.UNKNOWN and message.is_returning):
            self._fence(node_key_of(peer))
            return
        welcome = Welcome(
            views=self._broadcaster.all_views(),
            node_timeout_s=settings.node_timeout_s,
            is_durable=settings.is_durable,
            head_key=node_key_from_id(settings.head_id),
        )
        if state is NodeState.UNKNOWN and self._nodes.was_cordoned(message.info):
            view.is_cordoned = True
            self._outbox[peer].append(CordonNode(view.node_id, is_cordoned=True))
        if state is NodeState.UNKNOWN and not (view.is_guest or message.info.is_head):
            self._record_joining(view, message.info)
        self._events.node_joining(peer)
        self._outbox[peer].append(welcome)
        self._broadcaster.add_node(view)
        self._watch(self._nodes.register(view, message.info))
        self._events.demand_changed()
        # What the node holds already is put right before anything new is sent to it.
        if state is not NodeState.UNKNOWN:
            self._events.node_returned(message)
        self._events.capacity_grew()

    def on_node_view_report(self, peer: str, message: NodeViewReport) -> None:
        self.update_view(message.view)

    def on_heartbeat(self, peer: str, message: Heartbeat) -> None:
        if self._nodes.is_alive(peer):
            self.heartbeats.hear(node_key_of(peer))
            self._outbox[peer].append(Heartbeat())
            self._broadcaster.set_following(peer, message.follows_load)
            self._events.heartbeat_heard(peer, message.workers)

    def on_suspect_node(self, peer: str, message: SuspectNode) -> None:
        if message.node_key not in self._nodes.by_key:
            self._outbox[peer].append(NodeViews([], dead=[message.node_key]))
        elif message.is_confirmed:
            self.reachability.report(node_key_of(peer), message.node_key)

    def on_machine_ended(self, peer: str, message: MachineEnded) -> None:
        self.heartbeats.note_ended(node_key_from_id(message.node_id))

    def on_node_leaving(self, peer: str, message: NodeLeaving) -> None:
        self._nodes.note_seen(node_key_of(peer))
        self._declare_dead(node_key_of(peer), message.reason, message.is_intended)

    def on_list_nodes(self, peer: str, message: ListNodes) -> None:
        alive = [
            replace(record, warning=self.warning_about(node_id), silent_s=self._silent_s(node_id))
            for node_id, record in self._nodes.alive.items()
        ]
        self._outbox[peer].append(message.answer([*alive, *self._nodes.dead.values()]))

    def on_relabel_node(self, peer: str, message: RelabelNode) -> None:
        self._forward(peer, message)

    def on_cordon_node(self, peer: str, message: CordonNode) -> None:
        self._forward(peer, message)

    def on_drain_node(self, peer: str, message: DrainNode) -> None:
        if message.node_id == self._settings.head_id:
            text = "The head cannot be drained: the cluster would end with it."
            self._outbox[peer].append(message.answer(Refusal(RefusalReason.NODE_IS_HEAD, text)))
        else:
            self._forward(peer, message)

    def peer_lost(self, peer: str) -> None:
        if self._node_of_agent(peer) is not None:
            self._declare_dead(node_key_of(peer), "Its agent's process has ended.")

    def on_peer_incompatible(self, peer: str, versions: Versions) -> None:
        """A node from before an upgrade of the head. It counts as alive while its work may run."""
        node_key, record = node_key_of(peer), self._node_of_agent(peer)
        if record is None:
            return
        self._nodes.note_seen(node_key)
        self.heartbeats.hear(node_key)
        if node_key in self._incompatible:
            return
        self._incompatible.add(node_key)
        known = record.info.versions
        if known is None or replace(known, shoal="") != versions:
            record.info.versions = versions
        self.update_view(replace(record.view, is_draining=True, version=record.view.version + 1))
        text = f"{_title(record.view, record.info)} takes no work. {self._mismatch_of(node_key)}"
        self._recorder.record(EventKind.NODE_INCOMPATIBLE, text, node_id=record.view.node_id)

    def _node_of_agent(self, peer: str) -> NodeRecord | None:
        """None if the peer is not the agent of a live node."""
        record = self._nodes.by_key.get(node_key_of(peer))
        return record if record is not None and record.view.address == peer else None

    def _mismatch_of(self, node_key: str) -> str:
        theirs = self._nodes.by_key[node_key].info.versions
        return f"Version mismatch: it has {theirs}; the head has {OWN_VERSIONS}."

    def _forward(self, asker: str, question: RelabelNode | CordonNode | DrainNode) -> None:
        """Puts a question to the agent that it is about, and passes the reply back."""
        text = f"The cluster has no live node with the id {question.node_id!r}. See nodes()."
        no_such_node = Refusal(RefusalReason.NO_SUCH_NODE, text)

        def answer(reply: Refusal | None) -> None:
            self._broadcaster.send_now()  # The asker's next work must be placed by the new view.
            self._outbox[asker].append(question.answer(reply))

        def hear(pending: PendingReply[Refusal | None]) -> None:
            answer(pending.reply if pending.answered else no_such_node)

        if record := self._nodes.alive.get(question.node_id):
            self._questions.ask(record.view.address, copy.copy(question), hear)
        else:
            answer(no_such_node)

    def _watch(self, record: NodeRecord) -> None:
        self.heartbeats.watch(node_key_of(record.view.address), record)
        # A head that is alone needs no timer.
        if not self._is_ticking and record.view.node_id != self._settings.head_id:
            self._is_ticking = True
            self._clock.after(self.heartbeats.tick_s, self._tick)

    def _tick(self) -> None:
        heartbeats = self.heartbeats
        self._clock.after(heartbeats.tick_s, self._tick)
        for node_key in heartbeats.tick():
            cause = "frozen, or cut off"
            if heartbeats.is_excused(node_key):
                cause = "the head lost most nodes at once, and this one did not come back"
            reason = f"It sent no heartbeat for {heartbeats.allowed_s(node_key):g} s: {cause}."
            self._declare_dead(node_key, reason)
        self.reachability.tick()

    def _declare_dead(self, node_key: str, reason: str, is_intended: bool = False) -> None:
        record = self._nodes.by_key.get(node_key)
        if record is None:
            return
        if node_key in self._incompatible:
            self._incompatible.remove(node_key)
            reason = f"{self._mismatch_of(node_key)} {reason}"
        self._nodes.declare_dead(record, reason, has_left=is_intended)
        self._record_end(record)
        self._fence(node_key)
        # Agents hear of the death first, so that they pass none of the restarted work on to it.
        self._broadcaster.remove_node(record.view)
        self._events.node_died(record.view)
        self.heartbeats.forget(node_key)

    def _record_joining(self, view: NodeView, info: NodeInfo) -> None:
        totals = view.resource_pool.total.amounts
        shape = tuple((name, totals[name]) for name in (CPU, GPU) if totals.get(name))
        amounts = f", with {phrases.amounts(shape)}" if shape else ""
        text = f"{_title(view, info)} has joined{amounts}."
        self._recorder.record(EventKind.NODE_JOINED, text, node_id=view.node_id)

    def _record_end(self, record: NodeRecord) -> None:
        node_id, title = record.view.node_id, _title(record.view, record.info)
        if not record.has_left:
            text = f"{title} has died. {record.death}"
            if jobs := sorted(record.view.usage):
                noun = "job" if len(jobs) == 1 else "jobs"
                text += f" At its last report it ran work of {noun} {phrases.listing(jobs)}."
            self._recorder.record(EventKind.NODE_DIED, text, node_id=node_id)
        elif node_id == self._settings.head_id:
            self._events.head_stopped()
        elif not record.view.is_guest:
            text = f"{title} has left. {record.death}"
            self._recorder.record(EventKind.NODE_LEFT, text, node_id=node_id)


def _title(view: NodeView, info: NodeInfo) -> str:
    """For example "Node 1a2b3c4d (gpu-1, 10.0.0.7)"."""
    role = "the head" if info.is_head else "a remote driver's" if view.is_guest else ""
    facts = dict.fromkeys(filter(None, [role, info.name, info.ip]))
    return f"Node {node_key_from_id(view.node_id)} ({', '.join(facts)})"
