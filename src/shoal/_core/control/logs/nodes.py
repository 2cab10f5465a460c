"""Records how much of each node's output the head has had, so that readers can be told."""

from msgspec.structs import replace

from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.records import Records
from shoal._core.protocol.addresses import node_key_from_id
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import AddLogs, NodeLogs, NodeLogState

_KIND = "log node"
_SENDING_DELAY_S = 2.0  # More than an agent holds a line back, even an unfinished one.
_SAVE_INTERVAL_S = 10.0

TRANSITIONS = {
    NodeLogState.OPEN: {NodeLogState.OPEN, NodeLogState.CLOSED, NodeLogState.LOST},
    NodeLogState.UNHEARD: {NodeLogState.OPEN, NodeLogState.CLOSED, NodeLogState.LOST},
    NodeLogState.NOT_KEPT: {NodeLogState.OPEN},
    NodeLogState.CLOSED: set(),
    NodeLogState.LOST: set(),
}


class NodeLogTable:
    """Has an entry for each node that `NodeTable` has, by node key."""

    def __init__(self, nodes: NodeTable, clock: Clock, records: Records) -> None:
        self._nodes = nodes
        self._clock = clock
        self._records = records
        self._by_key = records.restore(_KIND, NodeLogs)
        self._behind: set[str] = set()  # Those whose last batch left something unsent.
        for node_id, record in (nodes.dead | nodes.alive).items():
            not_kept = NodeLogs(NodeLogState.NOT_KEPT, ended_at=record.ended_at or clock.date())
            logs = self._by_key.setdefault(node_key_from_id(node_id), not_kept)
            if record.view.is_guest:  # It runs no worker, so nothing of it can be missing.
                logs.state = NodeLogState.CLOSED
            elif logs.state is NodeLogState.OPEN:
                logs.state = NodeLogState.UNHEARD
                logs.ended_at = clock.date()

    def incomplete(self) -> dict[str, NodeLogs]:
        whole = NodeLogState.OPEN, NodeLogState.CLOSED
        return {
            node_key: replace(logs)
            for node_key, logs in self._by_key.items()
            if logs.state not in whole or logs.forgotten_until
        }

    def node_joining(self, node_key: str) -> None:
        self._by_key.setdefault(node_key, NodeLogs(NodeLogState.OPEN, self._clock.date()))
        self._transition(node_key, NodeLogState.OPEN)

    def accept(self, node_key: str, batch: AddLogs) -> bool:
        """Whether the batch is new. After a restart of the head, it may arrive a second time."""
        logs = self._by_key.get(node_key)
        if logs is None or batch.serial <= logs.last_batch:
            return False
        logs.last_batch = batch.serial
        logs.complete_until = batch.complete_until - _SENDING_DELAY_S
        if batch.has_more:
            self._behind.add(node_key)
        else:
            self._behind.discard(node_key)
        self._save(node_key)
        return True

    def note_heartbeat(self, node_key: str) -> None:
        """A node that has sent all its batches has printed nothing else, until just now."""
        logs, until = self._by_key[node_key], self._clock.date() - _SENDING_DELAY_S
        is_up_to_date = logs.state is NodeLogState.OPEN and node_key not in self._behind
        if is_up_to_date and until > logs.complete_until + _SAVE_INTERVAL_S:
            logs.complete_until = until
            self._save(node_key)

    def close(self, node_key: str) -> None:
        if node_key in self._by_key:
            self._transition(node_key, NodeLogState.CLOSED)

    def node_died(self, node_key: str, silent_s: float) -> None:
        logs = self._by_key[node_key]
        if logs.state is NodeLogState.OPEN and node_key not in self._behind:
            # Any batch that it had sent before its last heartbeat would have arrived.
            heard_at = self._clock.date() - silent_s
            logs.complete_until = max(logs.complete_until, heard_at - _SENDING_DELAY_S)
        if logs.state is NodeLogState.OPEN:
            logs.ended_at = self._clock.date()
        self._behind.discard(node_key)
        self._transition(node_key, NodeLogState.LOST)
        known = {node_key_from_id(node_id) for node_id in self._nodes.dead}
        for forgotten in sorted(self._by_key.keys() - known - self._nodes.by_key.keys()):
            del self._by_key[forgotten]
            self._records.erase(_KIND, forgotten)

    def log_forgotten(self, node_key: str, ended_at: float) -> None:
        if logs := self._by_key.get(node_key):
            logs.forgotten_until = max(logs.forgotten_until, ended_at)
            self._save(node_key)

    def _transition(self, node_key: str, state: NodeLogState) -> None:
        """A node whose logs are closed or lost stays so, whatever else is heard of it."""
        logs = self._by_key[node_key]
        if state in TRANSITIONS[logs.state]:
            logs.state = state
            self._save(node_key)

    def _save(self, node_key: str) -> None:
        self._records.save(_KIND, node_key, self._by_key[node_key])
