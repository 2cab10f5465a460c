"""The control service's SQLite file.

It has one table of rows (see `shoal._formats.control_2`), each with a checksum, because SQLite
notices damage to its own structure but not to the values. A file is opened for writing only after
all of it has been read and found sound. A file of an earlier format is then migrated in one
transaction, so a crash leaves it wholly in the old format or wholly in the new.
"""

import contextlib
import fcntl
import os
import sqlite3
import zlib

from shoal._formats.control_2 import FORMAT_VERSION
from shoal._formats.control_records import Changes, Rows
from shoal._runtime.files import databases
from shoal._runtime.files.locks import FileLock, LockedError

_APPLICATION_ID = int.from_bytes(b"Shol")
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL; -- So that the file shrinks when an upload is deleted.
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE records (
    kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, checksum INTEGER NOT NULL,
    UNIQUE (kind, key)
);
COMMIT;
"""
_SAVE = """
INSERT INTO records VALUES (?, ?, ?, ?)
ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value, checksum = excluded.checksum
"""


class Database:
    """The open file, which only this process may use. `rows` are those that it held at first."""

    def __init__(self, path: str, survives_power_loss: bool) -> None:
        with contextlib.ExitStack() as cleanup:
            try:
                self._lock = FileLock(path + ".lock", fcntl.flock)
            except LockedError as holder:
                raise ValueError(f"{path} is in use by another head ({holder}).") from None
            cleanup.callback(self._lock.release)
            os.close(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600))
            cleanup.enter_context(databases.closed_to_other_programs(path))
            is_new = not os.path.getsize(path)
            version, self.rows = (FORMAT_VERSION, {}) if is_new else _read_file(path)
            self._connection = databases.connect(path)
            cleanup.callback(self._connection.close)
            if is_new:
                self._connection.executescript(_SCHEMA)
            self._connection.execute("PRAGMA journal_mode = WAL")
            if version < FORMAT_VERSION:
                self._finish_migration()
            synchronous = "FULL" if survives_power_loss else "OFF"
            self._connection.execute(f"PRAGMA synchronous = {synchronous}")
            self._cleanup = cleanup.pop_all()

    def write(self, changes: Changes) -> None:
        """Writes all of the changes, or none."""
        self._lock.check()
        with self._connection:
            for (kind, key), value in changes.items():
                self._write_row(kind, key, value)

    def close(self) -> None:
        self._cleanup.close()

    def _finish_migration(self) -> None:
        """Replaces the file's rows with `rows`, which were upgraded as they were read."""
        self._connection.execute("PRAGMA synchronous = FULL")
        with self._connection:
            self._connection.execute("BEGIN")
            for (kind, key), value in self.rows.items():
                self._write_row(kind, key, value)
            self._connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _write_row(self, kind: str, key: str, value: bytes | None) -> None:
        if value is None:
            self._connection.execute("DELETE FROM records WHERE kind = ? AND key = ?", (kind, key))
        else:
            self._connection.execute(_SAVE, (kind, key, value, _checksum(kind, key, value)))


def read_rows(path: str) -> Rows:
    """The file's rows, in the current format. It reads a copy, so a head may be using the file.

    Raises a `ValueError` that says why, if the file cannot be used.
    """
    return _read_file(path, is_locked=False)[1]


def _read_file(path: str, is_locked: bool = True) -> tuple[int, Rows]:
    """The file's format, and its rows in the current format."""
    try:
        opened = (
            contextlib.closing(databases.connect_to_read(path))
            if is_locked
            else databases.snapshot(path)
        )
        with opened as connection:
            version = _check_format(connection, path)
            rows = _read_checked_rows(connection)
        return version, _upgrade(rows) if version == 1 else rows
    except (sqlite3.DatabaseError, UnicodeError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged ({error}), and has been left as it is. Restore it from a copy, or "
            "move it away to start an empty cluster."
        ) from None


def _check_format(connection: sqlite3.Connection, path: str) -> int:
    if connection.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
        raise ValueError(f"{path} is not the state of a Shoal cluster, and has been left as it is.")
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, from a newer Shoal; this one reads up to format "
            f"{FORMAT_VERSION}. It has been left as it is. Upgrade Shoal to use it."
        )
    return int(version)


def _read_checked_rows(connection: sqlite3.Connection) -> Rows:
    (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict)
    rows = {}
    for kind, key, value, checksum in connection.execute("SELECT * FROM records ORDER BY rowid"):
        if checksum != _checksum(kind, key, value):
            raise sqlite3.DatabaseError(f"a record of kind {kind!r} does not match its checksum")
        rows[kind, key] = value
    return rows


def _upgrade(rows: Rows) -> Rows:
    from shoal._formats.control_1 import upgrade_record  # Late: it runs once in a file's life.

    try:
        return {(kind, key): upgrade_record(kind, value) for (kind, key), value in rows.items()}
    except ValueError as error:
        raise sqlite3.DatabaseError(error) from None


def _checksum(kind: str, key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(f"{kind}/{key}".encode()))
