"""The states of a node, and the table that is their only writer.

A node is ALIVE from its registration until it is declared DEAD, which is final: a machine that
comes back joins under a new id. A control service that has restarted finds the live nodes in its
records. They are RESTORED until each registers again, and meanwhile they count as alive, but
nothing new is placed by their stale views.
"""

import enum
from collections.abc import Iterable

from shoal._core.control.records import Records, SavedHead
from shoal._core.protocol.addresses import node_key_from_id, node_key_of
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import NodeInfo, NodeRecord
from shoal._core.scheduling.node_view import NodeView
from shoal._support.times import format_time

_DEAD_KEPT = 1000


class NodeState(enum.Enum):
    """What the control service knows of a node."""

    UNKNOWN = enum.auto()  # It has never registered, or has been dead for long.
    RESTORED = enum.auto()
    ALIVE = enum.auto()
    DEAD = enum.auto()


TRANSITIONS = {
    NodeState.UNKNOWN: {NodeState.ALIVE},
    NodeState.RESTORED: {NodeState.ALIVE, NodeState.DEAD},
    NodeState.ALIVE: {NodeState.ALIVE, NodeState.DEAD},  # A registration may arrive twice.
    NodeState.DEAD: set(),
}


class NodeTable:
    """The record of every node. Other machines read it, and only `NodeManager` changes it."""

    def __init__(
        self, head_id: str, earlier_head: SavedHead | None, clock: Clock, records: Records
    ) -> None:
        self.head_id = head_id
        self._earlier_head = earlier_head
        self.alive: dict[str, NodeRecord] = {}  # By id, oldest first, with the restored ones.
        self.by_key: dict[str, NodeRecord] = {}  # The same, by node key.
        self.restored: set[str] = set()
        self.dead: dict[str, NodeRecord] = {}
        self._clock = clock
        self._records = records
        for node_id, record in records.restore("node", NodeRecord).items():
            if record.is_alive:
                self._file(record, NodeState.RESTORED)
            else:
                self.dead[node_id] = record
        self._last_seen_earlier: set[str] = set()  # Keys of those that this head has never seen.
        if earlier_head is not None and earlier_head.node_id != head_id:
            self._last_seen_earlier = {node_key_from_id(earlier_head.node_id), *self.by_key}

    def state_of(self, node_id: str) -> NodeState:
        if node_id in self.restored:
            return NodeState.RESTORED
        if node_id in self.alive:
            return NodeState.ALIVE
        return NodeState.DEAD if node_id in self.dead else NodeState.UNKNOWN

    def is_alive(self, address: str) -> bool:
        """Whether the node of the process at this address counts as alive."""
        return node_key_of(address) in self.by_key

    def node_of(self, address: str) -> NodeRecord | None:
        """The node, alive or dead, of the process at this address."""
        node_key = node_key_of(address)
        dead = (
            each for each in reversed(self.dead.values()) if each.view.node_id.startswith(node_key)
        )
        return self.by_key.get(node_key) or next(dead, None)

    def end_time_of(self, address: str, began_at: float) -> float:
        """When a process that is now found dead has ended.

        If only an earlier head has seen its node, that is when that head was last up.
        """
        head = self._earlier_head
        if head is not None and node_key_of(address) in self._last_seen_earlier:
            return max(began_at, head.seen_at)
        return self._clock.date()

    def current_views(self) -> list[NodeView]:
        """The views that work may be placed by."""
        return [each.view for node_id, each in self.alive.items() if node_id not in self.restored]

    def agents_of(self, node_ids: Iterable[str]) -> list[str]:
        """The addresses of those of these nodes that are alive, each once."""
        records = (self.alive.get(node_id) for node_id in dict.fromkeys(node_ids))
        return [record.view.address for record in records if record is not None]

    def agent_or_any(self, agent: str) -> str:
        """This agent if it is alive. Otherwise the head's, which is sure to stay, or else any."""
        if self.is_alive(agent):
            return agent
        record = self.alive.get(self.head_id) or next(iter(self.alive.values()), None)
        return record.view.address if record else agent

    def was_cordoned(self, info: NodeInfo) -> bool:
        """Whether the last head, or the last node that was given this name, was cordoned."""
        if not info.is_head and info.name == info.ip:
            return False
        earlier = [
            record
            for record in (*self.dead.values(), *self.alive.values())
            if (record.info.is_head if info.is_head else record.info.name == info.name)
        ]
        return bool(earlier) and max(earlier, key=lambda each: each.began_at).view.is_cordoned

    def death_of(self, node_id: str) -> str:
        """Why a node is dead, or nothing if it is not known to be."""
        return self.dead[node_id].death if node_id in self.dead else ""

    def note_seen(self, node_key: str) -> None:
        """This head has heard from the node."""
        self._last_seen_earlier.discard(node_key)

    def register(self, view: NodeView, info: NodeInfo) -> NodeRecord:
        self.note_seen(node_key_of(view.address))
        earlier = self.alive.get(view.node_id)
        began_at = self._clock.date() if earlier is None else earlier.began_at
        record = NodeRecord(view, info, began_at=began_at)
        self._transition(record, NodeState.ALIVE)
        return record

    def declare_dead(self, record: NodeRecord, reason: str, has_left: bool = False) -> None:
        record.death, record.has_left = reason, has_left
        record.ended_at = self.end_time_of(record.view.address, record.began_at)
        if node_key_of(record.view.address) in self._last_seen_earlier:
            last_up = format_time(record.ended_at)
            record.death += f" It was last known to be up at {last_up}, which counts as its end."
        self._transition(record, NodeState.DEAD)
        if record.view.is_guest:  # It was only a driver's way into the cluster.
            self._forget(record.view.node_id)
        elif len(self.dead) > _DEAD_KEPT:
            self._forget(next(iter(self.dead)))

    def save(self, record: NodeRecord) -> None:
        self._records.save("node", record.view.node_id, record)

    def check(self) -> None:
        assert len(self.alive) == len(self.by_key)
        assert all(node_id in self.alive for node_id in self.restored)

    def _transition(self, record: NodeRecord, state: NodeState) -> None:
        old = self.state_of(record.view.node_id)
        assert state in TRANSITIONS[old], f"a node cannot go from {old.name} to {state.name}"
        self._file(record, state)
        self.save(record)

    def _file(self, record: NodeRecord, state: NodeState) -> None:
        """Puts a record into the indexes that its state belongs in."""
        node_id, node_key = record.view.node_id, node_key_of(record.view.address)
        if state is NodeState.DEAD:
            del self.alive[node_id], self.by_key[node_key]
            self.dead[node_id] = record
        else:
            self.alive[node_id] = self.by_key[node_key] = record
        if state is NodeState.RESTORED:
            self.restored.add(node_id)
        else:
            self.restored.discard(node_id)

    def _forget(self, node_id: str) -> None:
        del self.dead[node_id]
        self._records.erase("node", node_id)
