"""Counts how long each node has been silent, and judges whether that is its fault or the head's.

Silence is counted in the service's own ticks, not in seconds, so a service that was itself stalled
blames nobody. One silent node is overdue after the node timeout. When most fall silent together,
the likelier cause is the head's own network. That is an *outage*, and they are given longer.
"""

import enum
import math
from collections.abc import Callable

from shoal._core.protocol.messages import BEATS_PER_TIMEOUT, OUTAGE_TIMEOUTS, NodeRecord
from shoal._core.protocol.messages.nodes import silent_beats_allowed

_PROMPT_TICKS = 3  # A node that has been silent for no longer than this is healthy.
_QUIET_TICKS = BEATS_PER_TIMEOUT // 2  # A node that is silent for longer counts towards an outage.
_RECONNECT_S = 5.0  # TCP backs off, so nodes come back up to this long after the network does.


class Outage(enum.Enum):
    """Each value is how long the head waits for the silent nodes, in node timeouts."""

    PARTIAL = 6  # The head still hears another machine, or has none to hear.
    TOTAL = OUTAGE_TIMEOUTS


class _Watched:
    """How long one node has been silent, and how long it may be."""

    def __init__(self, record: NodeRecord, tick_s: float) -> None:
        self.record = record
        self.ticks = 0
        self.usual_ticks = silent_beats_allowed(record.info.grace_s, tick_s)
        self.allowed_ticks = self.usual_ticks
        self.has_ended = False  # Its machine is known to be gone.


class HeartbeatMonitor:
    """Finds the nodes whose heartbeats are overdue. `tick` is to be called every `tick_s`."""

    def __init__(self, head_id: str, timeout_s: float, has_link_to: Callable[[str], bool]) -> None:
        """`has_link_to` tells whether the head has a working interface towards an IP address."""
        self.outage: Outage | None = None
        self._has_link_to = has_link_to
        self.tick_s = timeout_s / BEATS_PER_TIMEOUT
        self._head_id = head_id
        self._head_ip = ""
        self._grace_ticks = max(BEATS_PER_TIMEOUT, math.ceil(_RECONNECT_S / self.tick_s))
        self._nodes: dict[str, _Watched] = {}  # By node key.

    def watch(self, node_key: str, record: NodeRecord) -> None:
        node = self._nodes[node_key] = _Watched(record, self.tick_s)
        if record.view.node_id == self._head_id:
            self._head_ip = record.info.ip
        else:
            node.has_ended = record.info.is_head  # An earlier head, whose state this one has.

    def forget(self, node_key: str) -> None:
        del self._nodes[node_key]

    def hear(self, node_key: str) -> None:
        node = self._nodes[node_key]
        node.ticks = 0
        node.allowed_ticks = node.usual_ticks
        node.has_ended = False

    def note_ended(self, node_key: str) -> None:
        """The silence of a node whose machine is known to be gone says nothing about the head."""
        if node := self._nodes.get(node_key):
            node.has_ended = True
            node.allowed_ticks = node.usual_ticks

    def is_prompt(self, node_key: str) -> bool:
        return node_key in self._nodes and self._nodes[node_key].ticks <= _PROMPT_TICKS

    def silent_s(self, node_key: str) -> float:
        return self._nodes[node_key].ticks * self.tick_s

    def longest_silence_s(self, node_key: str) -> float:
        """`silent_s` counts whole ticks, so it may be short by one."""
        return self.silent_s(node_key) + self.tick_s

    def allowed_s(self, node_key: str) -> float:
        return self._nodes[node_key].allowed_ticks * self.tick_s

    def is_excused(self, node_key: str) -> bool:
        """Whether the node is given longer, because it has been silent since an outage."""
        node = self._nodes[node_key]
        return node.allowed_ticks > node.usual_ticks

    def tick(self) -> list[str]:
        """Returns the keys of the overdue nodes. The head never is one: all would end with it."""
        for node in self._nodes.values():
            node.ticks += 1
        others = {
            key: node
            for key, node in self._nodes.items()
            if node.record.view.node_id != self._head_id
        }
        if not others:  # A head that is alone sends no heartbeats.
            for node_key in self._nodes:
                self.hear(node_key)
        # A relayed node comes by a way of its own, so its silence says nothing about the head.
        members = [
            node
            for node in others.values()
            if not node.has_ended and node.record.info.grace_s is None
        ]
        self.outage = self._find_outage(members)
        if self.outage is not None:
            longest = self.outage.value * BEATS_PER_TIMEOUT
            for node in _quiet(members):
                allowed = min(node.ticks + self._grace_ticks, longest)
                node.allowed_ticks = max(node.allowed_ticks, allowed)
        return [node_key for node_key, node in others.items() if node.ticks > node.allowed_ticks]

    def _find_outage(self, members: list[_Watched]) -> Outage | None:
        if not _quiet(members):
            return None
        # Nodes on the head's own machine are heard whatever its network does.
        remote = [node for node in members if node.record.info.ip != self._head_ip]
        if remote and len(_quiet(remote)) == len(remote):
            # With one node, only the head's own interface can tell which end has failed.
            if len(remote) > 1 or not self._has_link_to(remote[0].record.info.ip):
                return Outage.TOTAL
        workers = [node for node in remote if not node.record.view.is_guest]
        for group in members, remote, workers:
            if len(_quiet(group)) > max(1, len(group) / 2):
                return Outage.PARTIAL
        return None


def _quiet(nodes: list[_Watched]) -> list[_Watched]:
    return [node for node in nodes if node.ticks > _QUIET_TICKS]
