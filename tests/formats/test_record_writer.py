"""What becomes of changed records when control.db cannot grow."""

import sqlite3

import pytest

from shoal._runtime.node.head.database import Database, read_rows
from shoal._runtime.node.head.record_writer import RecordWriter


def test_the_history_waits_for_room_on_a_full_disk_and_other_records_do_not(tmp_path):
    path, changes, now = str(tmp_path / "control.db"), {}, 0.0
    database = Database(path, survives_power_loss=False)
    writer = RecordWriter(database, changes, lambda: now)
    database._connection.execute("PRAGMA max_page_count = 10")
    changes.update({("task failure", "1"): bytes(10**6), ("actor", "small"): b"."})
    writer.commit()
    changes["actor", "large"] = bytes(10**6)
    with pytest.raises(sqlite3.OperationalError, match="full"):
        writer.commit()
    changes.clear()
    database._connection.execute("PRAGMA max_page_count = 10000")
    now += 10
    writer.commit()
    database.close()
    assert list(read_rows(path)) == [("actor", "small"), ("task failure", "1")]
