"""An experiment's database: everything that is needed to restore it, apart from checkpoints.

Format 1 is SQLite, marked by `application_id` and `user_version`. Values are pickles. Objects in
`param_space` may be large or tied to one runtime, so each is stored once, on the *shelf*, and the
other pickles name it by its place.
"""

import contextlib
import fcntl
import io
import logging
import numbers
import os
import pickle
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

import shoal
from shoal.tune._nested import path_name
from shoal.tune.error import TuneError
from shoal.tune.search._space import constants

FILE = "experiment.db"

_FORMAT = 1
_APPLICATION_ID = 0x53685475  # "ShTu"
_SCHEMA = f"""
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {_FORMAT};
    CREATE TABLE parts (name TEXT PRIMARY KEY, value BLOB);
    CREATE TABLE shelf (place TEXT PRIMARY KEY, value BLOB);
    CREATE TABLE trials (number INTEGER PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE results (
        number INTEGER, position INTEGER, value BLOB NOT NULL, PRIMARY KEY (number, position)
    );
"""

_log = logging.getLogger("shoal.tune")


@dataclass(frozen=True)
class Missing:
    """Stands for something that could not be stored or loaded."""

    name: str


def is_plain(value: object) -> bool:
    return isinstance(value, str | numbers.Number | None)


def objects_in(space: dict[str, Any]) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in constants(space) if not is_plain(leaf)}


@contextlib.contextmanager
def sole_use_of(folder: str) -> Iterator[None]:
    with open(os.path.join(folder, ".lock"), "w") as lock:
        try:
            # A lock of this kind is not inherited by children, so it ends with the driver.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise TuneError(f"The experiment in {folder} is running in another process") from None
        except OSError:  # The file system has no locks.
            pass
        yield


class Database:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._connection = sqlite3.connect(file, timeout=30)
        self.shelf: dict[str, Any] = {}
        self._places: dict[int, str] = {}
        self._unstorable: set[str] = set()

    @classmethod
    def create(cls, folder: str, space: dict[str, Any]) -> "Database":
        """It exists for others from the first `commit`."""
        database = cls(Path(folder, FILE))
        database._connection.executescript(f"PRAGMA synchronous = OFF; BEGIN; {_SCHEMA}")
        objects = objects_in(space)
        for place, value in objects.items():
            is_handle = isinstance(value, shoal.ObjectRef | shoal.actor.ActorHandle)
            pickled = None if is_handle else database._try_to_pickle(f"param_space/{place}", value)
            database._connection.execute("INSERT INTO shelf VALUES (?, ?)", (place, pickled))
        database._stock(objects)
        return database

    @classmethod
    def open(cls, folder: str, objects: dict[str, Any] | None = None) -> "Database":
        """`objects` take the place of those on the shelf."""
        if not exists(folder):
            raise NoExperimentError(f"There is no experiment in {folder}: it has no {FILE}")
        database = cls(Path(folder, FILE))
        try:
            database._check_format()
            stored = {
                place: database._try_to_load(place, value)
                for place, value in database._rows("SELECT place, value FROM shelf")
                if place not in (objects or {})
            }
        except BaseException:
            database._connection.close()
            raise
        database._stock({**stored, **(objects or {})})
        return database

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Makes commits cheap. They outlive this process; a power cut may lose the last few."""
        self._connection.commit()
        self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        try:
            yield
        finally:
            self._connection.rollback()
            with contextlib.suppress(sqlite3.OperationalError):  # Somebody is reading.
                self._connection.executescript(
                    "PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE"
                )

    def commit(self) -> None:
        self._connection.commit()

    def close(self) -> None:
        self._connection.close()

    def put_part(self, name: str, value: Any) -> None:
        row = (name, self._try_to_pickle(name, value))
        self._connection.execute("REPLACE INTO parts VALUES (?, ?)", row)

    def put_trial(self, number: int, fields: dict[str, Any]) -> None:
        self._connection.execute("REPLACE INTO trials VALUES (?, ?)", (number, self._dumps(fields)))

    def put_result(self, number: int, position: int, result: dict[str, Any]) -> None:
        row = (number, position, self._dumps(result))
        self._connection.execute("REPLACE INTO results VALUES (?, ?, ?)", row)

    def part(self, name: str) -> Any:
        rows = self._rows("SELECT value FROM parts WHERE name = ?", name)
        return self._try_to_load(name, rows[0][0]) if rows else None

    def trials(self) -> list[tuple[dict[str, Any], list[dict[str, Any]]]]:
        """The fields and results of each, as of one moment."""
        self._connection.execute("BEGIN")
        try:
            trials = self._rows("SELECT number, value FROM trials ORDER BY number")
            results = self._rows("SELECT number, value FROM results ORDER BY number, position")
        finally:
            self._connection.rollback()
        loaded: dict[int, tuple[dict[str, Any], list[dict[str, Any]]]]
        loaded = {number: (self._loads(value), []) for number, value in trials}
        for number, value in results:
            loaded[number][1].append(self._loads(value))
        return list(loaded.values())

    def _check_format(self) -> None:
        [(application,)] = self._rows("PRAGMA application_id")
        [(version,)] = self._rows("PRAGMA user_version")
        if application != _APPLICATION_ID:
            raise NoExperimentError(f"{self._file} is not an experiment of Shoal's")
        if version > _FORMAT:
            raise TuneError(
                f"{self._file} has format {version}, and this Shoal reads up to {_FORMAT}. "
                "Upgrade Shoal."
            )

    def _rows(self, query: str, *values: Any) -> list[Any]:
        try:
            return self._connection.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise TuneError(f"Cannot read {self._file}: {error}") from None

    def _stock(self, objects: dict[str, Any]) -> None:
        self.shelf = objects
        self._places = {id(value): place for place, value in objects.items()}

    def _dumps(self, value: Any) -> bytes:
        buffer = io.BytesIO()
        pickler = _ShelfPickler(buffer, self._places) if self._places else _Pickler(buffer)
        pickler.dump(value)
        return buffer.getvalue()

    def _loads(self, pickled: bytes) -> Any:
        return _Unpickler(io.BytesIO(pickled), self.shelf).load()

    def _try_to_pickle(self, name: str, value: Any) -> bytes | None:
        try:
            return None if name in self._unstorable else self._dumps(value)
        except Exception as error:
            self._unstorable.add(name)
            _log.warning("%s cannot be pickled, so Tuner.restore will lack it: %s", name, error)
            return None

    def _try_to_load(self, name: str, pickled: bytes | None) -> Any:
        try:
            return Missing(name) if pickled is None else self._loads(pickled)
        except Exception as error:
            _log.warning("Cannot load %s from %s: %r", name, self._file, error)
            return Missing(name)


def exists(folder: str) -> bool:
    """A driver that was killed in its first moment leaves an empty file."""
    file = Path(folder, FILE)
    return file.is_file() and file.stat().st_size > 0


class NoExperimentError(TuneError, RuntimeError, ValueError):
    """Ray raises the second from `Tuner.restore`, and the third from `ExperimentAnalysis`."""


_Pickler: Any = cloudpickle.Pickler


class _ShelfPickler(_Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, places: dict[int, str]) -> None:
        super().__init__(file)
        self._places = places

    def persistent_id(self, value: object) -> str | None:
        return self._places.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shelf: dict[str, Any]) -> None:
        super().__init__(file)
        self._shelf = shelf

    def persistent_load(self, place: str) -> Any:
        return self._shelf[place]
