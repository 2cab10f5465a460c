"""Keeps the control service's records as rows of control.db, in the current format."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from shoal._core.control.records import Records
from shoal._core.protocol.addresses import CONTROL
from shoal._formats.control_2 import RECORD_TYPES
from shoal._formats.conversion import accounts, actors, cluster, events, history, logs, submissions

T = TypeVar("T")

Rows = dict[tuple[str, str], bytes]
"""Encoded records by kind and key, in the order in which they were first saved."""

Changes = dict[tuple[str, str], bytes | None]
"""Rows to write. None deletes the row."""


class _Conversion(NamedTuple):
    store: Callable[[Any], Any]
    restore: Callable[[Any], Any]


_CONVERSIONS = {
    "cluster": _Conversion(cluster.store_cluster, cluster.restore_cluster),
    "node": _Conversion(cluster.store_node, cluster.restore_node),
    "job": _Conversion(cluster.store_driver, cluster.restore_driver),
    "actor": _Conversion(actors.store_actor, actors.restore_actor),
    "order": _Conversion(actors.store_placement, actors.restore_placement),
    "death": _Conversion(actors.store_death, actors.restore_death),
    "dropped actors": _Conversion(int, int),
    "dropped jobs": _Conversion(int, int),
    "history start": _Conversion(float, float),
    "task failure": _Conversion(history.store_failure, history.restore_failure),
    "task totals": _Conversion(history.store_totals, history.restore_totals),
    "task owner": _Conversion(history.store_owner, history.restore_owner),
    "worker": _Conversion(history.store_worker, history.restore_worker),
    "group": _Conversion(cluster.store_group, cluster.restore_group),
    "floor": _Conversion(cluster.store_floor, cluster.restore_floor),
    "package": _Conversion(bytes, bytes),
    "job order": _Conversion(submissions.store_submission, submissions.restore_submission),
    "job progress": _Conversion(submissions.store_progress, submissions.restore_progress),
    "job run": _Conversion(submissions.store_progress, submissions.restore_progress),
    "job supervisor": _Conversion(submissions.store_supervisor, submissions.restore_supervisor),
    "job deletion": _Conversion(submissions.store_deletion, submissions.restore_deletion),
    "job log": _Conversion(bytes, bytes),
    "log source": _Conversion(logs.store_source, logs.restore_source),
    "log chunk": _Conversion(logs.store_chunk, logs.restore_chunk),
    "log node": _Conversion(logs.store_node_logs, logs.restore_node_logs),
    "account": _Conversion(accounts.store_account, accounts.restore_account),
    "half-life": _Conversion(float, float),
    "past use": _Conversion(accounts.store_past_use, accounts.restore_past_use),
    "usage period": _Conversion(accounts.store_period, accounts.restore_period),
    "node usage": _Conversion(accounts.store_node_usage, accounts.restore_node_usage),
    "event": _Conversion(events.store_event, events.restore_event),
    "dropped events": _Conversion(events.store_dropped, events.restore_dropped),
    "head": _Conversion(events.store_head, events.restore_head),
    "key-value": _Conversion(bytes, bytes),
    "key-value write": _Conversion(int, int),
}


class DurableRecords(Records):
    """Restores from `rows`, which it empties, and collects `changes` for its caller to write."""

    def __init__(self, rows: Rows) -> None:
        self.changes: Changes = {}
        self._rows = rows
        self._erase_supervisor_actors()

    def restore(self, kind: str, record_type: type[T]) -> dict[str, T]:
        keys = [key for row_kind, key in self._rows if row_kind == kind]
        decode = msgspec.msgpack.Decoder(RECORD_TYPES[kind]).decode
        restore = _CONVERSIONS[kind].restore
        return {key: restore(decode(self._rows.pop((kind, key)))) for key in keys}

    def save(self, kind: str, key: str, value: object) -> None:
        self.changes[kind, key] = msgspec.msgpack.encode(_CONVERSIONS[kind].store(value))

    def erase(self, kind: str, key: str) -> None:
        self.changes[kind, key] = None

    def _erase_supervisor_actors(self) -> None:
        """Format 1 ran each submitted job in an actor that the control service had made."""
        decode = msgspec.msgpack.Decoder(RECORD_TYPES["actor"]).decode
        for key in [key for kind, key in self._rows if kind == "actor"]:
            if decode(self._rows["actor", key]).creator == CONTROL:
                for kind in "actor", "order":
                    self._rows.pop((kind, key), None)
                    self.erase(kind, key)
