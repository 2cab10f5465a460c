"""An agent's tie to the cluster: heartbeats, and what it does when it or another node is cut off.

The agent sends the control service heartbeats, and gets heartbeats back. If those stop for long, it
ends its node, since the cluster will have declared it dead and moved its actors. It also checks on
nodes that its processes cannot reach, by probing their agents, and reports those that fail.
"""

import enum
import itertools
from collections.abc import Callable
from functools import partial

from shoal._core.agent.membership.cluster_view import ClusterView
from shoal._core.agent.workers.registry import WorkerRegistry
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.ids import short_id
from shoal._core.protocol.addresses import CONTROL, host_port_of, node_key_of
from shoal._core.protocol.machine import Clock, Outbox
from shoal._core.protocol.messages import (
    BEATS_PER_TIMEOUT,
    OUTAGE_TIMEOUTS,
    Heartbeat,
    Ping,
    Probe,
    SuspectNode,
    Versions,
    Welcome,
)
from shoal._core.protocol.messages.nodes import silent_beats_allowed
from shoal._core.protocol.probes import StartProbe
from shoal._core.protocol.questions import Questions, ask_all

# A node that hears from nobody gives up after so many node timeouts. After the first, the control
# service will have declared it dead.
_TIMEOUTS_ALONE = 3
_NEIGHBOURS_ASKED = 8


class NodeExitReason(enum.Enum):
    """Why a node ends. Each value is what people are told."""

    FENCED = "The cluster has declared this node dead."
    CUT_OFF = "The control service has not answered for too long."
    HEAD_GONE = "The cluster's head has ended."
    INCOMPATIBLE = "The head has come back with another version."
    DRAINED = "It was drained."
    STOPPED = "It was stopped."

    @property
    def is_intended(self) -> bool:
        return self in (NodeExitReason.DRAINED, NodeExitReason.STOPPED)


