"""The records of control.db: nothing is lost in converting them, or in migrating a file."""

import contextlib
import enum
import itertools
import shutil
import sqlite3
import subprocess
import sys
import types
import typing
from pathlib import Path

import msgspec
import pytest

from shoal._formats import control_2, control_records
from shoal._formats.control_records import DurableRecords
from shoal._runtime.node.head import database
from shoal._runtime.node.head.database import Database, read_rows

HERE = Path(__file__).parent
# These were added to format 2 after its golden file was made.
LATER_KINDS = {
    "worker",
    "job run",
    "job supervisor",
    "job deletion",
    "node usage",
    "log source",
    "log chunk",
    "log node",
    "account",
    "half-life",
    "past use",
    "usage period",
    "event",
    "dropped events",
    "head",
    "dropped actors",
    "dropped jobs",
    "history start",
    "task failure",
    "task totals",
    "task owner",
}


def _example(wanted, numbers):
    """A value of the type in which every field has a value of its own, and none its default."""
    wanted = getattr(wanted, "__supertype__", wanted)
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if origin in (types.UnionType, typing.Union):
        return _example([each for each in arguments if each is not types.NoneType][-1], numbers)
    if origin is dict:
        return {_example(arguments[0], numbers): _example(arguments[1], numbers)}
    if origin in (list, tuple):
        return origin(_example(each, numbers) for each in arguments if each is not ...)
    if origin is typing.Literal:
        return arguments[-1]
    if issubclass(wanted, msgspec.Struct):
        fields = msgspec.structs.fields(wanted)
        return wanted(**{field.name: _example(field.type, numbers) for field in fields})
    if issubclass(wanted, enum.Enum):
        return list(wanted)[-1]
    number = next(numbers)
    return {bool: True, int: number, float: number + 0.5, str: f"{number}", bytes: b"%d" % number}[
        wanted
    ]


def _differences(before, after, path=""):
    if isinstance(before, msgspec.Struct) and type(after) is type(before):
        for name in before.__struct_fields__:
            yield from _differences(getattr(before, name), getattr(after, name), f"{path}.{name}")
    elif isinstance(before, list | tuple) and before and len(before) == len(after):
        assert type(before) is type(after)
        for pair in zip(before, after, strict=True):
            yield from _differences(*pair, path)
    elif before != after:
        yield path


STRUCT_KINDS = [
    kind for kind, stored in control_2.RECORD_TYPES.items() if stored not in (bytes, int, float)
]


@pytest.mark.parametrize("kind", sorted(STRUCT_KINDS))
def test_every_field_of_a_saved_struct_is_stored(kind):
    """If this fails, a struct has a new field. Add it to the record and to its conversion."""
    restore = control_records._CONVERSIONS[kind].restore
    saved_type = typing.get_type_hints(restore)["return"]
    value = _example(saved_type, itertools.count(1))
    records = DurableRecords({})
    records.save(kind, "key", value)
    restored = DurableRecords(records.changes).restore(kind, saved_type)["key"]
    lost = set(_differences(value, restored))
    if kind == "node":  # Its load is left out on purpose. What is stored must come back.
        records.save(kind, "again", restored)
        assert records.changes[kind, "again"] == msgspec.msgpack.encode(
            control_records._CONVERSIONS[kind].store(value)
        )
        lost = {path for path in lost if not path.startswith(".view.")} - {".warning", ".silent_s"}
    # These only choose a fork server. Without them an actor starts cold, which is always right.
    lost = {path for path in lost if ".imports." not in path and not path.endswith(".starts_cold")}
    if kind == "worker":  # An agent's record never has the error.
        lost -= {".exit.error"}
    # A slot belongs to one connection.
    assert {path for path in lost if not path.endswith(".slot")} == set()


def test_format_2_still_has_every_field_of_its_golden_file():
    """A field that has been renamed or removed would be dropped silently, if it has a default."""

    def check(stored, kept):
        if isinstance(stored, dict):
            for name, value in stored.items():
                check(value, kept[name])
        elif isinstance(stored, list):
            for pair in zip(stored, kept, strict=True):
                check(*pair)
        else:
            assert stored == kept

    rows = read_rows(str(HERE / "state-format-2" / "control.db"))
    assert {kind for kind, _ in rows} == control_2.RECORD_TYPES.keys() - LATER_KINDS
    for (kind, _), value in rows.items():
        record = msgspec.msgpack.decode(value, type=control_2.RECORD_TYPES[kind])
        check(msgspec.msgpack.decode(value), msgspec.to_builtins(record, builtin_types=[bytes]))


@pytest.fixture
def format_1(tmp_path):
    return shutil.copy(HERE / "state-format-1" / "control.db", tmp_path)


def _contents(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        return version, connection.execute("SELECT * FROM records ORDER BY rowid").fetchall()


def test_opening_format_1_migrates_it_and_keeps_the_order_of_its_rows(format_1):
    _, old_rows = _contents(format_1)
    with contextlib.closing(Database(format_1, survives_power_loss=False)) as opened:
        rows = opened.rows
    version, new_rows = _contents(format_1)
    assert version == 2
    assert [row[:2] for row in new_rows] == [row[:2] for row in old_rows]
    assert read_rows(format_1) == rows


_CRASH_WHILE_MIGRATING = f"""
import os, sys
from {database.__name__} import Database

write_row, rows_left = Database._write_row, int(sys.argv[2])

def write_row_or_crash(self, *row):
    global rows_left
    self._connection.execute("PRAGMA cache_size = 1")  # So that pages reach the disk early.
    write_row(self, *row)
    rows_left -= 1
    if not rows_left:
        os._exit(9)

Database._write_row = write_row_or_crash
Database(sys.argv[1], survives_power_loss=False)
"""


@pytest.mark.parametrize("share_written", [0.5, 1])
def test_a_crash_while_migrating_loses_nothing(format_1, share_written):
    before, expected = _contents(format_1), read_rows(format_1)
    count = int(len(expected) * share_written)
    crashed = subprocess.run([sys.executable, "-c", _CRASH_WHILE_MIGRATING, format_1, str(count)])
    assert crashed.returncode == 9
    assert Path(format_1 + "-wal").stat().st_size > 0
    assert read_rows(format_1) == expected
    assert _contents(format_1) == before
    with contextlib.closing(Database(format_1, survives_power_loss=False)) as opened:
        assert opened.rows == expected


def test_a_file_that_cannot_be_migrated_is_refused_untouched(format_1):
    with contextlib.closing(sqlite3.connect(format_1)) as connection, connection:
        value = msgspec.msgpack.encode(["too short"])
        row = ("actor", "00", value, database._checksum("actor", "00", value))
        connection.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row)
    before = Path(format_1).read_bytes()
    with pytest.raises(ValueError, match=r"damaged.*'actor' is not of format 1"):
        Database(format_1, survives_power_loss=False)
    assert Path(format_1).read_bytes() == before
