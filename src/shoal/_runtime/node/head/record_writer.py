"""Writes the control service's changed records to control.db.

A record that the cluster's work depends on must be written before anything is sent, and failing to
do so ends the service. The history of tasks, events and logs only tells of the past. If the disk is
full, it waits in memory until there is room, and the cluster carries on.
"""

import logging
import sqlite3
from collections.abc import Callable

from shoal._formats.control_records import Changes
from shoal._runtime.node.head.database import Database

_log = logging.getLogger("shoal")

_HISTORY_KINDS = {
    "task failure",
    "task totals",
    "task owner",
    "event",
    "dropped events",
    "head",
    "log source",
    "log chunk",
    "log node",
}
_RETRY_PAUSE_S = 5.0


class RecordWriter:
    """Empties `changes` into the database."""

    def __init__(self, database: Database, changes: Changes, now: Callable[[], float]) -> None:
        self._database = database
        self._changes = changes
        self._now = now
        self._postponed: Changes = {}
        self._retry_at = 0.0

    def commit(self) -> None:
        changes = self._changes
        if self._postponed and self._now() >= self._retry_at:
            self._write_or_postpone(self._postponed | changes)
        elif self._postponed and changes:
            self._postpone_history(changes)
        elif changes:
            self._write_or_postpone(changes)
        changes.clear()

    def _write_or_postpone(self, changes: Changes) -> None:
        try:
            self._database.write(changes)
        except sqlite3.OperationalError as error:
            if not self._postponed:
                _log.error("The history cannot be saved for now, and waits in memory: %s", error)
            self._retry_at = self._now() + _RETRY_PAUSE_S
            self._postpone_history(changes)
        else:
            self._postponed = {}

    def _postpone_history(self, changes: Changes) -> None:
        """Writes the other records."""
        others: Changes = {}
        for (kind, key), value in changes.items():
            (self._postponed if kind in _HISTORY_KINDS else others)[kind, key] = value
        if others:
            self._database.write(others)