class Liveness:
    """Sends heartbeats, probes suspect nodes, and ends this node when it has been cut off."""

    def __init__(
        self,
        cluster: ClusterView,
        outbox: Outbox,
        clock: Clock,
        questions: Questions,
        recorder: EventRecorder,
        workers: WorkerRegistry,
        *,
        is_head: bool,
        grace_s: float | None,
        probe: StartProbe,
        end_node: Callable[[NodeExitReason], None],
    ) -> None:
        self.head_versions: Versions | None = None  # If they are not this node's.
        self._cluster = cluster
        self._outbox = outbox
        self._clock = clock
        self._questions = questions
        self._recorder = recorder
        self._workers = workers
        self._is_head = is_head
        self._grace_s = grace_s  # Of a relayed node.
        self._probe = probe
        self._end_node = end_node
        self._welcome: Welcome | None = None
        self._beats_without_control = 0
        self._beats_without_anyone = 0  # Since the control service, or most neighbours, answered.
        self._being_probed: set[str] = set()  # Node keys.
        self._refusing: set[str] = set()  # Peers that have refused since the service last spoke.

    def on_welcome(self, peer: str, message: Welcome) -> None:
        self._cluster.replace_all(message.views)
        is_first = self._welcome is None
        self._welcome = message
        message.views = []  # The message is kept, and they may be many.
        if is_first:
            self._beat()

    def on_heartbeat(self, peer: str, message: Heartbeat) -> None:
        if self._beats_without_control > BEATS_PER_TIMEOUT:
            self._record_silence(EventKind.HEAD_REACHABLE, "hears from the head again, after about")
        self._beats_without_control = 0
        self._beats_without_anyone = 0
        self.head_versions = None
        self._refusing.clear()

    def on_suspect_node(self, peer: str, message: SuspectNode) -> None:
        """A process may be silent only because it is busy, so its agent is probed instead."""
        node_key = message.node_key or (self._welcome.head_key if self._welcome else "")
        if not node_key:
            return
        agent = self._cluster.agent_at(node_key)
        if agent is None:
            self._outbox[CONTROL].append(SuspectNode(node_key))
        elif node_key not in self._being_probed and self._welcome is not None:
            self._being_probed.add(node_key)
            timeout_s = self._welcome.node_timeout_s / 2
            self._probe(agent, timeout_s, partial(self._on_probe_result, node_key))

    def on_probe(self, peer: str, message: Probe) -> None:
        """Tells the control service which of some addresses this node can connect to."""
        results: dict[str, bool] = {}

        def note(address: str, was_reached: bool) -> None:
            results[address] = was_reached
            if len(results) == len(message.addresses):
                reached = [each for each in message.addresses if results[each]]
                self._outbox[peer].append(message.answer(reached))

        for address in message.addresses:
            self._probe(address, message.timeout_s, partial(note, address))

    def on_peer_unreachable(self, peer: str, was_refused: bool) -> None:
        if peer != CONTROL:
            if was_refused:
                self._refusing.add(peer)
            self.on_suspect_node(peer, SuspectNode(node_key_of(peer)))
        elif was_refused and not (self._welcome and self._welcome.is_durable):
            self._end_node(NodeExitReason.HEAD_GONE)

    def on_peer_incompatible(self, peer: str, versions: Versions) -> None:
        """The work here could never report back, so the node ends, once the head has seen why."""
        if peer == CONTROL and self.head_versions is None:
            self.head_versions = versions
            timeout_s = self._welcome.node_timeout_s if self._welcome else 0
            self._clock.after(timeout_s / 2, self._leave_if_incompatible)

    def peer_lost(self, peer: str) -> None:
        if peer == CONTROL:
            self._end_node(NodeExitReason.FENCED)

    def _leave_if_incompatible(self) -> None:
        if self.head_versions is not None:
            self._end_node(NodeExitReason.INCOMPATIBLE)

    def _on_probe_result(self, node_key: str, was_reached: bool) -> None:
        self._being_probed.discard(node_key)
        if not was_reached:
            self._outbox[CONTROL].append(SuspectNode(node_key, is_confirmed=True))

    def _beat(self) -> None:
        welcome = self._welcome
        assert welcome is not None
        if not self._is_head and self._is_cut_off(welcome):
            self._end_node(NodeExitReason.CUT_OFF)
            return
        is_outlived = welcome.is_durable or not self._is_head  # By what the control service keeps.
        if is_outlived or len(self._cluster.nodes) > 1:
            workers = self._workers.take_unreported() if is_outlived else []
            self._outbox[CONTROL].append(Heartbeat(self._cluster.needs_loads(), workers))
        self._clock.after(welcome.node_timeout_s / BEATS_PER_TIMEOUT, self._beat)

    def _is_cut_off(self, welcome: Welcome) -> bool:
        """Counts one more heartbeat without a reply. Returns whether that is one too many."""
        self._beats_without_control += 1
        self._beats_without_anyone += 1
        if self._beats_without_control == BEATS_PER_TIMEOUT + 1:
            self._record_silence(EventKind.HEAD_UNREACHABLE, "has not heard from the head for")
        if self._grace_s is not None:
            beat_s = welcome.node_timeout_s / BEATS_PER_TIMEOUT
            return self._beats_without_control > silent_beats_allowed(self._grace_s, beat_s)
        if not welcome.is_durable:  # A head that can come back is always waited for.
            if self._beats_without_anyone > _TIMEOUTS_ALONE * BEATS_PER_TIMEOUT:
                return True
            if self._beats_without_control % BEATS_PER_TIMEOUT == 0:
                self._ask_neighbours(welcome)
        return self._beats_without_control > OUTAGE_TIMEOUTS * BEATS_PER_TIMEOUT

    def _record_silence(self, kind: EventKind, news: str) -> None:
        assert self._welcome is not None
        beat_s = self._welcome.node_timeout_s / BEATS_PER_TIMEOUT
        silent_s = (self._beats_without_control - 1) * beat_s
        node = short_id(self._cluster.here.node_id)
        self._recorder.record(kind, f"Node {node} {news} {round(silent_s, 1):g} s.")

    def _ask_neighbours(self, welcome: Welcome) -> None:
        """While most other machines still talk to this one, it is the head that is cut off."""
        here = _host_of(self._cluster.here.address)
        head = _host_of(self._cluster.agent_at(welcome.head_key) or "")
        neighbours = (
            node.address
            for node in self._cluster.nodes.values()
            if not node.is_guest and _host_of(node.address) not in (here, head)
        )
        asked = {agent: Ping() for agent in itertools.islice(neighbours, _NEIGHBOURS_ASKED)}

        def count(answers: dict[str, None], _: list[str]) -> None:
            if 2 * len(answers) >= len(asked.keys() - self._refusing):
                self._beats_without_anyone = 0

        ask_all(self._questions, self._clock, asked, welcome.node_timeout_s, count)


def _host_of(address: str) -> str:
    return host_port_of(address).rpartition(":")[0]
